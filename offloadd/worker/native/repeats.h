/* The submits of one connection that may be run without being decoded. */
#include "watch.h"

enum { MOST_REPEATS = 32 };

struct value_place {
  uint32_t parameter_at, value_at, size;
};

struct copy {
  char *target, *source;
  size_t size;
};

struct copies {
  const struct copy *each;
  Py_ssize_t bytes;
};

struct account { /* of the shortcut, as in shortcut.py */
  int64_t saved_ns, usual_ns, most_saved_ns;
};

/* Two checked messages, and where in them one job differs from the next. */
struct repeat {
  PyObject *arguments; /* keeps all that is pointed to alive */
  PyObject *owner;
  struct pattern submit;
  const unsigned char *done;
  Py_ssize_t done_size, done_id_at, run_ns_at;
  const struct value_place *places;
  size_t place_count;
  struct copies before, after;
  struct account *account; /* or NULL */
  int (*start)(void *, int quiet);
  void *launch;
  unsigned char *parameters;
  uint64_t session;
  unsigned lane;
  int has_effects, overwrites_input;
};

typedef struct {
  PyObject_HEAD
  struct repeat *known;
  size_t count, last;
} RepeatsObject;

/* Needs no GIL. If the message is a repeat, gives its id and puts its values in the parameters. */
const struct repeat *repeats_match(RepeatsObject *self, const unsigned char *message, size_t size,
                                   uint64_t *id);
