/* The executor's data. The other files act on it; executor.h lists them in order. */
#ifndef WORKER_MODEL_H
#define WORKER_MODEL_H

#include "channel.h"
#include "list.h"
#include "memory.h"
#include "messages.h"
#include "offloadd/backends/stream.h"
#include "offloadd/status_page/layout.h"
#include "ring.h"
#include "spin.h"
#include "table.h"

enum {
  /* Device memory that each slot keeps for small maps. */
  SLOT_SCRATCH = 64 << 10,
  /* The most output that a slot holds back for a job. The worker copies it in a microsecond or
   * two, where waiting for the kernel's end before the download would cost some six. */
  HELD_OUTPUTS = 16 << 10,
  /* No kernel on any device takes more. */
  MOST_PARAMETERS = 64 << 10,
  /* Kernels are timed apart for each power of four of their thread count. */
  SIZE_CLASSES = 20,
  /* The service's stream, and one for each direction in which evicted memory moves. */
  MOST_WATCHES = 3,
};

/* What the supervisor has lent to a connection. */

struct resource {
  uint64_t handle;
  uint32_t users; /* running jobs */
  bool leaving;   /* asked back: only running jobs and their callbacks' jobs may still use it */
  int64_t used_ns; /* when the last job that used it ended */
};

/* A buffer, at its device address, or a segment, at its host address. */
struct region {
  struct resource resource;
  uint64_t address, size;
  bool is_global; /* a module's variable, which may lie in memory that kernels can't write */
  bool read_only; /* the supervisor has a copy of it, and must hear of the first write */
};

struct kernel_limits {
  uint64_t team_dims[3], thread_dims[3], threads, dynamic_shared;
  uint64_t required_threads[3], grid_dims[3], cluster[3]; /* zeros if there is no such limit */
};

/* Where a kernel wants arguments of certain kinds, sizes and types, which are known to suit it. */
struct layout {
  uint64_t *shapes; /* of the arguments */
  uint32_t count, size, offsets[];
};

struct geometry {
  uint32_t teams[3], threads[3];
  uint32_t most_teams; /* that a cooperative launch may have */
};

/* What Python chose for a launch that is cooperative, or left out `teams` or `threads`. */
struct default_geometry {
  struct geometry_question {
    uint64_t shared_bytes, threads[3];
    bool has_teams, has_size, cooperative;
    bool extends_along[3]; /* whether its `size` is over 1 there */
    bool padding[2];       /* so that memcmp can compare two of these */
  } question;
  struct geometry answer;
};

enum { DECISIONS_KEPT = 16 };

struct kernel {
  struct resource resource; /* its handle is the image's */
  struct kernel *next;      /* with the same hash */
  struct blob *name, *selector, *variant, *note;
  void *handle;
  struct kernel_limits limits;
  bool prints, uses_channel;
  uint32_t layouts_made, geometries_made; /* the oldest gives way to a new one */
  struct layout *layouts[DECISIONS_KEPT];
  uint32_t cost_ns[SIZE_CLASSES]; /* the estimated time of a launch, or 0 if none was timed */
  struct default_geometry geometries[DECISIONS_KEPT];
};

/* A checked job, as commands for a stream. */

/* What `plan_bind` and the pacing need to know about a command. */
struct annotation {
  bool in_scratch, on_stage; /* whether a copy's device or host end counts from the job's own */
  bool is_global;
  uint32_t params_at;
  uint64_t destination;           /* of an output that is held back */
  uint32_t *cost_ns, estimate_ns; /* a launch's entry in its kernel, and what that held */
};

struct placed_map {
  uint64_t argument, offset, size;
};

struct plan {
  struct plan *next_spare;
  VECTOR(struct command) commands; /* inputs, then the work from `work_at`, then `outputs_at` on */
  VECTOR(struct annotation) annotations;
  VECTOR(unsigned char) params;
  VECTOR(uint32_t) map_pointers; /* where `params` holds an offset into the scratch memory */
  VECTOR(struct placed_map) maps;
  VECTOR(struct resource *) resources;
  struct plan_summary {
    uint64_t changes; /* of its connection, when it was made */
    size_t work_at, outputs_at;
    uint64_t scratch, stage, stage_in, stage_out;
    struct kernel *kernel; /* the first, with its geometry */
    uint32_t teams[3], threads[3];
    bool prints, uses_channel, captured, uses_parent, writes_buffers;
    bool holds_outputs, outputs_wait; /* see held_outputs.h */
    bool writes_segments; /* an output goes straight to memory that the program can see */
    bool has_effects; /* whether running it twice could differ from running it once */
  } summary;
};

/* Connections and their jobs. A command is a job that has a queue. */

struct transport {
  struct connection *connection;
  bool is_ring;
  struct queue **queues; /* by number, once there is one */
};

