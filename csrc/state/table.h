// A hash table of sequences, by id.
#pragma once

#include "state/sequence.h"

typedef struct {
    lc_sequence *first; // a list of them all, in no order
    int64_t count;
    lc_sequence **buckets;
    int64_t n_buckets; // 0 or a power of two
} lc_table;

// Returns the sequence with this id, or NULL.
lc_sequence *lc_table_find(const lc_table *table, int32_t id);
// Makes room to add `count` more sequences.
lc_status lc_table_reserve(lc_table *table, int64_t count);
// Adds a sequence. There must be room, and no sequence with its id.
void lc_table_add(lc_table *table, lc_sequence *sequence);
void lc_table_remove(lc_table *table, lc_sequence *sequence);
