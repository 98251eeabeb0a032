#include "state/cache.h"

#include <inttypes.h>
#include <stdlib.h>

#include "state/kv_group.h"
#include "state/recurrent_group.h"

// A sequence has as many checkpoints of recurrent state as fit in these bytes, but at least a few.
enum { CHECKPOINT_BYTES = 128 << 20, MIN_CHECKPOINTS = 4 };

lc_status lc_cache_init(lc_cache *cache, const lc_context_params *params,
                        const lc_group_params *groups, int n_groups, lc_backend *device) {
    for (lc_stage stage = 0; stage < LC_STAGES; stage++) cache->cells[stage].quota = params->n_ctx;
    if (!(cache->groups = lc_allocate(n_groups, sizeof(lc_group)))) return lc_fail_memory();
    size_t snapshot_bytes = 0;
    for (int i = 0; i < n_groups; i++) {
        lc_group *group = &cache->groups[i];
        bool recurrent = groups[i].kind == LC_GROUP_RECURRENT;
        LC_TRY(recurrent ? lc_recurrent_init(group, i, &groups[i])
                         : lc_kv_init(group, i, &groups[i], device, params->swa_full));
        cache->keeps[group->api->stage] |= group->api->lasts;
        cache->n_groups++;
        if (recurrent) snapshot_bytes += group->pool.slab.piece_size;
    }
    cache->recurrent = snapshot_bytes > 0;
    int64_t n_fitting = CHECKPOINT_BYTES / lc_max(snapshot_bytes, 1);
    cache->max_checkpoints = lc_max(MIN_CHECKPOINTS, lc_min(n_fitting, LC_MAX_CHECKPOINTS));
    return LC_OK;
}

void lc_cache_destroy(lc_cache *cache) {
    lc_cache_discard(cache, &cache->sequences);
    for (int i = 0; i < cache->n_groups; i++) cache->groups[i].api->destroy(&cache->groups[i]);
    free(cache->groups);
    for (lc_stage stage = 0; stage < LC_STAGES; stage++) free(cache->cells[stage].entries);
}

// ---- Whole sequences ----

lc_status lc_cache_find_or_add(lc_cache *cache, lc_table *table, int32_t id, lc_sequence **result) {
    if ((*result = lc_table_find(table, id))) return LC_OK;
    LC_TRY(lc_table_reserve(table, 1));
    lc_sequence *sequence =
        lc_allocate(1, sizeof *sequence + cache->n_groups * sizeof sequence->parts[0]);
    if (!sequence) return lc_fail_memory();
    sequence->id = id;
    sequence->keep_from = INT64_MAX;
    lc_table_add(table, *result = sequence);
    return LC_OK;
}

lc_status lc_cache_fork(lc_cache *cache, const lc_sequence *from, lc_table *staged, int32_t id) {
    lc_sequence *copy;
    LC_TRY(lc_cache_find_or_add(cache, staged, id, &copy));
    if (!from) return LC_OK;
    for (lc_stage stage = 0; stage < LC_STAGES; stage++)
        LC_TRY(lc_tokens_fork(&from->tokens[stage], &cache->cells[stage], &copy->tokens[stage]));
    for_groups (group, cache) LC_TRY(group->api->fork(group, from, copy));
    memcpy(copy->checkpoints, from->checkpoints, sizeof copy->checkpoints);
    copy->n_checkpoints = from->n_checkpoints;
    return LC_OK;
}

void lc_cache_drop(lc_cache *cache, lc_table *table, lc_sequence *sequence) {
    if (!sequence) return;
    lc_table_remove(table, sequence);
    for_groups (group, cache) group->api->abort(group, sequence, 0);
    for (lc_stage stage = 0; stage < LC_STAGES; stage++)
        lc_tokens_free(&sequence->tokens[stage], &cache->cells[stage]);
    free(sequence);
}

void lc_cache_drop_if_empty(lc_cache *cache, lc_table *table, lc_sequence *sequence) {
    if (sequence->tokens[LC_DECODER].length + sequence->tokens[LC_ENCODER].length == 0)
        lc_cache_drop(cache, table, sequence);
}

void lc_cache_keep(lc_cache *cache, int32_t id) {
    for (lc_sequence *sequence = cache->sequences.first, *next; sequence; sequence = next) {
        next = sequence->next;
        if (sequence->id != id) lc_cache_drop(cache, &cache->sequences, sequence);
    }
}

lc_status lc_cache_install(lc_cache *cache, lc_table *staged, bool alone) {
    lc_table *table = &cache->sequences;
    LC_TRY(lc_table_reserve(table, staged->count));
    if (alone) lc_cache_keep(cache, -1);
    for (lc_sequence *sequence; (sequence = staged->first);) {
        lc_cache_drop(cache, table, lc_table_find(table, sequence->id));
        lc_table_remove(staged, sequence);
        lc_table_add(table, sequence);
        lc_cache_drop_if_empty(cache, table, sequence);
    }
    return LC_OK;
}

void lc_cache_discard(lc_cache *cache, lc_table *staged) {
    while (staged->first) lc_cache_drop(cache, staged, staged->first);
    free(staged->buckets);
}

