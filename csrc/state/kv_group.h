// The groups that hold keys and values in pages. They differ only in what they free.
#pragma once

#include "state/group.h"

// The tokens that a windowed group keeps for a sequence.
typedef struct {
    lc_range ranges[LC_MAX_CHECKPOINTS + 2];
    int count;
} lc_kept_tokens;

// ---- kv_group.c ----

// Initialises a group, which holds nothing after a failure. `device` may be NULL.
lc_status lc_kv_init(lc_group *group, int index, const lc_group_params *params, lc_backend *device,
                     bool swa_full);
// Returns the tokens that the group must keep once the first `length` have run.
lc_kept_tokens lc_kv_kept(const lc_group *group, const lc_sequence *sequence, int64_t length);
// Tells whether any of those tokens is on the page with this number.
bool lc_kv_keeps_page(const lc_kept_tokens *kept, int64_t number);

// ---- kv_edit.c ----

size_t lc_kv_scratch_size(const lc_group *group);
lc_status lc_kv_restore(lc_group *group, lc_sequence *sequence, const lc_sequence *replayed);
lc_status lc_kv_prepare_edit(lc_group *group, lc_sequence *sequence, const lc_edit *edit);
lc_status lc_kv_apply_edit(lc_group *group, lc_sequence *sequence, const lc_edit *edit);
lc_status lc_kv_defrag(lc_group *group, lc_sequence *first);

// ---- kv_saved.c ----

lc_status lc_kv_save(const lc_group *group, const lc_listing *listing, lc_writer *writer);
lc_status lc_kv_load(lc_group *group, const lc_listing *listing, lc_reader *reader);
