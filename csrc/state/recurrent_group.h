// The group of recurrent layers, whose state sums up all of a sequence's tokens and cannot be cut.
//
// A snapshot is that state after some number of tokens: `slot_size` floats for each slot, in one
// page. A sequence's table lists its snapshots by length, and the last is the present. Once written
// a snapshot never changes, so forks share it and a step that fails has changed nothing.
#pragma once

#include "state/group.h"

lc_status lc_recurrent_init(lc_group *group, int index, const lc_group_params *params);

// Adds a snapshot to the end of a table: a share of `snapshot`, or a new one if that is NULL.
lc_status lc_snapshots_append(lc_group *group, lc_page_table *table, lc_page *snapshot);

// ---- recurrent_saved.c ----

lc_status lc_recurrent_save(const lc_group *group, const lc_listing *listing, lc_writer *writer);
lc_status lc_recurrent_load(lc_group *group, const lc_listing *listing, lc_reader *reader);
