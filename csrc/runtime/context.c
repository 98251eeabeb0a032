// A context's life, and the guard that admits one call at a time.
#include "runtime/context.h"

#include <unistd.h>

enum { MAX_LAYERS = 1 << 12, MAX_HEADS = 1 << 12, MAX_HEAD_SIZE = 1 << 12 };

static void destroy_context(void *object) {
    lc_context *context = object;
    lc_cache_destroy(&context->cache);
    lc_release(context->scheduler);
}

static bool within(int64_t value, int64_t most) { return value >= 1 && value <= most; }

lc_status lc_context_new(lc_scheduler *scheduler, const lc_context_params *params,
                         lc_context **result) {
    if (params->kv_type != LC_F32 && params->kv_type != LC_F16 && params->kv_type != LC_Q8_0)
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
    atomic_store(&context->caller, lc_this_thread());
    return LC_OK;
}

lc_status lc_context_leave(lc_context *context, lc_status status) {
    atomic_store(&context->caller, NULL);
    atomic_store(&context->busy, false);
    return status;
}

void lc_context_abort(lc_context *context) { atomic_store(&context->aborted, true); }

void lc_context_wait(lc_context *context) {
    for (const void *caller; (caller = atomic_load(&context->caller)) &&
                             caller != lc_this_thread() &&
                             atomic_load(&context->callers_fork_count) == lc_fork_count();)
        usleep(200);
}
