"""Device memory, and host memory that the GPU can reach."""

import bisect
from ctypes import byref, c_void_p

from offload_protocol.errors import InvalidArgument, OutOfMemory
from offloadd.backends.hsa import api
from offloadd.backends.hsa.agents import Cpu, Gpu, Pool
from offloadd.backends.hsa.runtime import HsaError, Runtime

ZEROS_SIZE = 256 << 10
_NO_ROOM = (api.HSA_STATUS_ERROR_OUT_OF_RESOURCES, api.HSA_STATUS_ERROR_INVALID_ALLOCATION)


class Memory:
    def __init__(self, hsa: Runtime, cpu: Cpu, gpu: Gpu) -> None:
        self._hsa = hsa
        self._cpu = cpu
        self._gpu = gpu
        self._agent = api.Handle(gpu.handle)
        # (host address, size, the GPU's address for it), in order.
        self._registered: list[tuple[int, int, int]] = []
        self.zeros = self.allocate(ZEROS_SIZE)
        """Device memory that stays zero."""
        hsa.hsa_amd_memory_fill(self.zeros, 0, ZEROS_SIZE // 4)

    def allocate(self, size: int) -> int:
        return self._from_pool(self._gpu.pool, size)

    def free(self, address: int) -> None:
        self._hsa.hsa_amd_memory_pool_free(address)

    def allocate_kernarg(self, size: int) -> int:
        address = self._from_pool(self._cpu.kernarg_pool, size)
        self._hsa.hsa_amd_agents_allow_access(1, byref(self._agent), None, address)
        return address

    def register(self, host: int, size: int) -> int:
        # Plain hsa_amd_memory_lock gives coarse-grained memory, in which a running kernel and the
        # host need not see each other's writes.
        hsa, pool = self._hsa, self._cpu.fine_grained_pool.handle
        try:
            address: int = hsa.get(
                c_void_p,
                hsa.hsa_amd_memory_lock_to_pool,
                host,
                size,
                byref(self._agent),
                1,
                pool,
                0,
            )
        except HsaError as error:
            raise OutOfMemory(f"{size} bytes of host memory can't be pinned: {error}") from None
        bisect.insort(self._registered, (host, size, address))
        return address

    def unregister(self, host: int) -> None:
        del self._registered[self._find(host, 1)]
        self._hsa.hsa_amd_memory_unlock(host)

    def seen_by_gpu(self, host: int, size: int) -> int:
        """The driver maps registered memory at an address of its own choice."""
        start, _, address = self._registered[self._find(host, size)]
        return address + host - start

    def _find(self, host: int, size: int) -> int:
        index = bisect.bisect_left(self._registered, (host + 1,)) - 1
        if index >= 0:
            start, length, _ = self._registered[index]
            if host + size <= start + length:
                return index
        raise InvalidArgument(f"the {size} bytes at {host:#x} are not in registered memory")

    def _from_pool(self, pool: Pool, size: int) -> int:
        hsa = self._hsa
        try:
            return int(hsa.get(c_void_p, hsa.hsa_amd_memory_pool_allocate, pool.handle, size, 0))
        except HsaError as error:
            if error.status not in _NO_ROOM:
                raise
            raise OutOfMemory(
                f"the HSA runtime can't allocate {size} bytes from a pool of {pool.size}"
            ) from None
