// The paged cache of keys and values.
//
// A page holds LC_PAGE consecutive tokens of one sequence, for every layer and head. Each head has
// its keys as [dimension][token], so that a token is a lane, and then its values as
// [dimension / LC_PANEL][token][LC_PANEL], so that a dimension is. Both are panels of floats as
// the matrix kernels read them. In an 8-bit cache each of the two is followed by its float scales,
// as [dimension / LC_BLOCK][token].
//
// The layers after the host's are on the device, in the same form. The host's page has room for
// them too, which is resident only while it visits them.
#pragma once

#include "backends/backend.h"
#include "quant/types.h"

enum { LC_PAGE = LC_PANEL };

typedef struct {
    int type, n_layers, n_heads, head_size, n_host_layers;
} lc_cache_layout;

static inline size_t lc_element_size(const lc_cache_layout *layout) {
    return layout->type == LC_F32 ? 4 : layout->type == LC_F16 ? 2 : 1;
}
// For one key or value.
static inline size_t lc_scale_count(const lc_cache_layout *layout) {
    return layout->type == LC_Q8_0 ? lc_ceil_div(layout->head_size, LC_BLOCK) : 0;
}
// Where the parts of a head start in its share of a page, and the size of that.
static inline size_t lc_key_scales_start(const lc_cache_layout *layout) {
    return lc_element_size(layout) * LC_PAGE * layout->head_size;
}
static inline size_t lc_values_start(const lc_cache_layout *layout) {
    return lc_key_scales_start(layout) + lc_scale_count(layout) * LC_PAGE * sizeof(float);
}
static inline size_t lc_value_scales_start(const lc_cache_layout *layout) {
    return lc_values_start(layout) +
           lc_element_size(layout) * LC_PAGE * lc_round_up(layout->head_size, LC_PANEL);
}
static inline size_t lc_head_size(const lc_cache_layout *layout) {
    return lc_value_scales_start(layout) + lc_scale_count(layout) * LC_PAGE * sizeof(float);
}
static inline size_t lc_head_offset(const lc_cache_layout *layout, int layer, int head) {
    return ((size_t)layer * layout->n_heads + head) * lc_head_size(layout);
}
static inline size_t lc_page_size(const lc_cache_layout *layout) {
    return lc_head_offset(layout, layout->n_layers, 0);
}

static inline size_t lc_device_part_start(const lc_cache_layout *layout) {
    return lc_head_offset(layout, layout->n_host_layers, 0);
}
static inline size_t lc_device_part_size(const lc_cache_layout *layout) {
    return lc_page_size(layout) - lc_device_part_start(layout);
}

typedef struct lc_page {
    char *data;
    void *device_part;
    int references;
    struct lc_page *next_spare;
} lc_page;

// Token i of a sequence is in slot i % LC_PAGE of page i / LC_PAGE.
typedef struct {
    int32_t id;
    int64_t length, capacity;
    int64_t n_exact; // see lc_sequence_info
    uint64_t origin;
    int32_t *tokens, *positions;
    int32_t *cells; // a token that sequences share has the same cell in each
    lc_page **pages;
    int64_t n_pages, page_capacity;
} lc_sequence;

typedef struct {
    lc_backend *device; // NULL if every layer is the host's
    lc_cache_layout layout;
    int64_t quota, n_used, n_pages;
    lc_sequence **sequences; // in order of id
    int64_t n_sequences, sequence_capacity;
    // A cell in use holds its count of sequences. A free one holds the next free cell.
    int32_t *cells;
    int64_t n_cells, cell_capacity;
    int32_t first_free_cell;
    // Pages that are kept for reuse, up to this many bytes of them.
    lc_page *spare;
    size_t spare_size, spare_limit;
} lc_cache;

// Consecutive rows of a micro-batch that are consecutive tokens of one sequence.
enum { LC_MAX_STRETCH = 24 };
typedef struct {
    const lc_sequence *sequence, *source;
    int64_t first_index;
    int first_row, n_rows;
} lc_stretch;

// Where a micro-batch's tokens stand in the cache.
struct lc_cache_view {
    const lc_cache_layout *layout, *source_layout; // the second is NULL without sources
    const lc_stretch *stretches;
    int n_stretches, n_tokens;
    bool causal;
    bool encoding; // the tokens are those of the sources
};

// The layer of the cache that an attention node uses.
static inline int lc_cache_layer(const lc_cache_view *view, const lc_node *node) {
    return view->encoding && node->op == LC_OP_ATTENTION ? 0
                                                         : node->call.params[LC_ATTENTION_LAYER];
}

typedef struct {
    int64_t first, end;
} lc_keys;

