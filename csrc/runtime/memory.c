// The calls on a context's memory and saved state.
#include <string.h>

#include "runtime/step.h"

static lc_sequence *find(const lc_context *context, int32_t seq_id) {
    return lc_table_find(&context->cache.sequences, seq_id);
}

// ---- Queries ----

lc_status lc_memory_used(lc_context *context, lc_usage *usage) {
    LC_TRY(lc_context_enter_to_read(context));
    const lc_cache *cache = &context->cache;
    *usage = (lc_usage){.n_sequences = cache->sequences.count};
    for (lc_stage stage = 0; stage < LC_STAGES; stage++)
        usage->n_tokens[stage] = cache->cells[stage].n_used;
    for_groups (group, cache) group->api->add_bytes(group, &usage->bytes);
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_ids(lc_context *context, lc_span into) {
    LC_TRY(lc_context_enter_to_read(context));
    const lc_sequence *sequence = context->cache.sequences.first;
    for (size_t i = 0; sequence && i < into.size / sizeof(int32_t); sequence = sequence->next)
        ((int32_t *)into.data)[i++] = sequence->id;
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_sequence(lc_context *context, int32_t seq_id, lc_stage stage,
                             lc_sequence_info *info, lc_span into) {
    LC_TRY(lc_context_enter_to_read(context));
    const lc_sequence *sequence = find(context, seq_id);
    lc_tokens tokens = sequence ? sequence->tokens[stage] : (lc_tokens){0};
    *info = (lc_sequence_info){tokens.length, tokens.n_exact, tokens.adapter_hash};
    size_t size = tokens.length * sizeof(int32_t);
    if (size && into.size == 2 * size) {
        memcpy(into.data, tokens.ids, size);
        memcpy((char *)into.data + size, tokens.positions, size);
    }
    return lc_context_leave(context, LC_OK);
}

// ---- Whole sequences ----

lc_status lc_memory_drop(lc_context *context, int32_t seq_id) {
    LC_TRY(lc_context_enter(context));
    lc_cache_drop(&context->cache, &context->cache.sequences, find(context, seq_id));
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_copy(lc_context *context, int32_t from, int32_t to) {
    LC_TRY(lc_check_id(context, from));
    LC_TRY(lc_check_id(context, to));
    LC_TRY(lc_context_enter(context));
    lc_table staged = {0};
    lc_status status = lc_cache_fork(&context->cache, find(context, from), &staged, to);
    if (status == LC_OK && context->cache.recurrent)
        lc_cache_checkpoint(&context->cache, staged.first);
    if (status == LC_OK) status = lc_cache_install(&context->cache, &staged, false);
    lc_cache_discard(&context->cache, &staged);
    return lc_context_leave(context, status);
}

lc_status lc_memory_keep(lc_context *context, int32_t seq_id) {
    LC_TRY(lc_context_enter(context));
    lc_cache_keep(&context->cache, seq_id);
    return lc_context_leave(context, LC_OK);
}

static lc_status defrag(lc_context *context) {
    for_groups (group, &context->cache)
        LC_TRY(group->api->defrag(group, context->cache.sequences.first));
    return lc_scheduler_trim(context->scheduler);
}

lc_status lc_memory_defrag(lc_context *context) {
    LC_TRY(lc_context_enter(context));
    return lc_context_leave(context, defrag(context));
}

// ---- Within a sequence ----

lc_status lc_memory_keep_prefix(lc_context *context, int32_t seq_id, const int32_t *ids,
                                int64_t n_ids, uint64_t adapter_hash, int64_t *n_kept) {
    LC_TRY(lc_context_enter(context));
    lc_sequence *sequence = find(context, seq_id);
    *n_kept = 0;
    if (!sequence) return lc_context_leave(context, LC_OK);
    const lc_tokens *tokens = &sequence->tokens[LC_DECODER];
    int64_t most = tokens->adapter_hash == adapter_hash ? lc_min(tokens->n_exact, n_ids) : 0;
    int64_t count = 0;
    while (count < most && tokens->ids[count] == ids[count]) count++;
    *n_kept = count < tokens->length ? lc_cache_rewind(&context->cache, sequence, count) : count;
    lc_cache_checkpoint(&context->cache, sequence);
    lc_cache_drop_if_empty(&context->cache, &context->cache.sequences, sequence);
    return lc_context_leave(context, LC_OK);
}

lc_status lc_memory_rewind(lc_context *context, int32_t seq_id, int64_t length, int64_t *n_kept) {
    LC_TRY(lc_context_enter(context));
    lc_sequence *sequence = find(context, seq_id);
    *n_kept = 0;
    if (!sequence) return lc_context_leave(context, LC_OK);
    length = lc_max(0, lc_min(length, sequence->tokens[LC_DECODER].length));
    *n_kept = lc_cache_rewind(&context->cache, sequence, length);
    lc_cache_drop_if_empty(&context->cache, &context->cache.sequences, sequence);
    return lc_context_leave(context, LC_OK);
}

static lc_status try_edit(lc_context *context, lc_sequence *sequence, const lc_edit *edit,
                          const lc_forward *replay) {
    LC_TRY(lc_cache_check_edit(&context->cache, sequence, edit));
    lc_range lacking = lc_cache_lacks(&context->cache, sequence, edit);
    if (lacking.first < lacking.end) LC_TRY(lc_step_restore(context, sequence, lacking, replay));
    return lc_cache_edit(&context->cache, sequence, edit);
}

// Makes the edit to the tokens at these positions.
static lc_status edit_positions(lc_context *context, int32_t seq_id, lc_range positions,
                                lc_edit edit, const lc_forward *replay) {
    LC_TRY(lc_context_enter(context));
    lc_sequence *sequence = find(context, seq_id);
    if (!sequence) return lc_context_leave(context, LC_OK);
    const lc_tokens *tokens = &sequence->tokens[LC_DECODER];
    lc_range *range = &edit.tokens;
    *range = (lc_range){lc_tokens_search(tokens, positions.first),
                        lc_tokens_search(tokens, positions.end)};
    // A token that stays where it is stays shared and exact.
    while (!edit.removes && range->first < range->end &&
           lc_moved_position(&edit, tokens, range->first) == tokens->positions[range->first])
        range->first++;
    lc_status status =
        range->first < range->end ? try_edit(context, sequence, &edit, replay) : LC_OK;
    // What was gone back to once may be gone back to again.
    if (status == LC_OK && context->cache.recurrent) lc_cache_checkpoint(&context->cache, sequence);
    lc_cache_commit(&context->cache, sequence);
    lc_cache_drop_if_empty(&context->cache, &context->cache.sequences, sequence);
    return lc_context_leave(context, status);
}

lc_status lc_memory_remove(lc_context *context, int32_t seq_id, int64_t start, int64_t stop,
                           const lc_forward *replay) {
    LC_TRY(lc_check_id(context, seq_id));
    if (start < 0 || stop < start)
        return lc_fail(LC_BAD_ARGUMENT, "%lld to %lld is not a range of positions",
                       (long long)start, (long long)stop);
    return edit_positions(context, seq_id, (lc_range){start, stop}, (lc_edit){.removes = true},
                          replay);
}

lc_status lc_memory_move(lc_context *context, int32_t seq_id, int64_t start, int64_t stop,
                         int64_t delta, int64_t divisor, const lc_forward *replay) {
    if (divisor < 1 || delta < -INT32_MAX || delta > INT32_MAX)
        return lc_fail(LC_BAD_ARGUMENT, "the move is out of range");
    return edit_positions(context, seq_id, (lc_range){start, stop},
                          (lc_edit){.delta = delta, .divisor = divisor}, replay);
}

// ---- Saved state ----

lc_status lc_state_size(lc_context *context, int32_t seq_id, size_t *size) {
    LC_TRY(lc_context_enter_to_read(context));
    // Writing the state will commit the open step, which may free pages.
    if (!context->params.swa_full) lc_context_end_step(context, true);
    lc_writer measure = {0};
    lc_status status = lc_cache_save(&context->cache, seq_id, &measure);
    *size = measure.used;
    return lc_context_leave(context, status);
}

static lc_status write_state(const lc_cache *cache, int32_t seq_id, lc_span into) {
    lc_writer measure = {0};
    LC_TRY(lc_cache_save(cache, seq_id, &measure));
    if (into.size != measure.used)
        return lc_fail(LC_BUSY, "the context changed while its state was being taken");
    return lc_cache_save(cache, seq_id, &(lc_writer){into.data, 0});
}

lc_status lc_state_write(lc_context *context, int32_t seq_id, lc_span into) {
    LC_TRY(lc_context_enter(context));
    return lc_context_leave(context, write_state(&context->cache, seq_id, into));
}

lc_status lc_state_read(lc_context *context, int32_t seq_id, lc_span from) {
    LC_TRY(lc_context_enter(context));
    lc_load_options options = {seq_id, lc_last_id(context), context->params.n_vocab};
    return lc_context_leave(
        context, lc_cache_load(&context->cache, options, (lc_reader){from.data, from.size}));
}
