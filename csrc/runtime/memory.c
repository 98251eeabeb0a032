// The calls on a context's memory.
#include <string.h>

#include "runtime/context.h"

lc_status lc_memory_used(lc_context *context, int64_t *n_used, size_t *n_bytes) {
    LC_TRY(lc_context_enter_to_read(context));
    *n_used = context->cache.n_used;
    *n_bytes = context->cache.n_pages * lc_page_size(&context->cache.layout);
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_sequence(lc_context *context, int32_t seq_id, lc_sequence_info *info,
                             lc_span into) {
    LC_TRY(lc_context_enter_to_read(context));
    const lc_sequence *s = lc_cache_find(&context->cache, seq_id);
    *info = s ? (lc_sequence_info){s->length, s->n_exact, s->origin} : (lc_sequence_info){0};
    size_t size = info->length * sizeof(int32_t);
    if (s && into.size == 2 * size) {
        memcpy(into.data, s->tokens, size);
        memcpy((char *)into.data + size, s->positions, size);
    }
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

lc_status lc_memory_defrag(lc_context *context) {
    LC_TRY(lc_context_enter(context));
    lc_status status = lc_cache_defrag(&context->cache);
    return lc_context_leave(context,
                            status == LC_OK ? lc_scheduler_trim(context->scheduler) : status);
}

lc_status lc_memory_move(lc_context *context, int32_t seq_id, int64_t start, int64_t stop,
                         int64_t delta, int64_t divisor, const lc_rotation *rotation) {
    LC_TRY(lc_context_enter(context));
    lc_status status = LC_OK;
    lc_sequence *sequence = lc_cache_find(&context->cache, seq_id);
    if (sequence)
        status = lc_cache_move(&context->cache, sequence, lc_sequence_search(sequence, start),
                               lc_sequence_search(sequence, stop), delta, divisor, rotation);
    return lc_context_leave(context, status);
}

lc_status lc_state_size(lc_context *context, int32_t seq_id, size_t *size) {
    LC_TRY(lc_context_enter_to_read(context));
    *size = lc_cache_state_size(&context->cache, seq_id);
    return lc_context_leave(context, LC_OK);
}

lc_status lc_state_write(lc_context *context, int32_t seq_id, lc_span into) {
    LC_TRY(lc_context_enter(context));
    return lc_context_leave(context, lc_cache_write_state(&context->cache, seq_id, into));
}

lc_status lc_state_read(lc_context *context, int32_t seq_id, int32_t last_id, lc_span from) {
    LC_TRY(lc_context_enter(context));
    return lc_context_leave(context, lc_cache_read_state(&context->cache, seq_id, last_id,
                                                         context->params.n_vocab, from));
}
