// A context's state: its groups, and the sequences that they hold state for.
//
// A replacement for a sequence is staged, which is to say built in a table of its own, and then
// installed. So a failure on the way loses nothing.
#pragma once

#include "state/group.h"
#include "state/table.h"

typedef struct {
    lc_group *groups;
    int n_groups;
    lc_table sequences; // none of them is empty between calls
    lc_cells cells[LC_STAGES];
    bool keeps[LC_STAGES]; // whether a group keeps state for that stage's tokens
} lc_cache;

#define for_groups(group, cache)                                                                   \
    for (lc_group *group = (cache)->groups; group < (cache)->groups + (cache)->n_groups; group++)
#define for_groups_of(group, cache, of_stage)                                                      \
    for_groups (group, cache)                                                                      \
        if (group->api->stage == (of_stage))

// The cache starts zeroed. lc_cache_destroy must follow, after a failure too.
lc_status lc_cache_init(lc_cache *cache, const lc_context_params *params,
                        const lc_group_params *groups, int n_groups, lc_backend *device);
void lc_cache_destroy(lc_cache *cache);

// ---- Whole sequences ----

// Finds a sequence in the table, or adds an empty one.
lc_status lc_cache_open(lc_cache *cache, lc_table *table, int32_t id, lc_sequence **sequence);
// Stages a copy of `from`, or an empty sequence if that is NULL. The two share their state.
lc_status lc_cache_fork(lc_cache *cache, const lc_sequence *from, lc_table *staged, int32_t id);
// Takes a sequence, which may be NULL, out of its table and frees it.
void lc_cache_drop(lc_cache *cache, lc_table *table, lc_sequence *sequence);
void lc_cache_drop_if_empty(lc_cache *cache, lc_table *table, lc_sequence *sequence);
// Drops every sequence of the cache but the one with this id.
void lc_cache_keep(lc_cache *cache, int32_t id);
// Puts each staged sequence in the place of the one with its id. If `alone`, all others go.
lc_status lc_cache_install(lc_cache *cache, lc_table *staged, bool alone);
// Frees a table of staged sequences, with any that are still in it.
void lc_cache_discard(lc_cache *cache, lc_table *staged);
// The tokens of a stage's quota that dropping the sequence with this id would free.
int64_t lc_cache_freed_by_drop(const lc_cache *cache, lc_stage stage, int32_t id);

// ---- The decoder's tokens of one sequence ----

// Notes that the sequence may be cut back to its present length. If there are too many notes,
// the one that saves the least decoding gives way.
void lc_sequence_checkpoint(lc_sequence *sequence);
// Both end the sequence's part in an open step.
void lc_cache_commit(lc_cache *cache, lc_sequence *sequence);
void lc_cache_abort(lc_cache *cache, lc_sequence *sequence);
// Cuts it to the greatest length, up to `length`, that every group can go on from. Returns that.
int64_t lc_cache_rewind(lc_cache *cache, lc_sequence *sequence, int64_t length);

// Checks that moved tokens keep their order, and that the quota has room for them.
lc_status lc_cache_check_edit(lc_cache *cache, const lc_sequence *sequence, const lc_edit *edit);
// The tokens that must be decoded again before the edit.
lc_range lc_cache_lacks(const lc_cache *cache, const lc_sequence *sequence, const lc_edit *edit);
// Makes an edit that has been checked, and for which nothing is lacking.
lc_status lc_cache_edit(lc_cache *cache, lc_sequence *sequence, const lc_edit *edit);

// ---- saved.c ----

// Saves the sequence with this id, or all of them if it is negative.
lc_status lc_cache_save(const lc_cache *cache, int32_t id, lc_writer *writer);

typedef struct {
    int32_t id; // to load the only sequence as; or negative, to replace all of them
    int32_t last_id;
    int n_vocab;
} lc_load_options;

lc_status lc_cache_load(lc_cache *cache, lc_load_options options, lc_reader reader);