int64_t lc_cache_freed_by_drop(const lc_cache *cache, lc_stage stage, int32_t id) {
    const lc_sequence *sequence = lc_table_find(&cache->sequences, id);
    if (!sequence) return 0;
    const lc_tokens *tokens = &sequence->tokens[stage];
    return tokens->length -
           lc_tokens_shared(tokens, &cache->cells[stage], (lc_range){0, tokens->length});
}

// ---- The decoder's tokens of one sequence ----

void lc_cache_checkpoint(const lc_cache *cache, lc_sequence *sequence) {
    int64_t *checkpoints = sequence->checkpoints, length = sequence->tokens[LC_DECODER].length;
    if (length == (sequence->n_checkpoints ? checkpoints[sequence->n_checkpoints - 1] : 0)) return;
    if (sequence->n_checkpoints == cache->max_checkpoints) {
        // The first and the latest are the likeliest to be needed.
        int closest = 1;
        for (int i = 2; i < sequence->n_checkpoints - 1; i++)
            if (checkpoints[i] - checkpoints[i - 1] <
                checkpoints[closest] - checkpoints[closest - 1])
                closest = i;
        memmove(checkpoints + closest, checkpoints + closest + 1,
                (--sequence->n_checkpoints - closest) * sizeof *checkpoints);
    }
    checkpoints[sequence->n_checkpoints++] = length;
}

static void remove_tokens(lc_cache *cache, lc_sequence *sequence, lc_range range) {
    lc_tokens_remove(&sequence->tokens[LC_DECODER], &cache->cells[LC_DECODER], range);
    sequence->n_drafts = 0;
    while (sequence->n_checkpoints &&
           sequence->checkpoints[sequence->n_checkpoints - 1] > range.first)
        sequence->n_checkpoints--;
}

void lc_cache_commit(lc_cache *cache, lc_sequence *sequence) {
    sequence->n_open = 0;
    for_groups_of (group, cache, LC_DECODER)
        group->api->commit(group, sequence, sequence->tokens[LC_DECODER].length);
}

void lc_cache_abort(lc_cache *cache, lc_sequence *sequence) {
    int64_t length = sequence->tokens[LC_DECODER].length, start = length - sequence->n_open;
    for_groups_of (group, cache, LC_DECODER) group->api->abort(group, sequence, start);
    remove_tokens(cache, sequence, (lc_range){start, length});
    sequence->n_open = 0;
}

int64_t lc_cache_rewind(lc_cache *cache, lc_sequence *sequence, int64_t length) {
    // A group may have to go back further than it was asked, and then the others must follow.
    for (int64_t asked = -1; length != asked;) {
        asked = length;
        for_groups_of (group, cache, LC_DECODER)
            length = group->api->rewind(group, sequence, length);
    }
    remove_tokens(cache, sequence, (lc_range){length, sequence->tokens[LC_DECODER].length});
    lc_cache_commit(cache, sequence);
    return length;
}

lc_status lc_cache_check_edit(lc_cache *cache, const lc_sequence *sequence, const lc_edit *edit) {
    for_groups_of (group, cache, LC_DECODER)
        if (group->api->check_edit) LC_TRY(group->api->check_edit(group, sequence, edit));
    if (edit->removes) return LC_OK;
    const lc_tokens *tokens = &sequence->tokens[LC_DECODER];
    int64_t first = edit->tokens.first, end = edit->tokens.end;
    int64_t lowest = lc_moved_position(edit, tokens, first);
    int64_t highest = lc_moved_position(edit, tokens, end - 1);
    int64_t floor = first ? tokens->positions[first - 1] : 0;
    int64_t ceiling = end < tokens->length ? tokens->positions[end] : INT32_MAX;
    if (tokens->positions[first] + edit->delta < 0 || lowest < floor || highest > ceiling)
        return lc_fail(LC_BAD_ARGUMENT,
                       "the tokens would move to positions %" PRId64 " to %" PRId64
                       ", but must stay within %" PRId64 " to %" PRId64 " to keep their order",
                       lowest, highest, floor, ceiling);
    return lc_tokens_prepare_unshare(tokens, &cache->cells[LC_DECODER], edit->tokens);
}

lc_range lc_cache_lacks(const lc_cache *cache, const lc_sequence *sequence, const lc_edit *edit) {
    lc_range all = {INT64_MAX, 0};
    for_groups_of (group, cache, LC_DECODER) {
        lc_range own = group->api->lacks(group, sequence, edit);
        if (own.first < own.end)
            all = (lc_range){lc_min(all.first, own.first), lc_max(all.end, own.end)};
    }
    return all;
}

lc_status lc_cache_edit(lc_cache *cache, lc_sequence *sequence, const lc_edit *edit) {
    for_groups_of (group, cache, LC_DECODER)
        if (group->api->prepare_edit) LC_TRY(group->api->prepare_edit(group, sequence, edit));
    for_groups_of (group, cache, LC_DECODER) LC_TRY(group->api->apply_edit(group, sequence, edit));
    if (edit->removes) {
        remove_tokens(cache, sequence, edit->tokens);
        return LC_OK;
    }
    lc_tokens *tokens = &sequence->tokens[LC_DECODER];
    lc_tokens_unshare(tokens, &cache->cells[LC_DECODER], edit->tokens);
    for (int64_t i = edit->tokens.first; i < edit->tokens.end; i++)
        tokens->positions[i] = lc_moved_position(edit, tokens, i);
    tokens->n_exact = lc_min(tokens->n_exact, edit->tokens.first);
    return LC_OK;
}