// The keys, by index, that an attention node shows to a stretch's token `t`.
lc_keys lc_keys_seen(const lc_cache_view *view, const lc_node *node, const lc_stretch *stretch,
                     int t);

// NULL if there is none.
lc_sequence *lc_cache_find(const lc_cache *cache, int32_t id);
// Finds a sequence or adds an empty one, which lc_cache_prune drops if it stays empty.
lc_status lc_cache_open(lc_cache *cache, int32_t id, lc_sequence **sequence);
void lc_cache_prune(lc_cache *cache);

// A replacement for a sequence is built beside it, under this id, so that a failure loses nothing.
static inline int32_t lc_staged_id(int32_t id) { return INT32_MIN + id; }
// Puts each staged sequence in the place of its original; or else drops them all.
void lc_cache_settle(lc_cache *cache, bool commit);
// The tokens of the quota that dropping this sequence would free.
int64_t lc_cache_own_count(const lc_cache *cache, int32_t id);

// Adds a token, on a page that no other sequence shares. The caller checks the quota.
lc_status lc_cache_append(lc_cache *cache, lc_sequence *sequence, int32_t token, int32_t position);
// Goes on from a page's end with the tokens that `from` has there, up to `end`, by sharing its
// page.
lc_status lc_cache_append_shared(lc_cache *cache, lc_sequence *sequence, const lc_sequence *from,
                                 int64_t end);
void lc_cache_truncate(lc_cache *cache, lc_sequence *sequence, int64_t length);
// Drops tokens [first, end) by index, and closes the gap.
lc_status lc_cache_remove(lc_cache *cache, lc_sequence *sequence, int64_t first, int64_t end);
// Stages a copy that shares its pages. If `from` is empty, so is the copy.
lc_status lc_cache_stage_copy(lc_cache *cache, int32_t from, int32_t to);
void lc_cache_drop(lc_cache *cache, int32_t id);
// Drops every sequence but the one with this id, and any that are staged.
void lc_cache_keep(lc_cache *cache, int32_t id);
// Readies tokens [first, end) to be written. The sequence reads the same afterwards.
lc_status lc_cache_own_pages(lc_cache *cache, lc_sequence *sequence, int64_t first, int64_t end);
// Brings the device's part of tokens [first, end) to the host, for lc_slot_read and lc_slot_write.
lc_status lc_cache_visit(const lc_cache *cache, const lc_sequence *sequence, int64_t first,
                         int64_t end);
// Ends such a visit, or the writing of new pages. If `changed`, the device gets the host's copy.
lc_status lc_cache_leave(const lc_cache *cache, const lc_sequence *sequence, int64_t first,
                         int64_t end, bool changed);
// Stops counting tokens [first, end) as shared, if the quota allows.
lc_status lc_cache_own_cells(lc_cache *cache, lc_sequence *sequence, int64_t first, int64_t end);
// Counts a token as the same one that `cell` stands for.
void lc_cache_share_cell(lc_cache *cache, lc_sequence *sequence, int64_t index, int32_t cell);
lc_status lc_cache_defrag(lc_cache *cache);
void lc_cache_free_spare(lc_cache *cache);
void lc_cache_destroy(lc_cache *cache);

// The index of the first token whose position is at least `position`.
int64_t lc_sequence_search(const lc_sequence *sequence, int64_t position);

lc_status lc_cache_move(lc_cache *cache, lc_sequence *sequence, int64_t first, int64_t end,
                        int64_t delta, int64_t divisor, const lc_rotation *rotation);

size_t lc_cache_state_size(const lc_cache *cache, int32_t id);
lc_status lc_cache_write_state(const lc_cache *cache, int32_t id, lc_span into);
// Stages what it reads. The caller settles, after a failure too.
lc_status lc_cache_stage_state(lc_cache *cache, int32_t id, int32_t last_id, int n_vocab,
                               lc_span from);

// Outside a page, a key or value is its head_size elements and then its scales; and a slot is one
// token's key and then its value, for one head. Neither need be aligned.
static inline size_t lc_slot_size(const lc_cache_layout *layout) {
    return 2 *
           (lc_element_size(layout) * layout->head_size + lc_scale_count(layout) * sizeof(float));
}
void lc_vector_encode(const lc_cache_layout *layout, const float *x, char *encoded);
void lc_vector_decode(const lc_cache_layout *layout, const char *encoded, float *x);
// `offset` is from lc_head_offset.
void lc_slot_write(const lc_cache_layout *layout, const lc_sequence *sequence, size_t offset,
                   int64_t index, const char *slot);
void lc_slot_read(const lc_cache_layout *layout, const lc_sequence *sequence, size_t offset,
                  int64_t index, char *slot);
