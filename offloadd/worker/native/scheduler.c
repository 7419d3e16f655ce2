#include "scheduler.h"

#include "held_outputs.h"
#include "job.h"
#include "order.h"
#include "plan.h"
#include "printer.h"
#include "ready.h"
#include "replies.h"
#include "slot.h"

/* For how long a queue may keep its slot while other jobs wait. */
enum { QUEUE_TURN_NS = 2000000 };

static int64_t *status_word(struct executor *executor, enum status_word word) {
  return &executor->status->words[word];
}

static size_t ready_count(const struct executor *executor) {
  return executor->express.count + executor->kernels.count;
}

void job_fail(struct executor *executor, struct job *job, struct error *error) {
  if (job->state == JOB_RUNNING) slot_abort(executor, job, error);
  else job_refuse(executor, job, error);
}

/* Who may start. */

static bool is_users_turn(const struct executor *executor) {
  return executor->controls.gate_open && !executor->controls.paused;
}

static bool has_room_for_kernel(const struct executor *executor) {
  return is_users_turn(executor) && executor->kernel_slots < executor->controls.streams;
}

/* `free_slots` is how many would be left free. */
static bool may_run_kernel(const struct executor *executor, const struct job *job,
                           uint32_t free_slots) {
  /* One connection's long kernels must not take every stream from its user's others. */
  uint32_t streams = executor->controls.streams, connections_share = streams - streams / 4;
  return free_slots >= executor->controls.copy_slots &&
         (job->nested ||
          (has_room_for_kernel(executor) && job->connection->kernel_slots < connections_share));
}

/* Copies go before kernels, so a long backlog of copies would keep every kernel from starting. Once
 * copies have half of the slots, they leave as many free as a waiting kernel needs. */
static bool may_run_copy(const struct executor *executor, const struct job *job) {
  uint32_t copying = executor->slot_count - executor->free_count - executor->kernel_slots;
  bool kernel_waits = executor->kernels.count && has_room_for_kernel(executor);
  return job->nested || !kernel_waits || 2 * copying < executor->slot_count ||
         executor->free_count - 1 > executor->controls.copy_slots;
}

static bool may_print(const struct executor *executor, const struct job *job) {
  return !job->prints || printer_admits(executor, job);
}

static bool may_start(struct executor *executor, struct job *job) {
  if (!executor->free_count || !transport_has_room(job->transport, 0)) return false;
  if (!job->has_kernel) return may_run_copy(executor, job);
  if (!may_run_kernel(executor, job, executor->free_count - 1)) return false;
  if (may_print(executor, job)) return true;
  printer_ask(executor, job);
  return false;
}

/* A ready job may wait for something else: room on its ring, or its own connection's streams. */
static bool ready_jobs_may_need(const struct executor *executor, const struct connection *holder) {
  return executor->free_count <= executor->controls.copy_slots ||
         executor->kernel_slots >= executor->controls.streams || !list_empty(&holder->turns) ||
         printer_is_owned_by(executor, holder);
}

static bool must_give_way(const struct executor *executor, const struct slot *slot,
                          const struct job *job) {
  return ready_count(executor) && ready_jobs_may_need(executor, job->connection) &&
         (executor->now_ns - slot->taken_ns > QUEUE_TURN_NS ||
          ready_outranks(&executor->kernels, job->submit.priority));
}

/* Whether a command may go behind the running ones of its queue, as far as is known unplanned. */
static bool may_follow(const struct executor *executor, const struct slot *slot,
                       const struct job *job) {
  /* Even for a copy, since the slot counts as running a kernel until it is empty. */
  if (slot->has_kernel && !is_users_turn(executor)) return false;
  return !must_give_way(executor, slot, job) && slot_has_room(slot, job);
}

static bool kernel_may_follow(const struct executor *executor, const struct slot *slot,
                              const struct job *job) {
  return may_print(executor, job) &&
         (slot->has_kernel || may_run_kernel(executor, job, executor->free_count));
}

