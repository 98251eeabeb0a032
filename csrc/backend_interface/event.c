// Events, and the record of unfinished work that they consult.

#include "backend_interface/backend.h"

struct lc_event {
    lc_object object;
    lc_backend *backend;
    atomic_ullong n_begun, n_transfers;
};

// Takes the backend's spin lock. In a forked child, an inherited lock or run belongs to a thread
// that is gone, and is ignored.
static void lock(lc_backend *backend) {
    int fork_count = lc_fork_count();
    while (atomic_exchange(&backend->lock_state, 1 + fork_count) == 1 + fork_count) lc_yield();
    if (backend->fork_count != fork_count) backend->unfinished = NULL;
    backend->fork_count = fork_count;
}

static void unlock(lc_backend *backend) { atomic_store(&backend->lock_state, 0); }

void lc_work_begin(lc_backend *backend, lc_work *work) {
    lock(backend);
    *work = (lc_work){backend->unfinished, backend->n_begun++, lc_this_thread()};
    backend->unfinished = work;
    unlock(backend);
}

void lc_work_end(lc_backend *backend, lc_work *work) {
    lock(backend);
    lc_work **link = &backend->unfinished;
    while (*link && *link != work) link = &(*link)->next;
    if (*link) *link = work->next;
    unlock(backend);
}

static void destroy_event(void *event) { lc_release(((lc_event *)event)->backend); }

lc_status lc_event_new(lc_backend *backend, lc_event **event) {
    *event = lc_object_new(sizeof **event, LC_KIND_EVENT, destroy_event);
    if (!*event) return lc_fail_memory();
    (*event)->backend = lc_retain(backend);
    return LC_OK;
}

void lc_event_record(lc_event *event) {
    atomic_store(&event->n_transfers, atomic_load(&event->backend->n_transfers));
    lock(event->backend);
    atomic_store(&event->n_begun, event->backend->n_begun);
    unlock(event->backend);
}

lc_status lc_event_done(const lc_event *event, bool *done) {
    lock(event->backend);
    const lc_work *work = event->backend->unfinished;
    while (work &&
           (work->number >= atomic_load(&event->n_begun) || work->thread == lc_this_thread()))
        work = work->next;
    unlock(event->backend);
    *done = !work;
    if (work || !event->backend->is_device) return LC_OK;
    return event->backend->api->transfers_done(event->backend, atomic_load(&event->n_transfers),
                                               done);
}
