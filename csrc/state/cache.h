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
    bool recurrent;        // whether a group is
    int max_checkpoints;   // for each sequence
} lc_cache;

#define for_groups(group, cache)                                                                   \
    for (lc_group *group = (cache)->groups; group < (cache)->groups + (cache)->n_groups; group++)
#define for_groups_of(group, cache, of_stage)                                                      \
    for_groups (group, cache)                                                                      \
        if (group->api->stage == (of_stage))

// Initialises a zeroed cache. lc_cache_destroy must follow, after a failure too.
lc_status lc_cache_init(lc_cache *cache, const lc_context_params *params,
                        const lc_group_params *groups, int n_groups, lc_backend *device);
void lc_cache_destroy(lc_cache *cache);

// ---- Whole sequences ----

// Finds a sequence in the table, or adds an empty one.
lc_status lc_cache_find_or_add(lc_cache *cache, lc_table *table, int32_t id,
                               lc_sequence **sequence);
// Stages a copy of `from`, or an empty sequence if that is NULL. The two share their state.
lc_status lc_cache_fork(lc_cache *cache, const lc_sequence *from, lc_table *staged, int32_t id);
// Takes a sequence, which may be NULL, out of its table and frees it.
void lc_cache_drop(lc_cache *cache, lc_table *table, lc_sequence *sequence);
void lc_cache_drop_if_empty(lc_cache *cache, lc_table *table, lc_sequence *sequence);
// Drops every sequence of the cache but the one with this id.
void lc_cache_keep(lc_cache *cache, int32_t id);
// Moves each staged sequence into the cache, replacing the one with its id. If `alone`, it drops
// all others.
lc_status lc_cache_install(lc_cache *cache, lc_table *staged, bool alone);
// Frees a table of staged sequences, with any that are still in it.
void lc_cache_discard(lc_cache *cache, lc_table *staged);
// Counts the tokens of a stage's quota that dropping the sequence with this id would free.
int64_t lc_cache_freed_by_drop(const lc_cache *cache, lc_stage stage, int32_t id);

// ---- The decoder's tokens of one sequence ----

// Records the sequence's present length as a checkpoint that it can rewind to. If there are too
// many, it evicts the one that saves the least decoding.
void lc_cache_checkpoint(const lc_cache *cache, lc_sequence *sequence);
// These end the sequence's part in an open step, keeping or removing the step's tokens.
void lc_cache_commit(lc_cache *cache, lc_sequence *sequence);
void lc_cache_abort(lc_cache *cache, lc_sequence *sequence);
// Truncates the sequence to the greatest length, up to `length`, that every group can continue
// from, and returns that length.
int64_t lc_cache_rewind(lc_cache *cache, lc_sequence *sequence, int64_t length);

// Checks that every group can make the edit, that moved tokens keep their order, and that the quota
// has room for them.
lc_status lc_cache_check_edit(lc_cache *cache, const lc_sequence *sequence, const lc_edit *edit);
// Returns the range of freed tokens that must be decoded again before the edit.
lc_range lc_cache_lacks(const lc_cache *cache, const lc_sequence *sequence, const lc_edit *edit);
// Makes an edit that has been checked, and for which nothing is lacking.
lc_status lc_cache_edit(lc_cache *cache, lc_sequence *sequence, const lc_edit *edit);

// ---- saved.c ----

// Saves the sequence with this id, or all of them if it is negative.
lc_status lc_cache_save(const lc_cache *cache, int32_t id, lc_writer *writer);

typedef struct {
    int32_t id;      // the id to give the only sequence, or negative to replace all sequences
    int32_t last_id; // the greatest sequence id that the context allows
    int n_vocab;
} lc_load_options;

// Loads saved state, checking all of it. After a failure the cache is as it was.
lc_status lc_cache_load(lc_cache *cache, lc_load_options options, lc_reader reader);
