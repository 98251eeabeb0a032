// The tokens of a sequence, and their count against a context's quota.
#pragma once

#include "base/base.h"

// Each cached token has a cell, which every sequence that shares the token refers to. So the cells
// in use are the distinct tokens.
typedef struct {
    int64_t quota, n_used;
    // A cell in use holds its reference count, and a free one the index of the next free one.
    int32_t *entries;
    int64_t n_entries, capacity;
    int32_t first_free;
} lc_cells;

typedef struct {
    int64_t length, capacity;
    int64_t n_exact; // see lc_sequence_info
    uint64_t adapter_hash;
    int32_t *ids, *positions, *cells; // [length] each; positions never fall
} lc_tokens;

// Adds a token in a new cell. The caller checks the quota.
lc_status lc_tokens_append(lc_tokens *tokens, lc_cells *cells, int32_t id, int32_t position);
// Makes the token at `index` share `cell`, and releases its own.
void lc_tokens_share(lc_tokens *tokens, lc_cells *cells, int64_t index, int32_t cell);
// Fills an empty list with the tokens of another, sharing their cells.
lc_status lc_tokens_fork(const lc_tokens *from, lc_cells *cells, lc_tokens *to);
// Drops some tokens, and closes the gap.
void lc_tokens_remove(lc_tokens *tokens, lc_cells *cells, lc_range range);
void lc_tokens_free(lc_tokens *tokens, lc_cells *cells);

// Counts the tokens in the range that another sequence has too.
int64_t lc_tokens_shared(const lc_tokens *tokens, const lc_cells *cells, lc_range range);
// Checks that the quota allows lc_tokens_unshare, and makes sure that it will not need memory.
lc_status lc_tokens_prepare_unshare(const lc_tokens *tokens, lc_cells *cells, lc_range range);
// Gives each token in the range a cell of its own.
void lc_tokens_unshare(lc_tokens *tokens, lc_cells *cells, lc_range range);

// Returns the index of the first token whose position is at least `position`.
int64_t lc_tokens_search(const lc_tokens *tokens, int64_t position);