/* Ending. */

static bool initializes(const struct job *job) {
  return job->submit.launch.description.initializes;
}

/* A failed job damages its buffers if it began to write them, or was to give first contents. */
static void report_any_damage(struct executor *executor, struct job *job, bool began_to_write) {
  if (job->error && (began_to_write || initializes(job)))
    executor->hooks->report_damage(executor, job);
}

static void forget(struct executor *executor, struct job *job) {
  struct connection *connection = job->connection;
  table_remove(&connection->jobs, job->submit.id);
  if (job->asked_for_scratch) executor->hooks->release_scratch(executor, job);
  if (connection->closed && !connection->jobs.count) executor->attention = true;
  plan_discard(executor, job);
  job_free(executor, job);
}

/* Every count changes before the reply, since the client may act on the reply at once: its next job
 * must not be refused for this one's sake, and a report that it asks for must include this one. */
static void answer(struct executor *executor, struct job *job) {
  struct connection *connection = job->connection;
  --*(job->submit.queue ? &connection->command_count : &connection->job_count);
  *status_word(executor, STATUS_JOBS) = --executor->job_count;
  ++*status_word(executor, job->error ? STATUS_FAILED : STATUS_DONE);
  ++*(job->error ? &connection->account->failed : &connection->account->done);
  reply_finally(executor, job);
  order_leave(executor, job);
  executor->news = true;
}

/* For a slot that has run a kernel, as its last job ends. */
static void stop_charging(struct executor *executor, struct connection *connection) {
  if (connection->kernel_slots == 1) connection->account->busy += executor->now_ns;
  if (executor->kernel_slots == 1) *status_word(executor, STATUS_BUSY) += executor->now_ns;
}

static void release_slot(struct executor *executor, struct slot *slot,
                         struct connection *connection) {
  if (slot->queue) slot->queue->slot = NULL;
  slot->queue = NULL;
  list_move(&slot->link, executor->free_slots.next);
  executor->free_count++;
  if (!slot->has_kernel) return;
  slot->has_kernel = false;
  connection->kernel_slots--;
  if (--executor->kernel_slots) return;
  if (!executor->controls.wants_quiet || executor->halted) return;
  executor->hooks->on_quiet(executor);
  /* Loading code can take seconds, which the next job must not be charged for. */
  executor->now_ns = spin_now();
}

static void end_running_job(struct executor *executor, struct slot *slot, struct job *job) {
  const struct plan *plan = job->plan;
  /* A job that fails must leave the program's memory alone. This one has run to its end and
   * written all its outputs there, so the attempt to stop it came too late. */
  if (job->aborted_late && plan->summary.writes_segments) {
    free(job->error);
    job->error = NULL;
  }
  if (plan->summary.holds_outputs && !job->error) {
    job->status->effects = true;
    deliver_outputs(plan);
  }
  report_any_damage(executor, job, job->launched && plan->summary.writes_buffers);
  if (slot->has_kernel && job == LIST_LAST(&slot->jobs, struct job, link))
    stop_charging(executor, job->connection);
  *status_word(executor, STATUS_RUNNING) = --executor->running_count;
  answer(executor, job);
  slot_remove(executor, slot, job);
  if (job->prints) printer_leave(executor, job);
  if (job->borrows_from) job->borrows_from->borrowers--;
  for (size_t index = 0; index < plan->resources.count; index++) {
    struct resource *resource = plan->resources.items[index];
    resource->used_ns = executor->now_ns;
    if (!--resource->users && resource->leaving) executor->attention = true;
  }
  if (list_empty(&slot->jobs)) release_slot(executor, slot, job->connection);
  forget(executor, job);
}

/* Plans the next job of a stream while the device is still busy with the one before. If anything is
 * amiss, that will be found again when the job's turn comes. */
