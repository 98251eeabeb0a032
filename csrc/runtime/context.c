// A context's life, and the guard that admits one call at a time.
#include "runtime/context.h"

// Another call waits for a quick use to end, and fails during a long one.
enum { FREE, QUICK_USE, LONG_USE };

static void destroy_context(void *object) {
    lc_context *context = object;
    lc_cache_destroy(&context->cache);
    lc_release(context->scheduler);
}

lc_status lc_context_new(lc_scheduler *scheduler, const lc_context_params *params,
                         const lc_group_params *groups, int n_groups, lc_context **result) {
    if (params->n_ctx < 1 || params->n_ctx > INT32_MAX || params->n_vocab < 1 ||
        params->n_ubatch < 1 || n_groups < 0)
        return lc_fail(LC_BAD_ARGUMENT, "a size of the context is out of range");
    lc_context *context = lc_object_new(sizeof *context, LC_KIND_CONTEXT, destroy_context);
    if (!context) return lc_fail_memory();
    context->scheduler = lc_retain(scheduler);
    context->params = *params;
    lc_status status =
        lc_cache_init(&context->cache, params, groups, n_groups, scheduler->backends[LC_DEVICE]);
    if (status == LC_OK) *result = context;
    else lc_release(context);
    return status;
}

void lc_context_end_step(lc_context *context, bool commit) {
    for (lc_sequence *sequence; (sequence = context->open);) {
        context->open = sequence->next_open;
        (commit ? lc_cache_commit : lc_cache_abort)(&context->cache, sequence);
        lc_cache_drop_if_empty(&context->cache, &context->cache.sequences, sequence);
    }
}

static lc_status enter(lc_context *context, int use) {
    for (int found = FREE; !atomic_compare_exchange_strong(&context->use, &found, use);
         found = FREE) {
        if (atomic_load(&context->caller) &&
            atomic_load(&context->callers_fork_count) != lc_fork_count())
            return lc_fail(LC_BUSY, "the context was inside a call when this process forked, and "
                                    "that call will never end here; make a new context");
        if (found == LONG_USE) return lc_fail(LC_BUSY, "the context is inside another call");
        lc_yield();
    }
    atomic_store(&context->aborted, false);
    atomic_store(&context->callers_fork_count, lc_fork_count());
    atomic_store(&context->caller, lc_this_thread());
    return LC_OK;
}

lc_status lc_context_enter(lc_context *context) {
    LC_TRY(enter(context, LONG_USE));
    atomic_fetch_add(&context->n_changes, 1);
    lc_context_end_step(context, true);
    return LC_OK;
}

lc_status lc_context_enter_to_read(lc_context *context) { return enter(context, QUICK_USE); }

lc_status lc_context_leave(lc_context *context, lc_status status) {
    atomic_store(&context->caller, NULL);
    atomic_store(&context->use, FREE);
    return status;
}

// Ends the open step if this thread ran it. If the context is busy, the call that it is inside has
// committed the step already.
static void end_own_step(lc_context *context, bool commit) {
    if (enter(context, QUICK_USE) != LC_OK) return;
    if (context->opener == lc_this_thread()) lc_context_end_step(context, commit);
    lc_context_leave(context, LC_OK);
}

void lc_context_retract(lc_context *context) { end_own_step(context, false); }

void lc_context_commit(lc_context *context) { end_own_step(context, true); }

void lc_context_abort(lc_context *context) { atomic_store(&context->aborted, true); }

int64_t lc_context_n_changes(const lc_context *context) { return atomic_load(&context->n_changes); }

bool lc_context_busy_elsewhere(const lc_context *context) {
    const void *caller = atomic_load(&context->caller);
    return caller && caller != lc_this_thread() &&
           atomic_load(&context->callers_fork_count) == lc_fork_count();
}