struct connection {
  uint64_t id;
  uint32_t window, job_count, command_count;
  uint32_t kernel_slots; /* slots that run its kernels */
  struct status_account *account;
  bool closed;
  bool throttled;    /* its socket is too far behind to take events */
  bool suspended;    /* memory that its kernels may reach by address is not all here */
  struct slot *last_slot;
  uint64_t last_queue; /* that a command on its ring named */
  struct transport by_socket, by_ring;
  struct ring ring;
  bool has_ring, ring_readable, is_polled;
  struct link polling; /* in one of the poller's lists */
  uint32_t wake_bit;
  struct link backlog; /* final replies that wait for room on the ring */
  struct link backlogged;
  struct link turns; /* its places in the ready queues */
  struct table jobs, last_in_stream, failures[2];
  struct table buffers, segments, kernels;
  uint64_t changes; /* counts the times that anything in those three was recalled */
};

struct queue {
  struct transport *transport;
  uint32_t number;
  uint64_t last_id;
  struct link commands; /* that have not ended, in order */
  struct job *next;     /* the first of them that has not started */
  struct slot *slot;    /* while any runs */
  struct link waiters;  /* dependencies on it, by the id that they wait for */
};

/* A reason for a job to wait. */
struct dependency {
  struct link link; /* in another job's `dependants`, or a queue's `waiters` */
  struct job *waiter;
  uint64_t id;
  bool needs_success;
};

enum job_state {
  JOB_BLOCKED,     /* by other jobs */
  JOB_WOKEN,       /* the scheduler is about to look at it */
  JOB_UNPROVIDED,  /* waits for the supervisor to provide something that it names */
  JOB_READY,       /* waits for a slot */
  JOB_BEHIND,      /* a command that waits for room on its queue's slot */
  JOB_WANTS_SCRATCH,
  JOB_RUNNING,
};

enum job_stage { STAGE_INPUTS, STAGE_WORK, STAGE_LISTENING, STAGE_OUTPUTS, STAGE_ENDING };

enum { TRACED_INPUTS, TRACED_WORK, TRACED_PHASES };

struct job {
  struct link link; /* in the list that its state implies */
  enum job_state state;
  struct connection *connection;
  struct transport *transport;
  struct submit submit;
  struct bytes message, inline_data;
  struct error *error; /* why it must fail */
  struct blob *reply;  /* its `done`, if Python has carried it out */
  uint64_t restored, evicted; /* the bytes that were moved for its sake */
  int64_t admitted_ns;

  struct queue *queue;
  struct link in_queue;
  uint32_t blockers, dependency_count;
  struct dependency *dependencies;
  struct link dependants;
  struct job *earlier, *later; /* in its stream */
  struct turn *turn;           /* while it is ready */

  uint64_t parent; /* the job in this worker whose callback submitted it */
  bool nested;     /* it has a parent, here or in another worker */
  bool has_kernel, prints;
  bool asked_for_scratch, was_expected, was_unprovided;
  uint64_t scratch; /* the device address of its maps */

  /* While it runs. */
  struct slot *slot;
  struct plan *plan;
  struct status_entry *status;
  struct job *borrows_from; /* the parent whose maps it copies to or from */
  uint32_t borrowers;
  enum job_stage stage;
  size_t cursor;     /* the next of its commands */
  uint64_t progress; /* the bytes of that command that have been issued */
  uint32_t fence;    /* follows all that it has issued */
  bool aborted_late; /* all its commands had been issued by then */
  bool launched, passed, is_inline, traced, wants_quiet, output_taken;
  int64_t started_ns, aborted_ns, cost_ns;
  uint32_t phase_fences[TRACED_PHASES];
  int64_t active_ns, phase_ends_ns[TRACED_PHASES], ended_ns;

  argument_vector arguments; /* of its launch */
  unsigned char storage[];   /* of `message` and `inline_data` */
};

/* Stream slots. */

struct pinned {
  unsigned char *host;
  uint64_t device;
};

struct open_call {
  uint64_t number;
  uint32_t size, name_size;
  int64_t called_ns;
  unsigned char name[CHANNEL_MAX_NAME];
};

/* What a running job has yet to tell its client, or to hear from it. */
struct events {
  struct job *job;
  struct channel channel; /* with no block if the job has none, or was aborted */
  int64_t credit, progress_ns;
  uint64_t last_call;
  struct blob *unsent; /* a message that found no room or no credit */
  int64_t unsent_cost;
  struct blob *printed;
  size_t printed_sent;
  struct open_call calls[CHANNEL_MAILBOXES];
};

/* A stream that has one job at a time, or several commands of one queue. */
struct slot {
  struct link link; /* in `free_slots`, `busy_slots` or `borrowed_slots` */
  uint32_t number;
  struct stream *stream;
  struct status_log *log;
  uint64_t scratch;
  struct link jobs; /* in order */
  struct queue *queue;
  bool has_kernel, is_borrowed;
  uint32_t signalled, passed;
  bool unsignalled; /* something was issued after the last fence */
  uint32_t unsignalled_jobs;
  int64_t cost_ns, unsignalled_cost_ns;
  int64_t taken_ns, issued_ns;
  int64_t active_ns; /* since when its oldest job has had nothing ahead of it */
  struct pinned inline_memory, channel_memory, held_outputs;
  struct events events;
};

