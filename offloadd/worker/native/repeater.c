/* Runs repeated jobs from ring to reply, one at a time, for a worker that has no others. */
#include "repeats.h"

/* As in board.py. */
struct counters {
  int64_t doorbell, allowance, queue_limit, unused[5];
  int64_t heartbeat, busy, jobs, ready, running, done;
};

enum { FREE, CLEAN, EFFECTS };

struct record {
  uint64_t session;
  uint32_t size, state;
  unsigned char submit[];
};

typedef struct {
  PyObject_HEAD
  WatchObject *watch;
  PyObject *on_done;
  uint32_t *flag;
  struct counters *counters;
  struct record *record;
  unsigned largest_submit, largest_done, reserve;
  unsigned char *done;
} RepeaterObject;

struct job {
  const struct repeat *repeat; /* NULL if none is running */
  struct ring *ring;
  uint64_t id;
  int64_t started_ns;
};

#define SET(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)

static void copy_all(struct copies copies) {
  for (size_t i = 0; i < copies.bytes / sizeof *copies.each; i++)
    memcpy(copies.each[i].target, copies.each[i].source, copies.each[i].size);
}

/* False leaves the message in its ring, for Python to run or refuse. */
static bool start(RepeaterObject *self, const struct entry *from, struct job *job) {
  struct ring *ring = &from->ring->ring;
  struct record *record = self->record;
  struct counters *counters = self->counters;
  RepeatsObject *repeats = (RepeatsObject *)from->repeats;
  if (!repeats || !repeats->count) return false;
  int32_t size = ring_next(ring);
  if (size < 0 || (unsigned)size > self->largest_submit) return false;
  ring_peek(ring, record->submit, size);
  const struct repeat *repeat = repeats_match(repeats, record->submit, size, &job->id);
  if (!repeat || repeat->done_size > self->largest_done || !ring_has_room(ring, self->reserve) ||
      __atomic_load_n(&counters->allowance, __ATOMIC_RELAXED) < 1)
    return false;

  record->session = repeat->session;
  record->size = size;
  SET(record->state, repeat->has_effects ? EFFECTS : CLEAN);
  job->started_ns = spin_now();
  copy_all(repeat->before);
  if (repeat->start(repeat->launch)) {
    SET(record->state, FREE);
    return false;
  }
  ring_skip(ring, size);
  SET(counters->jobs, 1);
  SET(counters->running, 1);
  SET(counters->busy, counters->busy - job->started_ns);
  memcpy(self->done, repeat->done, repeat->done_size);
  job->repeat = repeat;
  job->ring = ring;
  return true;
}

static void put_big_endian(unsigned char *at, uint64_t value) {
  for (int i = 0; i < 8; i++) at[i] = (unsigned char)(value >> (56 - 8 * i));
}

static void finish(RepeaterObject *self, struct job *job) {
  struct counters *counters = self->counters;
  if (job->repeat->overwrites_input) SET(self->record->state, EFFECTS);
  copy_all(job->repeat->after);
  int64_t now = spin_now();
  put_big_endian(self->done + job->repeat->done_id_at, job->id);
  put_big_endian(self->done + job->repeat->run_ns_at, now - job->started_ns);
  /* Before the reply, or the client's next job could be refused for this one's sake. */
  SET(counters->jobs, 0);
  ring_push(job->ring, self->done, job->repeat->done_size);
  SET(self->record->state, FREE);
  SET(counters->running, 0);
  SET(counters->busy, counters->busy + now);
  SET(counters->done, counters->done + 1);
  job->repeat = NULL;
}

/* True if it stopped for news, which the watch has yet to report. */
static bool serve(RepeaterObject *self, struct job *job, int64_t idle_ns, int64_t running_ns,
                  int64_t until_ns) {
  WatchObject *watch = self->watch;
  while (spin_until(&spin_history, watch_scan, watch, job->repeat ? running_ns : idle_ns) ==
         SPIN_READY) {
    struct entry *news = watch_hit(watch);
    if (job->repeat && news->word == self->flag) {
      finish(self, job);
      news->seen = *self->flag;
    } else if (job->repeat || !news->ring || !start(self, news, job)) {
      return true;
    } else if (job->started_ns >= until_ns) {
      break; /* Now, so that Python's chores take place while the device works. */
    }
  }
  return false;
}

static PyObject *run(PyObject *object, PyObject *const *args, Py_ssize_t count) {
  RepeaterObject *self = (RepeaterObject *)object;
  WatchObject *watch = self->watch;
  if (!takes(count, 3)) return NULL;
  int64_t idle_ns = PyLong_AsLongLong(args[0]), running_ns = PyLong_AsLongLong(args[1]);
  int64_t until_ns = PyLong_AsLongLong(args[2]), done = self->counters->done;
  struct entry flag = {.word = self->flag, .seen = *self->flag, .token = self->on_done};
  if (PyErr_Occurred() || !watch_add(&watch->words, flag)) return NULL;

  struct job job = {0};
  bool news;
  Py_BEGIN_ALLOW_THREADS
  news = serve(self, &job, idle_ns, running_ns, until_ns);
  Py_END_ALLOW_THREADS
  PyObject *token = news ? watch_report(watch) : Py_NewRef(Py_None);
  if (job.repeat)
    return Py_BuildValue("NO(Oy#L)", token, Py_True, job.repeat->owner, self->record->submit,
                         (Py_ssize_t)self->record->size, (long long)job.started_ns);
  watch_discard(&watch->words, self->on_done);
  return Py_BuildValue("NOO", token, self->counters->done != done ? Py_True : Py_False, Py_None);
}

static PyObject *repeater_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"watch",          "on_done",      "flag",    "counters", "record",
                          "largest_submit", "largest_done", "reserve", NULL};
  RepeaterObject given;
  unsigned long long flag, counters, record;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!$OKKKIII", names, watch_type, &given.watch,
                                   &given.on_done, &flag, &counters, &record, &given.largest_submit,
                                   &given.largest_done, &given.reserve))
    return NULL;
  if (!(given.done = PyMem_Malloc(given.largest_done))) return PyErr_NoMemory();
  RepeaterObject *self = (RepeaterObject *)PyType_GenericAlloc(type, 0);
  if (!self) {
    PyMem_Free(given.done);
    return NULL;
  }
  given.ob_base = self->ob_base;
  given.flag = (uint32_t *)(uintptr_t)flag;
  given.counters = (struct counters *)(uintptr_t)counters;
  given.record = (struct record *)(uintptr_t)record;
  *self = given;
  Py_INCREF((PyObject *)self->watch);
  Py_INCREF(self->on_done);
  return (PyObject *)self;
}

static void repeater_free(PyObject *object) {
  RepeaterObject *self = (RepeaterObject *)object;
  Py_DECREF((PyObject *)self->watch);
  Py_DECREF(self->on_done);
  PyMem_Free(self->done);
  free_object(object);
}

static PyMethodDef methods[] = {{"run", FASTCALL(run), NULL}, {NULL, NULL, 0, NULL}};

static PyType_Slot slots[] = {
    {Py_tp_new, repeater_new}, {Py_tp_dealloc, repeater_free}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec repeater_spec = {"offloadd.worker._watch.Repeater", sizeof(RepeaterObject), 0,
                             Py_TPFLAGS_DEFAULT, slots};
