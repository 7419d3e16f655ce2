/* ring.h as a Python type. */
#include "module.h"

#define RING(self) (&((RingObject *)(self))->ring)

static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"memory", "wake_socket", "client", "wake_page", NULL};
  RingObject *self = (RingObject *)PyType_GenericAlloc(type, 0);
  PyObject *wake_page = Py_None;
  int wake_socket, client = false;
  if (!self) return NULL;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "w*i|$pO", names, &self->memory, &wake_socket,
                                   &client, &wake_page) ||
      (wake_page != Py_None && PyObject_GetBuffer(wake_page, &self->wake_page, PyBUF_WRITABLE))) {
    Py_DECREF(self);
    return NULL;
  }
  if (self->memory.len < RING_SIZE ||
      (self->wake_page.buf && self->wake_page.len < WAKE_PAGE_SIZE)) {
    Py_DECREF(self);
    return PyErr_Format(PyExc_ValueError, "a ring takes %d bytes, and a wake page %d", RING_SIZE,
                        WAKE_PAGE_SIZE);
  }
  ring_init(&self->ring, self->memory.buf, client, wake_socket);
  self->ring.wake_page = self->wake_page.buf;
  return (PyObject *)self;
}

static void ring_free(PyObject *self) {
  PyBuffer_Release(&((RingObject *)self)->memory);
  PyBuffer_Release(&((RingObject *)self)->wake_page);
  Py_XDECREF(((RingObject *)self)->last_pushed);
  free_object(self);
}

static PyObject *push(PyObject *self, PyObject *message) {
  char *bytes;
  Py_ssize_t length;
  if (PyBytes_AsStringAndSize(message, &bytes, &length) < 0) return NULL;
  if (length > RING_MAX_MESSAGE)
    return PyErr_Format(PyExc_ValueError, "%zd bytes are too many for a ring message", length);
  if (!ring_push(RING(self), bytes, (uint32_t)length)) Py_RETURN_FALSE;
  PyObject *previous = ((RingObject *)self)->last_pushed;
  ((RingObject *)self)->last_pushed = Py_NewRef(message);
  Py_XDECREF(previous);
  Py_RETURN_TRUE;
}

static PyObject *pop(PyObject *self, PyObject *Py_UNUSED(unused)) {
  int32_t length = ring_next(RING(self));
  if (length == RING_EMPTY) Py_RETURN_NONE;
  if (length == RING_CORRUPT) return PyErr_Format(PyExc_ValueError, "the ring was overwritten");
  PyObject *message = PyBytes_FromStringAndSize(NULL, length);
  if (message) ring_take(RING(self), PyBytes_AsString(message), (uint32_t)length);
  return message;
}

static PyObject *next_message(PyObject *self) {
  PyObject *message = pop(self, NULL);
  if (message != Py_None) return message;
  Py_DECREF(message);
  return NULL;
}

static PyObject *pushed_last(PyObject *self, PyObject *message) {
  return PyBool_FromLong(((RingObject *)self)->last_pushed == message);
}

static PyObject *finished(PyObject *self, PyObject *number) {
  unsigned long queue = PyLong_AsUnsignedLong(number);
  if (PyErr_Occurred()) return NULL;
  if (queue >= RING_QUEUES) return PyErr_Format(PyExc_ValueError, "there is no queue %lu", queue);
  return PyLong_FromUnsignedLongLong(ring_finished(RING(self), queue));
}

static PyObject *has_room(PyObject *self, PyObject *size) {
  uint32_t bytes = (uint32_t)PyLong_AsUnsignedLong(size);
  if (PyErr_Occurred()) return NULL;
  return PyBool_FromLong(ring_has_room(RING(self), bytes));
}

static PyObject *arm(PyObject *self, PyObject *asleep) {
  ring_arm(RING(self), asleep == Py_True);
  return PyBool_FromLong(ring_ready(RING(self)));
}

static PyObject *wake(PyObject *self, PyObject *Py_UNUSED(unused)) {
  ring_wake(RING(self));
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"push", push, METH_O, NULL}, {"pop", pop, METH_NOARGS, NULL},
    {"has_room", has_room, METH_O, NULL}, {"arm", arm, METH_O, NULL},
    {"pushed_last", pushed_last, METH_O, NULL}, {"finished", finished, METH_O, NULL},
    {"wake", wake, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, ring_new}, {Py_tp_dealloc, ring_free}, {Py_tp_methods, methods},
    {Py_tp_iter, PyObject_SelfIter}, {Py_tp_iternext, next_message}, {0, NULL}};

PyType_Spec ring_spec = {"offload_protocol._native.Ring", sizeof(RingObject), 0,
                         Py_TPFLAGS_DEFAULT, slots};

enum { MOST_SPUN_RINGS = 64 };

/* Heads are compared with a snapshot, so a message that another thread takes still counts. */
struct snapshot {
  Py_ssize_t count;
  struct {
    uint32_t *head, seen;
    const unsigned char *next; /* where the next message will be */
  } rings[MOST_SPUN_RINGS];
};

static bool any_moved(void *subject) {
  struct snapshot *snapshot = subject;
  for (Py_ssize_t i = 0; i < snapshot->count; i++) {
    if (__atomic_load_n(snapshot->rings[i].head, __ATOMIC_ACQUIRE) == snapshot->rings[i].seen)
      continue;
    /* The message comes over from the peer's core while this thread takes the GIL. */
    for (int at = 0; at < RING_USUAL_MESSAGE; at += 64)
      __builtin_prefetch(snapshot->rings[i].next + at);
    return true;
  }
  return false;
}

PyObject *spin_on_rings(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
  if (!takes(count, 2)) return NULL;
  struct snapshot snapshot;
  snapshot.count = PyTuple_Size(args[0]);
  int64_t budget = PyLong_AsLongLong(args[1]);
  if (PyErr_Occurred()) return NULL;
  if (snapshot.count > MOST_SPUN_RINGS) return PyLong_FromLong(SPIN_CROWDED);
  for (Py_ssize_t i = 0; i < snapshot.count; i++) {
    PyObject *item = PyTuple_GetItem(args[0], i);
    if (!is_ring(item)) return NULL;
    snapshot.rings[i].head = &RING(item)->in.words->head;
    snapshot.rings[i].seen = RING(item)->in.position;
    snapshot.rings[i].next = RING(item)->in.data + snapshot.rings[i].seen % RING_CAPACITY;
    __builtin_prefetch(snapshot.rings[i].next);
  }
  enum spin_outcome outcome;
  Py_BEGIN_ALLOW_THREADS
  outcome = spin_until(&spin_history, any_moved, &snapshot, budget);
  Py_END_ALLOW_THREADS
  return PyLong_FromLong(outcome);
}
