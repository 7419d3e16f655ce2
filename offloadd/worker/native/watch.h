/* What the parts of offloadd.worker._watch share. _watch.pyi documents the module. */
#include "pattern.h"

struct entry {
  uint32_t *word, seen; /* for a ring, its head and how far it had been read at the last look */
  PyObject *token;
  RingObject *ring;  /* or NULL for a word */
  PyObject *repeats; /* of a ring, or NULL */
};

struct list {
  struct entry *entries;
  size_t count, room, last;
};

typedef struct {
  PyObject_HEAD
  struct list rings, words;
  struct list *hit; /* where the last news was: at its `last` */
} WatchObject;

extern PyType_Spec watch_spec, repeats_spec, repeater_spec;
extern PyObject *watch_type, *repeats_type;

/* Needs no GIL. True if an entry has news, which is then `watch_hit`. */
bool watch_scan(void *watch);
static inline struct entry *watch_hit(WatchObject *self) {
  return &self->hit->entries[self->hit->last];
}

/* The token of that entry, which is dropped if it is a word. */
PyObject *watch_report(WatchObject *self);
PyObject *relay_calls(PyObject *module, PyObject *args);
/* Makes room for more entries. */
bool watch_reserve(struct list *list, size_t more);
