/* Tells libgomp's releases apart, by the newest symbol that each one added. */
#ifndef OFFLOAD_RELEASE_H
#define OFFLOAD_RELEASE_H

#include <dlfcn.h>

static inline void *open_caller(void *return_address) {
  Dl_info caller;
  if (!dladdr(return_address, &caller)) return RTLD_DEFAULT;
  return dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
}

/* 15 and 16 count as 14. What they add is optional, or harmless to give to older ones. */
static inline int libgomp_release(void *library) {
  if (dlvsym(library, "GOMP_target_map_indirect_ptr", "GOMP_5.1.2")) return 14;
  if (dlvsym(library, "GOMP_PLUGIN_target_rev", "GOMP_PLUGIN_1.4")) return 13;
  return 12;
}

/* libgomp refuses a plugin that doesn't give exactly its own number. */
static inline unsigned interface_version(int release) {
  return release >= 14 ? 3 : release == 13 ? 2 : 1;
}

#endif
