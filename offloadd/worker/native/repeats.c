#include "repeats.h"

static bool matches(const struct repeat *repeat, const unsigned char *message, size_t size,
                    uint64_t *id) {
  const unsigned char *values = pattern_match(&repeat->submit, message, size, id);
  if (!values) return false;
  const struct value_place *place = repeat->places, *end = place + repeat->place_count;
  for (; place < end; place++)
    memcpy(repeat->parameters + place->parameter_at, values + place->value_at, place->size);
  return true;
}

const struct repeat *repeats_match(RepeatsObject *self, const unsigned char *message, size_t size,
                                   uint64_t *id) {
  for (size_t tried = 0; tried < self->count; tried++, self->last++) {
    if (self->last >= self->count) self->last = 0;
    if (matches(&self->known[self->last], message, size, id)) return &self->known[self->last];
  }
  return NULL;
}

static PyObject *add(PyObject *object, PyObject *args) {
  RepeatsObject *self = (RepeatsObject *)object;
  struct repeat new;
  Py_ssize_t places_size;
  unsigned long long account, start, launch, parameters;
  if (!PyArg_ParseTuple(args, "OKIp" PATTERN_FORMAT "(y#nn)y#(y#y#pK)(KKK)", &new.owner,
                        &new.session, &new.lane, &new.has_effects, PATTERN_FIELDS(new.submit),
                        &new.done, &new.done_size, &new.done_id_at, &new.run_ns_at, &new.places,
                        &places_size, &new.before.each, &new.before.bytes, &new.after.each,
                        &new.after.bytes, &new.overwrites_input, &account, &start, &launch,
                        &parameters))
    return NULL;
  if (self->count == MOST_REPEATS) Py_RETURN_FALSE;
  struct repeat *known = PyMem_Realloc(self->known, (self->count + 1) * sizeof *known);
  if (!known) return PyErr_NoMemory();
  new.arguments = Py_NewRef(args);
  new.place_count = places_size / sizeof *new.places;
  new.account = (struct account *)(uintptr_t)account;
  new.start = (int (*)(void *, int))(uintptr_t)start;
  new.launch = (void *)(uintptr_t)launch;
  new.parameters = (unsigned char *)(uintptr_t)parameters;
  self->known = known;
  known[self->count++] = new;
  Py_RETURN_TRUE;
}

static PyObject *clear(PyObject *object, PyObject *Py_UNUSED(unused)) {
  RepeatsObject *self = (RepeatsObject *)object;
  while (self->count) {
    PyObject *arguments = self->known[--self->count].arguments;
    Py_DECREF(arguments);
  }
  Py_RETURN_NONE;
}

static void repeats_free(PyObject *self) {
  Py_DECREF(clear(self, NULL));
  PyMem_Free(((RepeatsObject *)self)->known);
  free_object(self);
}

static PyMethodDef methods[] = {
    {"add", add, METH_VARARGS, NULL}, {"clear", clear, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}};

static PyType_Slot slots[] = {{Py_tp_new, PyType_GenericNew},
                              {Py_tp_dealloc, repeats_free},
                              {Py_tp_methods, methods},
                              {0, NULL}};

PyType_Spec repeats_spec = {"offloadd.worker._watch.Repeats", sizeof(RepeatsObject), 0,
                            Py_TPFLAGS_DEFAULT, slots};
