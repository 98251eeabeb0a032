// The calls on a context's memory.
#include <string.h>

#include "runtime/context.h"

lc_status lc_memory_used(lc_context *context, lc_usage *usage) {
    LC_TRY(lc_context_enter_to_read(context));
    const lc_cache *cache = &context->cache;
    int64_t n_pages = cache->n_pages + context->sources.n_pages;
    *usage = (lc_usage){cache->n_used,
                        context->sources.n_used,
                        cache->n_sequences + context->sources.n_sequences,
                        n_pages * lc_page_size(&cache->layout),
                        n_pages * lc_device_part_size(&cache->layout),
                        context->passing.spare_size};
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_ids(lc_context *context, lc_span into) {
    LC_TRY(lc_context_enter_to_read(context));
    int64_t n_first = context->cache.n_sequences, count = n_first + context->sources.n_sequences;
    for (int64_t i = 0; i < lc_min(count, into.size / sizeof(int32_t)); i++)
        ((int32_t *)into.data)[i] = i < n_first ? context->cache.sequences[i]->id
                                                : context->sources.sequences[i - n_first]->id;
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_sequence(lc_context *context, int32_t seq_id, bool source,
                             lc_sequence_info *info, lc_span into) {
    LC_TRY(lc_context_enter_to_read(context));
    const lc_sequence *s = lc_cache_find(source ? &context->sources : &context->cache, seq_id);
    *info = s ? (lc_sequence_info){s->length, s->n_exact, s->origin} : (lc_sequence_info){0};
    size_t size = info->length * sizeof(int32_t);
    if (s && into.size == 2 * size) {
        memcpy(into.data, s->tokens, size);
        memcpy((char *)into.data + size, s->positions, size);
    }
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_remove(lc_context *context, int32_t seq_id, int64_t start, int64_t stop) {
    LC_TRY(lc_check_id(context, seq_id));
    if (start < 0 || stop < start)
        return lc_fail(LC_BAD_ARGUMENT, "%lld to %lld is not a range of positions",
                       (long long)start, (long long)stop);
    LC_TRY(lc_context_enter(context));
    lc_status status = LC_OK;
    lc_sequence *sequence = lc_cache_find(&context->cache, seq_id);
    if (sequence)
        status = lc_cache_remove(&context->cache, sequence, lc_sequence_search(sequence, start),
                                 lc_sequence_search(sequence, stop));
    lc_cache_prune(&context->cache);
    return lc_context_leave(context, status);
}

static void drop(lc_context *context, int32_t seq_id) {
    lc_cache_drop(&context->cache, seq_id);
    lc_cache_drop(&context->sources, seq_id);
}

static void keep(lc_context *context, int32_t seq_id) {
    lc_cache_keep(&context->cache, seq_id);
    lc_cache_keep(&context->sources, seq_id);
}

static lc_status settle_and_leave(lc_context *context, lc_status status) {
    lc_cache_settle(&context->cache, status == LC_OK);
    lc_cache_settle(&context->sources, status == LC_OK);
    return lc_context_leave(context, status);
}

lc_status lc_memory_drop(lc_context *context, int32_t seq_id) {
    LC_TRY(lc_context_enter(context));
    drop(context, seq_id);
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_copy(lc_context *context, int32_t from, int32_t to) {
    LC_TRY(lc_check_id(context, from));
    LC_TRY(lc_check_id(context, to));
    LC_TRY(lc_context_enter(context));
    lc_status status = lc_cache_stage_copy(&context->cache, from, to);
    if (status == LC_OK) status = lc_cache_stage_copy(&context->sources, from, to);
    return settle_and_leave(context, status);
}

lc_status lc_memory_keep(lc_context *context, int32_t seq_id) {
    LC_TRY(lc_context_enter(context));
    keep(context, seq_id);
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_defrag(lc_context *context) {
    LC_TRY(lc_context_enter(context));
    lc_cache_free_spare(&context->passing);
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

static size_t state_size(const lc_context *context, int32_t seq_id) {
    size_t size = lc_cache_state_size(&context->cache, seq_id);
    if (!context->params.has_sources) return size;
    return sizeof(uint64_t) + size + lc_cache_state_size(&context->sources, seq_id);
}

lc_status lc_state_size(lc_context *context, int32_t seq_id, size_t *size) {
    LC_TRY(lc_context_enter_to_read(context));
    *size = state_size(context, seq_id);
    return lc_context_leave(context, LC_OK);
}

// Takes the first `size` bytes off a span.
static lc_span cut(lc_span *span, size_t size) {
    lc_span start = {span->data, size};
    *span = (lc_span){(char *)span->data + size, span->size - size};
    return start;
}

static lc_status write_state(const lc_context *context, int32_t seq_id, lc_span into) {
    if (into.size != state_size(context, seq_id))
        return lc_fail(LC_BUSY, "the context changed while its state was being taken");
    if (!context->params.has_sources) return lc_cache_write_state(&context->cache, seq_id, into);
    uint64_t size = lc_cache_state_size(&context->cache, seq_id);
    memcpy(cut(&into, sizeof size).data, &size, sizeof size);
    LC_TRY(lc_cache_write_state(&context->cache, seq_id, cut(&into, size)));
    return lc_cache_write_state(&context->sources, seq_id, into);
}

lc_status lc_state_write(lc_context *context, int32_t seq_id, lc_span into) {
    LC_TRY(lc_context_enter(context));
    return lc_context_leave(context, write_state(context, seq_id, into));
}

static lc_status stage_state(lc_context *context, int32_t seq_id, lc_span from) {
    int n_vocab = context->params.n_vocab;
    int32_t last_id = lc_last_id(context);
    if (!context->params.has_sources)
        return lc_cache_stage_state(&context->cache, seq_id, last_id, n_vocab, from);
    uint64_t size = UINT64_MAX;
    if (from.size >= sizeof size) memcpy(&size, cut(&from, sizeof size).data, sizeof size);
    if (size > from.size) return lc_fail(LC_BAD_STATE, "the state is damaged");
    LC_TRY(lc_cache_stage_state(&context->cache, seq_id, last_id, n_vocab, cut(&from, size)));
    return lc_cache_stage_state(&context->sources, seq_id, last_id, n_vocab, from);
}

lc_status lc_state_read(lc_context *context, int32_t seq_id, lc_span from) {
    LC_TRY(lc_context_enter(context));
    lc_status status = stage_state(context, seq_id, from);
    if (status == LC_OK) (seq_id < 0 ? keep : drop)(context, seq_id);
    return settle_and_leave(context, status);
}
