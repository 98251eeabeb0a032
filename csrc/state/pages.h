// The pages of a KV cache, which sequences share copy-on-write.
//
// A page holds LC_PAGE consecutive tokens of one sequence, for every slot and head of a group. Each
// head has its keys as [dimension][token], so that a token is a lane, and then its values as
// [dimension / LC_PANEL][token][LC_PANEL], so that a dimension is. Both are panels of floats as the
// matrix kernels read them. In an 8-bit cache each of the two is followed by its float scales, as
// [dimension / LC_BLOCK][token].
//
// The slots after the host's are on the device, in the same form. The host's page has room for them
// too, which is resident only between lc_pages_download and lc_pages_end_download.
#pragma once

#include "backend_interface/backend.h"
#include "base/slab.h"
#include "quant/types.h"

enum { LC_PAGE = LC_PANEL };

typedef struct {
    int type, n_slots, n_heads, head_size, n_host_slots;
} lc_page_layout;

static inline size_t lc_element_size(const lc_page_layout *layout) {
    return layout->type == LC_F32 ? 4 : layout->type == LC_F16 ? 2 : 1;
}
// Counts the float scales of one token's key or value, for one head.
static inline size_t lc_scale_count(const lc_page_layout *layout) {
    return layout->type == LC_Q8_0 ? lc_ceil_div(layout->head_size, LC_BLOCK) : 0;
}
// The next three give byte offsets within one head's part of a page, which starts with its keys.
static inline size_t lc_key_scales_start(const lc_page_layout *layout) {
    return lc_element_size(layout) * LC_PAGE * layout->head_size;
}
static inline size_t lc_values_start(const lc_page_layout *layout) {
    return lc_key_scales_start(layout) + lc_scale_count(layout) * LC_PAGE * sizeof(float);
}
static inline size_t lc_value_scales_start(const lc_page_layout *layout) {
    return lc_values_start(layout) +
           lc_element_size(layout) * LC_PAGE * lc_round_up(layout->head_size, LC_PANEL);
}
// Returns the size of one head's part of a page.
static inline size_t lc_head_bytes(const lc_page_layout *layout) {
    return lc_value_scales_start(layout) + lc_scale_count(layout) * LC_PAGE * sizeof(float);
}
static inline size_t lc_head_offset(const lc_page_layout *layout, int slot, int head) {
    return ((size_t)slot * layout->n_heads + head) * lc_head_bytes(layout);
}
static inline size_t lc_page_size(const lc_page_layout *layout) {
    return lc_head_offset(layout, layout->n_slots, 0);
}

static inline size_t lc_device_part_start(const lc_page_layout *layout) {
    return lc_head_offset(layout, layout->n_host_slots, 0);
}
static inline size_t lc_device_part_size(const lc_page_layout *layout) {
    return lc_page_size(layout) - lc_device_part_start(layout);
}

typedef struct lc_page {
    lc_piece memory;
    void *device_part;
    int references;
    uint32_t held; // a bit for each token whose keys and values are here
    // A page of recurrent state has these instead; see recurrent_group.h.
    int64_t length;
    bool unwritten;
    struct lc_page *next_spare;
} lc_page;
_Static_assert(LC_PAGE == 32, "`held` has a bit for each token");

// The allocator of a group's pages.
typedef struct {
    lc_page_layout layout;
    lc_backend *device; // NULL if every slot is the host's
    lc_slab slab;
    int64_t n_pages; // the pages in use
    // A list of free pages that are kept for reuse, up to `spare_limit` bytes of them.
    lc_page *spare;
    size_t spare_size, spare_limit;
} lc_page_pool;

// A sequence's pages. Token i is in page i / LC_PAGE, which is NULL if it has been freed.
typedef struct {
    lc_page **pages;
    int64_t n_pages, capacity;
} lc_page_table;

static inline uint32_t lc_token_bit(int64_t index) { return UINT32_C(1) << index % LC_PAGE; }

// Tells whether the table holds the key and value of the token at `index`.
static inline bool lc_pages_hold(const lc_page_table *table, int64_t index) {
    const lc_page *page = index / LC_PAGE < table->n_pages ? table->pages[index / LC_PAGE] : NULL;
    return page && page->held & lc_token_bit(index);
}

// Lengthens the table to cover `n_tokens`. The pages that it gains are NULL.
lc_status lc_pages_extend(lc_page_table *table, int64_t n_tokens);
// Frees the pages that the first `n_tokens` do not reach.
void lc_pages_truncate(lc_page_pool *pool, lc_page_table *table, int64_t n_tokens);
// Makes a page writable: a new one if it is NULL, or a copy if it is shared. The contents stay the
// same, so this never needs undoing.
lc_status lc_page_make_writable(lc_page_pool *pool, lc_page **page);
// Releases *page, and makes it a reference to `other`, which may be NULL.
void lc_page_replace(lc_page_pool *pool, lc_page **page, lc_page *other);
// Frees spare pages until at most `size` bytes of them are left.
void lc_pages_free_spare(lc_page_pool *pool, size_t size);

// Downloads the device's part of these tokens' pages, for lc_entry_read and lc_entry_write.
lc_status lc_pages_download(const lc_page_pool *pool, const lc_page_table *table, lc_range tokens);
// Discards the host's copy of the device's part, after uploading it if it has `changed`.
lc_status lc_pages_end_download(const lc_page_pool *pool, const lc_page_table *table,
                                lc_range tokens, bool changed);

// ---- entries.c ----

// Outside a page, a key or value is its head_size elements and then its scales; and an entry is one
// token's key and then its value, for one head. Neither need be aligned.
static inline size_t lc_entry_size(const lc_page_layout *layout) {
    return 2 *
           (lc_element_size(layout) * layout->head_size + lc_scale_count(layout) * sizeof(float));
}
// These convert one key or value between x[head_size] and the cache's type.
void lc_vector_encode(const lc_page_layout *layout, const float *x, char *encoded);
void lc_vector_decode(const lc_page_layout *layout, const char *encoded, float *x);
// These copy one entry into and out of its page. `offset` is from lc_head_offset, and `index` is
// the token's.
void lc_entry_write(const lc_page_layout *layout, const lc_page_table *table, size_t offset,
                    int64_t index, const char *entry);
void lc_entry_read(const lc_page_layout *layout, const lc_page_table *table, size_t offset,
                   int64_t index, char *entry);