static void look_ahead(struct executor *executor, struct slot *slot) {
  struct job *running = LIST_FIRST(&slot->jobs, struct job, link);
  struct job *next = running ? running->later : NULL;
  if (!next || next->was_expected || next->blockers > 1 || next->error || next->parent) return;
  next->was_expected = true;
  int missing;
  free(plan_job(executor, next, &missing));
  if (next->plan && slot->stream->table->expect) slot_expect(slot, next);
}

void scheduler_collect(struct executor *executor) {
  LIST_FOR_EACH(each, &executor->busy_slots) {
    struct slot *slot = OWNER(each, struct slot, link);
    struct queue *queue = slot->queue;
    bool earlier_news = executor->news;
    executor->news = false;
    slot_poll(executor, slot);
    for (struct job *job; !executor->halted && (job = slot_ended_job(slot));)
      end_running_job(executor, slot, job);
    if (executor->news && queue && queue->next && queue->next->state == JOB_BEHIND)
      job_wake(executor, queue->next);
    executor->news |= earlier_news;
    if (!executor->halted) look_ahead(executor, slot);
    if (executor->halted) return;
  }
}

/* Starting. */

/* A back end may keep things for a stream that the connection's next job can use again. */
static struct slot *take_slot(struct executor *executor, struct job *job) {
  struct slot *slot = job->connection->last_slot;
  if (!slot || !list_empty(&slot->jobs) || slot->is_borrowed)
    slot = LIST_FIRST(&executor->free_slots, struct slot, link);
  list_move(&slot->link, &executor->busy_slots);
  executor->free_count--;
  slot->taken_ns = executor->now_ns;
  slot->queue = job->queue;
  if (job->queue) job->queue->slot = slot;
  return job->connection->last_slot = slot;
}

/* For a job that is in no list. False if it must wait; it has then lost its plan. */
static bool get_scratch(struct executor *executor, struct job *job) {
  if (job->plan->summary.scratch <= SLOT_SCRATCH || job->scratch) return true;
  job->state = JOB_WANTS_SCRATCH;
  job->asked_for_scratch = true;
  executor->hooks->reserve_scratch(executor, job, job->plan->summary.scratch);
  if (job->scratch && !job->error) {
    list_remove(&job->link); /* The grant woke it. */
    return true;
  }
  plan_discard(executor, job);
  return false;
}

static void start(struct executor *executor, struct job *job) {
  if (!get_scratch(executor, job)) return;
  /* The driver's calls for the job before, or for memory, took a while, which this job must not be
   * charged for. */
  if (executor->has_started_job || job->asked_for_scratch) executor->now_ns = spin_now();
  executor->has_started_job = true;
  const struct plan *plan = job->plan;
  struct slot *slot = job->queue && job->queue->slot ? job->queue->slot : take_slot(executor, job);
  for (size_t index = 0; index < plan->resources.count; index++)
    plan->resources.items[index]->users++;
  if (plan->summary.uses_parent) {
    job->borrows_from = running_parent(job);
    job->borrows_from->borrowers++;
  }
  if (job->prints) printer_enter(executor, job);
  if (job->has_kernel && !slot->has_kernel) {
    slot->has_kernel = true;
    if (!job->connection->kernel_slots++) job->connection->account->busy -= executor->now_ns;
    if (!executor->kernel_slots++) *status_word(executor, STATUS_BUSY) -= executor->now_ns;
  }
  *status_word(executor, STATUS_RUNNING) = ++executor->running_count;
  status_count_wait(executor->status, executor->now_ns - job->admitted_ns);
  if (job->queue) job_prefetch_successors(job);
  slot_start(executor, slot, job);
  if (!job->queue) return;
  /* The next command may start before this one has ended. */
  report_any_damage(executor, job, false);
  executor->last_command_ns = executor->now_ns;
  order_started(executor, job);
}

/* A job that waits for evicted buffers must not keep the memory that they need. */
static void give_up_scratch(struct executor *executor, struct job *job) {
  if (!job->asked_for_scratch) return;
  job->asked_for_scratch = false;
  job->scratch = 0;
  executor->hooks->release_scratch(executor, job);
}

