"""72 clients meet faults, time-outs, cancels, eviction, and the killing of workers and clients.

For the long run: OFFLOAD_CHAOS_JOBS=100000 pytest -s tests/daemon/test_chaos.py
OFFLOAD_CHAOS_SEED picks the jobs and the blows. How they interleave is up to the machine.
OFFLOAD_CHAOS_CALM=5 makes faults and kills five times as rare, and the run much quicker.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

import offload
from tests.daemon.chaos_addresses import AddressWorkload
from tests.daemon.support import MIB, on_gpus, resting_footprint, workers
from tests.rig.daemon import PATIENCE
from tests.rig.jobs import check_saxpy
from tests.rig.raw import Raw
from tests.rig.targets import GPU, image
from tests.rig.users import ADA, BOB, EVE, connect_as, dial_as

JOBS = int(os.environ.get("OFFLOAD_CHAOS_JOBS", 4000))
SEED = int(os.environ.get("OFFLOAD_CHAOS_SEED", 1))
PROCESSES = 8
JOBS_BETWEEN_BLOWS = 600 * int(os.environ.get("OFFLOAD_CHAOS_CALM", 1))
# Of all devices together. It is less than the clients hold, even without their bulky jobs.
ALLOWANCE = 144 * MIB
SOURCES = "plain.c", "talking.c"
USERS = [0, ADA, BOB, EVE] if os.geteuid() == 0 else [os.geteuid()]


class Crowd:
    def __init__(self, daemon, directory):
        self.outcomes = Counter()
        self._daemon, self._directory = daemon, directory
        self._started = 0
        (directory / "journal").touch()
        self._read = 0
        self._processes = [self._start(place) for place in range(PROCESSES)]

    def _start(self, place):
        self._started += 1
        seed, uid = 1_000_000 * SEED + self._started, USERS[place % len(USERS)]
        arguments = self._daemon.path, self._directory, seed, uid
        command = [sys.executable, "-m", "tests.daemon.chaos_client", *map(str, arguments)]
        return subprocess.Popen(command, cwd=Path(__file__).parents[2])

    def read_journal(self):
        with open(self._directory / "journal", "rb") as journal:
            journal.seek(self._read)
            *lines, _ = journal.read().split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            entry = json.loads(line)
            assert "wrong" not in entry, entry["wrong"]
            self.outcomes.update(entry)

    def jobs(self):
        return sum(count for name, count in self.outcomes.items() if not name.startswith("launch"))

    def wait_for(self, jobs):
        while self.jobs() < jobs:
            time.sleep(0.02)
            self.read_journal()
            assert all(process.poll() is None for process in self._processes)

    def replace(self, place):
        self._processes[place].kill()
        self._processes[place].wait()
        self._processes[place] = self._start(place)

    def finish(self):
        (self._directory / "stop").touch()
        assert not any(process.wait(3 * PATIENCE) for process in self._processes)
        self.read_journal()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()


def warm_up(daemon, directory):
    """The daemon keeps each user's recent images, so they belong to the baseline."""
    for uid in USERS:
        client = daemon.connect() if uid == os.geteuid() else connect_as(daemon, uid)
        plain, talking = (client.load(directory / source) for source in SOURCES)
        check_saxpy(plain)
        talking.kernel("print_lines").submit(0, 0).result()
        with Raw(daemon.path if uid == os.geteuid() else dial_as(daemon.path, uid)) as raw:
            AddressWorkload(raw, offload.Image.from_files(directory / SOURCES[0]), 0).run_round()
    daemon.close_clients()


@on_gpus
@pytest.mark.timeout(300 + JOBS // 20)
def test_chaos_gives_no_wrong_result_no_lost_or_doubled_reply_and_no_leak(
    start_daemon, target, tmp_path
):
    allowance = ALLOWANCE if target == GPU else ALLOWANCE // 2
    config = f'spares = 1\nworker_idle_time = "100ms"\ndevice_allowance = {allowance}'
    daemon = start_daemon(target, devices=["sm_90"] * 2, config=config)
    supervisor, chance, blows = daemon.family()[0], random.Random(SEED), Counter()
    for source in SOURCES:
        image(source, target).save(tmp_path / source)
    warm_up(daemon, tmp_path)
    baseline, memory = resting_footprint(daemon), supervisor.memory_info().rss
    started = time.monotonic()

    with Crowd(daemon, tmp_path) as crowd:
        for number, jobs in enumerate(range(JOBS_BETWEEN_BLOWS, JOBS, JOBS_BETWEEN_BLOWS)):
            crowd.wait_for(jobs)
            if number % 2:
                crowd.replace(chance.randrange(PROCESSES))
                blows["client processes killed"] += 1
            elif pids := sorted(workers(daemon) | workers(daemon, private=True)):
                with suppress(ProcessLookupError):
                    os.kill(chance.choice(pids), signal.SIGKILL)
                    blows["workers killed"] += 1
        crowd.wait_for(JOBS)
        crowd.finish()

    footprint, growth = resting_footprint(daemon), supervisor.memory_info().rss - memory
    status = daemon.status()
    blows["workers lost"] = sum(device.faults for device in status.devices)
    for name in "evictions", "restores":
        blows[name] = sum(getattr(device, name) for device in status.devices)
    print(
        f"\n{target}, {time.monotonic() - started:.0f} s: {dict(crowd.outcomes)}, {dict(blows)}; "
        f"descriptors and processes {baseline} -> {footprint}; memory {growth / MIB:+.1f} MiB"
    )
    assert footprint == baseline
    # Python's allocator keeps some of what the busiest moment needed.
    assert growth < 16 * MIB
    assert status.state == "ready"
    assert crowd.outcomes["done"] > 0.9 * JOBS
    assert crowd.outcomes["launched"] > 5 * crowd.outcomes["launch failed"]
    assert crowd.outcomes["job_cancelled"] and blows["workers lost"]
    assert blows["restores"] > JOBS // 1000
    assert not any(device.memory_evicted for device in status.devices)
