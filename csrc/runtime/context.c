// A context's life, and the guard that admits one call at a time.
#include "runtime/context.h"

#include <sched.h>

enum { MAX_LAYERS = 1 << 12, MAX_HEADS = 1 << 12, MAX_HEAD_SIZE = 1 << 12 };

// Fresh pages for each batch of short texts would cost a tenth of its time.
enum { SPARE_BYTES = 32 << 20 };

enum { FREE, READING, CHANGING };

static void destroy_context(void *object) {
    lc_context *context = object;
    lc_cache_destroy(&context->cache);
    lc_cache_destroy(&context->sources);
    lc_cache_destroy(&context->passing);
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
    lc_backend *device = scheduler->backends[LC_DEVICE];
    if (params->n_device_layers < 0 || params->n_device_layers > (device ? params->n_layers : 0))
        return lc_fail(LC_BAD_ARGUMENT, "so many layers cannot be on the device");
    lc_context *context = lc_object_new(sizeof *context, LC_KIND_CONTEXT, destroy_context);
    if (!context) return lc_fail_memory();
    context->scheduler = lc_retain(scheduler);
    context->params = *params;
    context->cache = context->sources = (lc_cache){
        .device = params->n_device_layers ? device : NULL,
        .layout = {params->kv_type, params->n_layers, params->n_kv_heads, params->head_size,
                   params->n_layers - params->n_device_layers},
        .quota = params->n_ctx,
    };
    context->passing = (lc_cache){
        .device = device,
        .layout = {LC_F32, 1, params->n_kv_heads, params->head_size, !device},
        .quota = INT32_MAX,
        .spare_limit = SPARE_BYTES,
    };
    *result = context;
    return LC_OK;
}

static lc_status enter(lc_context *context, int use) {
    for (int found = FREE; !atomic_compare_exchange_strong(&context->use, &found, use);
         found = FREE) {
        if (atomic_load(&context->caller) &&
            atomic_load(&context->callers_fork_count) != lc_fork_count())
            return lc_fail(LC_BUSY, "the context was inside a call when this process forked, and "
                                    "that call will never end here; make a new context");
        if (found == CHANGING) return lc_fail(LC_BUSY, "the context is inside another call");
        sched_yield();
    }
    atomic_store(&context->aborted, false);
    atomic_store(&context->callers_fork_count, lc_fork_count());
    atomic_store(&context->caller, lc_this_thread());
    return LC_OK;
}

lc_status lc_context_enter(lc_context *context) { return enter(context, CHANGING); }

lc_status lc_context_enter_to_read(lc_context *context) { return enter(context, READING); }

lc_status lc_context_leave(lc_context *context, lc_status status) {
    atomic_store(&context->caller, NULL);
    atomic_store(&context->use, FREE);
    return status;
}

void lc_context_abort(lc_context *context) { atomic_store(&context->aborted, true); }

bool lc_context_busy_elsewhere(const lc_context *context) {
    const void *caller = atomic_load(&context->caller);
    return caller && caller != lc_this_thread() &&
           atomic_load(&context->callers_fork_count) == lc_fork_count();
}
