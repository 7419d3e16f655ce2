/* A set of rings and memory words, scanned in turn until one of them has news. */
#include "watch.h"

#include <poll.h>

/* Each ring's head is a cache miss, so with many of them a finished job is looked for between. */
enum { RINGS_PER_TURN = 16 };

static void release(struct entry entry) {
  Py_DECREF(entry.token);
  Py_XDECREF((PyObject *)entry.ring);
  Py_XDECREF(entry.repeats);
}

bool watch_reserve(struct list *list, size_t more) {
  if (list->count + more <= list->room) return true;
  size_t room = 2 * (list->count + more);
  struct entry *entries = PyMem_Realloc(list->entries, room * sizeof *entries);
  if (!entries) {
    PyErr_NoMemory();
    return false;
  }
  list->entries = entries;
  list->room = room;
  return true;
}

static PyObject *add(struct list *list, struct entry entry) {
  if (!watch_reserve(list, 1)) return NULL;
  Py_INCREF(entry.token);
  Py_XINCREF((PyObject *)entry.ring);
  Py_XINCREF(entry.repeats);
  list->entries[list->count++] = entry;
  Py_RETURN_NONE;
}

static PyObject *add_word(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  if (count != 2 && !takes(count, 3)) return NULL;
  uint32_t *word = PyLong_AsVoidPtr(args[1]);
  uint32_t seen = count == 3 ? (uint32_t)PyLong_AsUnsignedLong(args[2]) : 0;
  if (PyErr_Occurred()) return NULL;
  if (count == 2) seen = __atomic_load_n(word, __ATOMIC_ACQUIRE);
  struct entry entry = {.word = word, .seen = seen, .token = args[0]};
  return add(&((WatchObject *)self)->words, entry);
}

static PyObject *add_ring(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  if ((count != 2 && !takes(count, 3)) || !is_ring(args[1])) return NULL;
  if (count == 3 && (PyObject *)Py_TYPE(args[2]) != repeats_type)
    return PyErr_Format(PyExc_TypeError, "expected Repeats");
  RingObject *ring = (RingObject *)args[1];
  struct entry entry = {&ring->ring.in.words->head, ring->ring.in.position, args[0], ring,
                        count == 3 ? args[2] : NULL};
  return add(&((WatchObject *)self)->rings, entry);
}

static void take_out(struct list *list, size_t index) {
  struct entry gone = list->entries[index];
  list->entries[index] = list->entries[--list->count];
  release(gone);
}

static bool discard_from(struct list *list, PyObject *token) {
  for (size_t i = 0; i < list->count; i++)
    if (list->entries[i].token == token) {
      take_out(list, i);
      return true;
    }
  return false;
}

static PyObject *discard(PyObject *object, PyObject *token) {
  WatchObject *self = (WatchObject *)object;
  if (!discard_from(&self->words, token)) discard_from(&self->rings, token);
  Py_RETURN_NONE;
}

/* Goes on from where it stopped, so that a busy entry can't hide the others. */
static bool scan_list(WatchObject *self, struct list *list, size_t most) {
  while (most-- > 0) {
    if (++list->last >= list->count) list->last = 0;
    struct entry *entry = &list->entries[list->last];
    /* Sequentially consistent, as ring_arm requires. */
    if (__atomic_load_n(entry->word, __ATOMIC_SEQ_CST) == entry->seen) continue;
    if (entry->ring) {
      entry->seen = entry->ring->ring.in.position;
      if (!ring_ready(&entry->ring->ring)) continue;
    }
    self->hit = list;
    return true;
  }
  return false;
}

bool watch_scan(void *subject) {
  WatchObject *self = subject;
  if (self->hit == &self->rings && scan_list(self, &self->words, self->words.count)) return true;
  size_t left = self->rings.count;
  do {
    size_t turn = left < RINGS_PER_TURN ? left : RINGS_PER_TURN;
    if (scan_list(self, &self->rings, turn) || scan_list(self, &self->words, self->words.count))
      return true;
    left -= turn;
  } while (left);
  return false;
}

PyObject *watch_report(WatchObject *self) {
  PyObject *token = Py_NewRef(watch_hit(self)->token);
  if (self->hit == &self->words) take_out(self->hit, self->hit->last);
  return token;
}

static bool scan_words(void *subject) {
  WatchObject *self = subject;
  return scan_list(self, &self->words, self->words.count);
}

static PyObject *wait_until(PyObject *object, bool (*scan)(void *), PyObject *budget_ns) {
  WatchObject *self = (WatchObject *)object;
  int64_t budget = PyLong_AsLongLong(budget_ns);
  if (budget == -1 && PyErr_Occurred()) return NULL;
  bool found = scan(self);
  if (!found && budget > 0) {
    Py_BEGIN_ALLOW_THREADS
    found = spin_until(&spin_history, scan, self, budget) == SPIN_READY;
    Py_END_ALLOW_THREADS
  }
  return found ? watch_report(self) : Py_NewRef(Py_None);
}

static PyObject *wait_for_news(PyObject *self, PyObject *budget_ns) {
  return wait_until(self, watch_scan, budget_ns);
}

static PyObject *wait_for_word(PyObject *self, PyObject *budget_ns) {
  return wait_until(self, scan_words, budget_ns);
}

static void arm_all(WatchObject *self, bool asleep) {
  for (size_t i = 0; i < self->rings.count; i++)
    ring_arm(&self->rings.entries[i].ring->ring, asleep);
}

static PyObject *sleep_for_news(PyObject *object, PyObject *const *args, Py_ssize_t count) {
  WatchObject *self = (WatchObject *)object;
  if (!takes(count, 2)) return NULL;
  struct pollfd waker = {(int)PyLong_AsLong(args[0]), POLLIN, 0};
  int64_t limit = PyLong_AsLongLong(args[1]);
  if (PyErr_Occurred()) return NULL;
  struct timespec span = {limit / 1000000000, limit % 1000000000};
  WatchObject before = *self; /* this look must not use up anybody's turn */
  arm_all(self, true);
  if (!watch_scan(self)) {
    Py_BEGIN_ALLOW_THREADS
    ppoll(&waker, 1, limit < 0 ? NULL : &span, NULL);
    Py_END_ALLOW_THREADS
  }
  self->rings.last = before.rings.last;
  self->words.last = before.words.last;
  self->hit = before.hit;
  arm_all(self, false);
  return PyBool_FromLong(waker.revents);
}

static void watch_free(PyObject *object) {
  WatchObject *self = (WatchObject *)object;
  while (self->rings.count) take_out(&self->rings, 0);
  while (self->words.count) take_out(&self->words, 0);
  PyMem_Free(self->rings.entries);
  PyMem_Free(self->words.entries);
  free_object(object);
}

static PyMethodDef methods[] = {
    {"word", FASTCALL(add_word), NULL},        {"ring", FASTCALL(add_ring), NULL},
    {"discard", discard, METH_O, NULL},        {"wait", wait_for_news, METH_O, NULL},
    {"sleep", FASTCALL(sleep_for_news), NULL}, {"wait_for_word", wait_for_word, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {{Py_tp_new, PyType_GenericNew},
                              {Py_tp_dealloc, watch_free},
                              {Py_tp_methods, methods},
                              {0, NULL}};

PyType_Spec watch_spec = {"offloadd.worker._watch.Watch", sizeof(WatchObject), 0,
                          Py_TPFLAGS_DEFAULT, slots};
