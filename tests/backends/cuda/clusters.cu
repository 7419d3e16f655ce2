/* For sm_90 and later. Each kernel reports how many teams its cluster has. */
static __device__ void report(unsigned *out) {
  unsigned teams;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(teams));
  *out = teams;
}

extern "C" __global__ void alone(unsigned *out) { report(out); }

extern "C" __global__ void __cluster_dims__(2, 1, 1) in_pairs(unsigned *out) { report(out); }
