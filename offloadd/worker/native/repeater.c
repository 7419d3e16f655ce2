/* Runs repeated jobs from ring to reply, for a worker that has no others. */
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

enum { MOST_LANES = 32 };

struct lane {
  PyObject *on_done;
  uint32_t *flag;
  struct record *record;
};

struct job {
  const struct repeat *repeat;
  const struct lane *lane;
  struct ring *ring;
  uint64_t id;
  int64_t started_ns;
};

typedef struct {
  PyObject_HEAD
  WatchObject *watch;
  struct counters *counters;
  unsigned largest_message, reserve;
  unsigned char *message; /* a submit while it is matched, or a reply while it is made */
  struct lane lanes[MOST_LANES];
  struct job jobs[MOST_LANES]; /* oldest first, and only within `run` */
  int64_t lane_count, job_count, most_jobs;
} RepeaterObject;

#define SET(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)

static void copy_all(struct copies copies) {
  for (size_t i = 0; i < copies.bytes / sizeof *copies.each; i++)
    memcpy(copies.each[i].target, copies.each[i].source, copies.each[i].size);
}

/* A connection runs one job at a time here, so none can overtake another. */
static bool may_start(RepeaterObject *self, const struct job *new) {
  for (struct job *job = self->jobs; job < self->jobs + self->job_count; job++)
    if (job->lane == new->lane || job->ring == new->ring) return false;
  return self->job_count < self->most_jobs &&
         self->job_count < __atomic_load_n(&self->counters->allowance, __ATOMIC_RELAXED) &&
         ring_has_room(new->ring, self->reserve);
}

/* False leaves the message in its ring, for Python to run or refuse. */
static bool start(RepeaterObject *self, const struct entry *from) {
  RepeatsObject *repeats = (RepeatsObject *)from->repeats;
  if (!repeats || !repeats->count) return false;
  struct job job = {.ring = &from->ring->ring};
  int32_t size = ring_next(job.ring);
  if (size < 0 || (unsigned)size > self->largest_message) return false;
  ring_peek(job.ring, self->message, size);
  const struct repeat *repeat = job.repeat = repeats_match(repeats, self->message, size, &job.id);
  if (!repeat || repeat->lane >= self->lane_count || repeat->done_size > self->largest_message)
    return false;
  if (repeat->account && repeat->account->saved_ns < 0) return false;
  job.lane = &self->lanes[repeat->lane];
  if (!may_start(self, &job)) return false;

  struct record *record = job.lane->record;
  memcpy(record->submit, self->message, record->size = size);
  record->session = repeat->session;
  SET(record->state, repeat->has_effects ? EFFECTS : CLEAN);
  SET(*job.lane->flag, 0);
  job.started_ns = spin_now();
  copy_all(repeat->before);
  if (repeat->start(repeat->launch, !self->job_count)) {
    SET(record->state, FREE);
    return false;
  }
  ring_skip(job.ring, size);

  struct counters *counters = self->counters;
  if (!self->job_count) SET(counters->busy, counters->busy - job.started_ns);
  self->jobs[self->job_count++] = job;
  SET(counters->jobs, self->job_count);
  SET(counters->running, self->job_count);
  /* With no GIL, the token is only borrowed until `run` returns. */
  struct list *words = &self->watch->words;
  words->entries[words->count++] =
      (struct entry){.word = job.lane->flag, .token = job.lane->on_done};
  return true;
}

static void note_taken(struct account *account, int64_t run_ns) {
  int64_t saved = account->saved_ns + account->usual_ns - run_ns;
  account->saved_ns = saved < account->most_saved_ns ? saved : account->most_saved_ns;
}

static void finish(RepeaterObject *self, struct job *job) {
  const struct repeat *repeat = job->repeat;
  struct counters *counters = self->counters;
  if (repeat->overwrites_input) SET(job->lane->record->state, EFFECTS);
  copy_all(repeat->after);
  int64_t now = spin_now(), left = --self->job_count;
  memcpy(self->message, repeat->done, repeat->done_size);
  put_big_endian(self->message + repeat->done_id_at, job->id);
  put_big_endian(self->message + repeat->run_ns_at, now - job->started_ns);
  /* Before the reply, or the client's next job could be refused for this one's sake. */
  SET(counters->jobs, left);
  ring_push(job->ring, self->message, repeat->done_size);
  SET(job->lane->record->state, FREE);
  SET(counters->running, left);
  if (!left) SET(counters->busy, counters->busy + now);
  SET(counters->done, counters->done + 1);
  if (repeat->account) note_taken(repeat->account, now - job->started_ns);

  struct list *words = &self->watch->words;
  struct entry *entry = words->entries;
  while (entry->word != job->lane->flag) entry++;
  *entry = words->entries[--words->count];
  memmove(job, job + 1, (self->jobs + left - job) * sizeof *job);
}