struct ready_queue {
  struct link levels; /* highest priority first */
  size_t count;
  bool rescued; /* the last start went to a priority that had been held back */
};

struct printer {
  uint32_t jobs;    /* running, that may print */
  uint64_t owner;   /* the id of their connection */
  int64_t taken_ns; /* since when there have been any */
  int64_t asked_ns; /* when another connection asked for the output, or 0 */
};

struct poller {
  int epoll;
  struct wake_page *wake_page;
  struct link polled, parked; /* the latest last */
  size_t ring_count, polled_count;
  VECTOR(struct connection *) by_wake_bit;
  int64_t next_epoll_ns, next_sweep_ns;
};

struct executor;

/* The decisions, and the rare tasks, that are left to Python. `part` is 0 for a job's launch, and
 * counts its steps from 1. A hook that finds the context spoiled sets `halted`. A hook may call the
 * functions of executor.h that are marked as safe there. */
struct hooks {
  /* Has the supervisor provide all that the job names, and then calls `executor_resume`. */
  void (*provide)(struct executor *, struct job *, unsigned part);
  /* Checks the arguments against the kernel's signature, and fills in `size` and `offsets`. */
  struct error *(*lay_out)(struct executor *, struct job *, unsigned part, struct layout *,
                           size_t count);
  /* For a geometry that is incomplete or cooperative, or beyond the kernel's limits. */
  struct error *(*choose_geometry)(struct executor *, struct job *, unsigned part,
                                   struct geometry *);
  /* Finds device memory for the job's maps, now or later, and calls `executor_grant`. */
  void (*reserve_scratch)(struct executor *, struct job *, uint64_t size);
  void (*release_scratch)(struct executor *, struct job *);
  /* Zeroed memory that lasts as long as the worker. */
  struct error *(*pin)(struct executor *, size_t size, struct pinned *);
  /* A stream's status as an error. `action` completes "can't ...". */
  struct error *(*explain)(struct executor *, int status, const char *action);
  /* A stream refused a fence, so nobody will learn when its work ends. Halts. */
  void (*strand)(struct executor *, int status);
  /* The body of a channel's text record, formatted. */
  struct error *(*format_text)(struct executor *, struct bytes record, struct blob **text);
  /* What plain kernels have printed. With a slot, first flushes what its ended kernel printed. */
  struct error *(*take_printed)(struct executor *, struct slot *, bool last_writer,
                                struct blob **text);
  /* At most `most` bytes of valid UTF-8. */
  struct blob *(*to_utf8)(struct executor *, struct bytes, size_t most);
  /* A reply by way of the supervisor. `final_for` is the job that it ends, or 0. */
  void (*send)(struct executor *, struct connection *, struct bytes, uint64_t final_for,
               bool succeeded);
  /* The job failed after it had begun to write buffers, or it was to initialize them. */
  void (*report_damage)(struct executor *, struct job *);
  void (*report_misuse)(struct executor *, struct connection *, struct bytes reason);
  void (*trace)(struct executor *, struct job *, const char *phase, struct bytes name,
                int64_t start_ns, int64_t end_ns);
  /* The last kernel has ended, and `wants_quiet` is set. */
  void (*on_quiet)(struct executor *);
};

/* Python sets these whenever it likes. */
struct controls {
  uint32_t streams;    /* how many slots may run kernels, apart from callbacks' */
  uint32_t copy_slots; /* how many are kept for jobs with no kernel */
  uint64_t most_scratch;
  bool gate_open; /* it is this user's turn */
  bool paused;    /* no kernels start, so that those which run can end */
  bool wants_quiet, tracing;
};

struct executor {
  const struct hooks *hooks;
  void *owner;
  struct controls controls;
  struct status_page *status;
  struct blob *device;
  int64_t spin_ns; /* for how long to poll running work before napping */

  int64_t now_ns; /* as of this step */
  bool news;      /* this step has done something */
  bool has_started_job;
  int64_t last_command_ns; /* when any command last came or started */
  bool attention; /* Python has something to look at */
  bool halted;    /* the worker is about to end: nothing more may be said or recorded */
  bool must_return;

  struct table connections;
  struct link woken, backlogged;
  /* Copies and callbacks' jobs go first, since running kernels may be waiting for them. */
  struct ready_queue express, kernels;
  struct link free_slots, busy_slots, borrowed_slots;
  uint32_t slot_count, free_count, kernel_slots, job_count, running_count;
  struct printer printer;
  struct poller poller;

  struct watch {
    struct stream *stream; /* which Python drives */
    uint32_t fence;
  } watches[MOST_WATCHES];
  uint32_t watch_count;
  int64_t doorbell_seen, last_news_ns, return_ns, after_news_ns, returned_ns;
  struct spin_history spin_history;

  struct plan *spare_plans;
  struct job *spare_jobs; /* linked by `later` */
  size_t spare_job_count;
  argument_vector step_arguments; /* of the step that is being planned */
  struct record record;
  unsigned char incoming[RING_MAX_MESSAGE];
  unsigned char outgoing[MAX_INLINE + RING_MAX_MESSAGE];
};

#endif
