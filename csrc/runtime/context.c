// A context's life, the guard that admits one call at a time, and the calls on its memory.
#include "runtime/context.h"

#include <unistd.h>

enum { MAX_LAYERS = 1 << 12, MAX_HEADS = 1 << 12, MAX_HEAD_SIZE = 1 << 12 };

static _Thread_local char this_thread;

static void destroy_context(void *object) {
    lc_context *context = object;
    lc_cache_destroy(&context->cache);
    lc_release(context->scheduler);
}

static bool within(int64_t value, int64_t most) { return value >= 1 && value <= most; }

lc_status lc_context_new(lc_scheduler *scheduler, const lc_context_params *params,
                         lc_context **result) {
    if (params->kv_type != LC_F32 && params->kv_type != LC_F16)
        return lc_fail(LC_UNSUPPORTED, "the cache cannot be of type %d", params->kv_type);
    if (!within(params->n_layers, MAX_LAYERS) || !within(params->n_kv_heads, MAX_HEADS) ||
        !within(params->head_size, MAX_HEAD_SIZE) || !within(params->n_ctx, INT32_MAX) ||
        params->n_vocab < 1 || params->n_ubatch < 1)
        return lc_fail(LC_BAD_ARGUMENT, "a size of the context is out of range");
    lc_context *context = lc_object_new(sizeof *context, LC_KIND_CONTEXT, destroy_context);
    if (!context) return lc_fail_memory();
    context->scheduler = lc_retain(scheduler);
    context->params = *params;
    context->cache = (lc_cache){
        .backend = scheduler->backend,
        .layout = {params->kv_type, params->n_layers, params->n_kv_heads, params->head_size},
        .quota = params->n_ctx,
    };
    *result = context;
    return LC_OK;
}

lc_status lc_context_enter(lc_context *context) {
    if (atomic_exchange(&context->busy, true))
        return lc_fail(LC_BUSY, "the context is inside another call");
    atomic_store(&context->aborted, false);
    atomic_store(&context->callers_fork_count, lc_fork_count());
    atomic_store(&context->caller, &this_thread);
    return LC_OK;
}

lc_status lc_context_leave(lc_context *context, lc_status status) {
    atomic_store(&context->caller, NULL);
    atomic_store(&context->busy, false);
    return status;
}

void lc_context_abort(lc_context *context) { atomic_store(&context->aborted, true); }

void lc_context_wait(lc_context *context) {
    for (const void *caller; (caller = atomic_load(&context->caller)) && caller != &this_thread &&
                             atomic_load(&context->callers_fork_count) == lc_fork_count();)
        usleep(200);
}

lc_status lc_memory_used(lc_context *context, int64_t *n_used) {
    LC_TRY(lc_context_enter(context));
    *n_used = context->cache.n_used;
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_sequence(lc_context *context, int32_t seq_id, int64_t *length,
                             const int32_t **tokens, const int32_t **positions) {
    LC_TRY(lc_context_enter(context));
    const lc_sequence *sequence = lc_cache_find(&context->cache, seq_id);
    *length = sequence ? sequence->length : 0;
    *tokens = sequence ? sequence->tokens : NULL;
    *positions = sequence ? sequence->positions : NULL;
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_remove(lc_context *context, int32_t seq_id, int64_t start, int64_t stop) {
    LC_TRY(lc_context_enter(context));
    lc_status status = LC_OK;
    lc_sequence *sequence = lc_cache_find(&context->cache, seq_id);
    if (sequence)
        status = lc_cache_remove(&context->cache, sequence, lc_sequence_search(sequence, start),
                                 lc_sequence_search(sequence, stop));
    lc_cache_prune(&context->cache);
    return lc_context_leave(context, status);
}

static lc_status copy(lc_cache *cache, int32_t from, int32_t to) {
    if (from < 0 || to < 0) return lc_fail(LC_BAD_ARGUMENT, "a sequence id must not be negative");
    lc_sequence *source, *target;
    LC_TRY(lc_cache_open(cache, from, &source));
    LC_TRY(lc_cache_open(cache, to, &target));
    return lc_cache_copy(cache, source, target);
}

lc_status lc_memory_copy(lc_context *context, int32_t from, int32_t to) {
    LC_TRY(lc_context_enter(context));
    lc_status status = copy(&context->cache, from, to);
    lc_cache_prune(&context->cache);
    return lc_context_leave(context, status);
}

lc_status lc_memory_keep(lc_context *context, int32_t seq_id) {
    LC_TRY(lc_context_enter(context));
    lc_cache_keep(&context->cache, seq_id);
    return lc_context_leave(context, LC_OK);
}