/* For a job that is in no list. False if it has been refused, or must wait for the supervisor. */
static bool make_plan(struct executor *executor, struct job *job) {
  int missing;
  struct error *error = plan_job(executor, job, &missing);
  if (error) {
    job_refuse(executor, job, error);
  } else if (missing != NOTHING_MISSING && job->queue && job->queue->slot &&
             (job_only_copies(job) || job_only_reads(job))) {
    /* It may be carried out away from its stream, so the earlier commands must end first. */
    job->state = JOB_BEHIND;
  } else if (missing != NOTHING_MISSING) {
    job->state = JOB_UNPROVIDED;
    job->was_unprovided = true;
    give_up_scratch(executor, job);
    executor->hooks->provide(executor, job, (unsigned)missing);
  } else {
    job->has_kernel = job->plan->summary.kernel;
    job->prints = job->plan->summary.prints;
  }
  return job->plan;
}

static void consider_following(struct executor *executor, struct slot *slot, struct job *job) {
  job->state = JOB_BEHIND;
  if (!may_follow(executor, slot, job) || !make_plan(executor, job)) return;
  if (!job->has_kernel || kernel_may_follow(executor, slot, job)) start(executor, job);
  else plan_discard(executor, job);
}

/* The commands ahead of one that initializes a buffer may still need the old contents, so its
 * refusal must not damage the buffer before they have started. The window bounds how many wait. */
static bool must_fail_in_turn(const struct job *job) {
  const struct connection *connection = job->connection;
  return initializes(job) && job->queue && job->blockers && !connection->closed &&
         connection->command_count <= connection->window + REPLY_WINDOW;
}

/* `is_last` says that no other woken job could have a better claim to a slot. */
static void consider(struct executor *executor, struct job *job, bool is_last) {
  if (job->error && must_fail_in_turn(job)) {
    job->state = JOB_BLOCKED;
  } else if (job->error || job->reply) {
    report_any_damage(executor, job, false);
    answer(executor, job);
    forget(executor, job);
  } else if (job->queue && job->queue->slot) {
    consider_following(executor, job->queue->slot, job);
  } else if (make_plan(executor, job)) {
    /* A job that can never fit asks at once, to be refused with the supervisor's figures. */
    bool is_hopeless = job->plan->summary.scratch > executor->controls.most_scratch;
    if (is_hopeless && !get_scratch(executor, job)) return;
    if (is_last && !ready_count(executor) && may_start(executor, job)) {
      start(executor, job);
      return;
    }
    plan_discard(executor, job);
    bool is_express = !job->has_kernel || job->nested;
    ready_add(is_express ? &executor->express : &executor->kernels, job, executor->now_ns);
  }
}

static struct job *take_ready_job(struct executor *executor) {
  if (!executor->free_count) return NULL;
  struct job *job = ready_take(&executor->express, executor, may_start);
  if (job || !has_room_for_kernel(executor)) return job;
  return ready_take(&executor->kernels, executor, may_start);
}

void scheduler_dispatch(struct executor *executor) {
  /* Jobs that are woken meanwhile wait for the next step. So a long queue is handed to the driver
   * one command at a time, with a look at the rings and the device in between. */
  struct link batch;
  list_init(&batch);
  list_move(&batch, &executor->woken);
  list_remove(&executor->woken);
  for (struct job *job; (job = LIST_FIRST(&batch, struct job, link));) {
    list_move(&job->link, &executor->woken);
    if (executor->halted) continue;
    list_remove(&job->link);
    consider(executor, job, list_empty(&batch));
    executor->news = true;
  }
  for (struct job *job;
       ready_count(executor) && !executor->halted && (job = take_ready_job(executor));) {
    if (make_plan(executor, job)) start(executor, job);
    executor->news = true;
  }
  if (executor->news) *status_word(executor, STATUS_READY) = (int64_t)ready_count(executor);
}