/* True if it stopped for news, which the watch has yet to report. */
static bool serve(RepeaterObject *self, int64_t idle_ns, int64_t running_ns, int64_t until_ns) {
  WatchObject *watch = self->watch;
  /* Those of jobs come after these, which therefore stay in their places. */
  size_t other_words = watch->words.count;
  for (int64_t patience = idle_ns;
       spin_until(&spin_history, watch_scan, watch, patience) == SPIN_READY;) {
    struct entry *ring = watch->hit == &watch->rings ? watch_hit(watch) : NULL;
    if (!ring && watch->words.last < other_words) return true;
    /* A reply takes far less time than a launch, so all of those go first. */
    for (struct job *job = self->jobs; job < self->jobs + self->job_count;)
      if (__atomic_load_n(job->lane->flag, __ATOMIC_ACQUIRE)) finish(self, job);
      else job++;
    if (ring && !start(self, ring)) return true;
    patience = idle_ns;
    if (!self->job_count) continue;
    /* Python's chores then take place while the device works. */
    int64_t now = spin_now();
    patience = self->jobs[0].started_ns + running_ns - now;
    if (patience < 0 || now >= until_ns) break;
  }
  return false;
}

static PyObject *hand_back(RepeaterObject *self) {
  int64_t count = self->job_count;
  self->job_count = 0;
  for (int64_t i = 0; i < count; i++) Py_INCREF(self->jobs[i].lane->on_done);
  PyObject *jobs = PyTuple_New(count);
  for (int64_t i = 0; jobs && i < count; i++) {
    const struct job *job = &self->jobs[i];
    const struct record *record = job->lane->record;
    PyObject *item = Py_BuildValue("Oy#L", job->repeat->owner, record->submit,
                                   (Py_ssize_t)record->size, (long long)job->started_ns);
    if (!item || PyTuple_SetItem(jobs, i, item)) Py_CLEAR(jobs);
  }
  return jobs;
}

static PyObject *run(PyObject *object, PyObject *const *args, Py_ssize_t count) {
  RepeaterObject *self = (RepeaterObject *)object;
  if (!takes(count, 4)) return NULL;
  self->most_jobs = PyLong_AsLongLong(args[0]);
  int64_t idle_ns = PyLong_AsLongLong(args[1]), running_ns = PyLong_AsLongLong(args[2]);
  int64_t until_ns = PyLong_AsLongLong(args[3]), done = self->counters->done;
  if (PyErr_Occurred() || !watch_reserve(&self->watch->words, MOST_LANES)) return NULL;
  bool news;
  Py_BEGIN_ALLOW_THREADS
  news = serve(self, idle_ns, running_ns, until_ns);
  Py_END_ALLOW_THREADS
  bool started = self->job_count || self->counters->done != done;
  PyObject *running = hand_back(self);
  if (!running) return NULL;
  PyObject *token = news ? watch_report(self->watch) : Py_NewRef(Py_None);
  return Py_BuildValue("NNN", token, PyBool_FromLong(started), running);
}

static PyObject *add_lane(PyObject *object, PyObject *args) {
  RepeaterObject *self = (RepeaterObject *)object;
  PyObject *on_done;
  unsigned long long flag, record;
  if (!PyArg_ParseTuple(args, "OKK", &on_done, &flag, &record)) return NULL;
  if (self->lane_count == MOST_LANES) return PyErr_Format(PyExc_ValueError, "too many lanes");
  self->lanes[self->lane_count++] = (struct lane){Py_NewRef(on_done), (uint32_t *)(uintptr_t)flag,
                                                  (struct record *)(uintptr_t)record};
  Py_RETURN_NONE;
}

static PyObject *repeater_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"watch", "counters", "largest_message", "reserve", NULL};
  PyObject *watch;
  unsigned long long counters;
  unsigned largest_message, reserve;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!$KII", names, watch_type, &watch, &counters,
                                   &largest_message, &reserve))
    return NULL;
  RepeaterObject *self = (RepeaterObject *)PyType_GenericAlloc(type, 0);
  if (!self) return NULL;
  self->watch = (WatchObject *)Py_NewRef(watch);
  self->counters = (struct counters *)(uintptr_t)counters;
  self->largest_message = largest_message;
  self->reserve = reserve;
  if ((self->message = PyMem_Malloc(largest_message))) return (PyObject *)self;
  Py_DECREF((PyObject *)self);
  return PyErr_NoMemory();
}

static void repeater_free(PyObject *object) {
  RepeaterObject *self = (RepeaterObject *)object;
  Py_DECREF((PyObject *)self->watch);
  for (int64_t i = 0; i < self->lane_count; i++) Py_DECREF(self->lanes[i].on_done);
  PyMem_Free(self->message);
  free_object(object);
}

static PyMethodDef methods[] = {
    {"add_lane", add_lane, METH_VARARGS, NULL}, {"run", FASTCALL(run), NULL}, {NULL, NULL, 0, NULL}};

static PyType_Slot slots[] = {
    {Py_tp_new, repeater_new}, {Py_tp_dealloc, repeater_free}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec repeater_spec = {"offloadd.worker._watch.Repeater", sizeof(RepeaterObject), 0,
                             Py_TPFLAGS_DEFAULT, slots};
