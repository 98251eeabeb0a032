// The paged cache of keys and values.
//
// A page holds LC_PAGE consecutive tokens of one sequence, for every layer and head. Each head has
// its keys as [dimension][token], so that a token is a lane, and then its values as
// [dimension / LC_PANEL][token][LC_PANEL], so that a dimension is. Both are panels of floats as
// the matrix kernels read them.
#pragma once

#include "backends/backend.h"
#include "quant/types.h"

enum { LC_PAGE = LC_PANEL };

typedef struct {
    int type, n_layers, n_heads, head_size;
} lc_cache_layout;

static inline size_t lc_element_size(const lc_cache_layout *layout) {
    return layout->type == LC_F32 ? 4 : 2;
}
static inline size_t lc_keys_size(const lc_cache_layout *layout) {
    return lc_element_size(layout) * LC_PAGE * layout->head_size;
}
static inline size_t lc_head_size(const lc_cache_layout *layout) {
    return lc_keys_size(layout) +
           lc_element_size(layout) * LC_PAGE * lc_round_up(layout->head_size, LC_PANEL);
}
static inline size_t lc_head_offset(const lc_cache_layout *layout, int layer, int head) {
    return ((size_t)layer * layout->n_heads + head) * lc_head_size(layout);
}

typedef struct {
    char *data;
    int references;
} lc_page;

// Token i of a sequence is in slot i % LC_PAGE of page i / LC_PAGE.
typedef struct {
    int32_t id;
    int64_t length, capacity;
    int32_t *tokens, *positions;
    int32_t *cells; // a token that sequences share has the same cell in each
    lc_page **pages;
    int64_t n_pages, page_capacity;
} lc_sequence;

typedef struct {
    lc_backend *backend;
    lc_cache_layout layout;
    int64_t quota, n_used;
    lc_sequence **sequences; // in order of id
    int64_t n_sequences, sequence_capacity;
    // A cell in use holds its count of sequences. A free one holds the next free cell.
    int32_t *cells;
    int64_t n_cells, cell_capacity;
    int32_t first_free_cell;
} lc_cache;

// Consecutive rows of a micro-batch that are consecutive tokens of one sequence.
enum { LC_MAX_STRETCH = 24 };
typedef struct {
    const lc_sequence *sequence;
    int64_t first_index;
    int first_row, n_rows;
} lc_stretch;

// Where a micro-batch's tokens stand in the cache.
struct lc_cache_view {
    const lc_cache_layout *layout;
    const lc_stretch *stretches;
    int n_stretches, n_tokens;
};

// NULL if there is none.
lc_sequence *lc_cache_find(const lc_cache *cache, int32_t id);
// Finds a sequence or adds an empty one, which lc_cache_prune drops if it stays empty.
lc_status lc_cache_open(lc_cache *cache, int32_t id, lc_sequence **sequence);
void lc_cache_prune(lc_cache *cache);

// Adds a token, on a page that no other sequence shares. The caller checks the quota.
lc_status lc_cache_append(lc_cache *cache, lc_sequence *sequence, int32_t token, int32_t position);
void lc_cache_truncate(lc_cache *cache, lc_sequence *sequence, int64_t length);
// Drops tokens [first, end) by index, and closes the gap.
lc_status lc_cache_remove(lc_cache *cache, lc_sequence *sequence, int64_t first, int64_t end);
lc_status lc_cache_copy(lc_cache *cache, const lc_sequence *from, lc_sequence *to);
// Drops every sequence but the one with this id.
void lc_cache_keep(lc_cache *cache, int32_t id);
void lc_cache_destroy(lc_cache *cache);

// The index of the first token whose position is at least `position`.
int64_t lc_sequence_search(const lc_sequence *sequence, int64_t position);

// Writes or reads one token's key and value for one head, each head_size elements of the cache's
// type. `offset` is from lc_head_offset.
void lc_slot_write(const lc_cache_layout *layout, const lc_sequence *sequence, size_t offset,
                   int64_t index, const void *key, const void *value);
void lc_slot_read(const lc_cache_layout *layout, const lc_sequence *sequence, size_t offset,
                  int64_t index, void *key, void *value);
