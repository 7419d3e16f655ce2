#include "watch.h"

PyObject *ring_type, *watch_type, *repeats_type;
__thread struct spin_history spin_history;

static PyMethodDef functions[] = {{"relay_calls", relay_calls, METH_VARARGS, NULL}, {0}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "offloadd.worker._watch",
                                        .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__watch(void) {
  PyObject *protocol = PyImport_ImportModule("offload_protocol._native");
  ring_type = protocol ? PyObject_GetAttrString(protocol, "Ring") : NULL;
  Py_XDECREF(protocol);
  PyObject *module = ring_type ? PyModule_Create(&definition) : NULL;
  if (!module) return NULL;
  watch_type = PyType_FromSpec(&watch_spec);
  repeats_type = PyType_FromSpec(&repeats_spec);
  PyObject *repeater_type = PyType_FromSpec(&repeater_spec);
  if (PyModule_AddObjectRef(module, "Watch", watch_type) < 0 ||
      PyModule_AddObjectRef(module, "Repeats", repeats_type) < 0 ||
      PyModule_AddObjectRef(module, "Repeater", repeater_type) < 0)
    Py_CLEAR(module);
  Py_XDECREF(repeater_type);
  return module;
}
