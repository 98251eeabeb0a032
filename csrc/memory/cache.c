// Sequences, their pages, and the count of tokens in use.
#include "memory/cache.h"

#include <stdlib.h>
#include <string.h>

static size_t page_size(const lc_cache *cache) {
    return lc_head_offset(&cache->layout, cache->layout.n_layers, 0);
}

static lc_page *new_page(lc_cache *cache) {
    lc_page *page = lc_allocate(1, sizeof *page);
    if (!page) return NULL;
    *page = (lc_page){cache->backend->api->allocate(cache->backend, page_size(cache)), 1};
    if (page->data) return page;
    free(page);
    return NULL;
}

static void release_page(lc_cache *cache, lc_page *page) {
    if (--page->references > 0) return;
    cache->backend->api->free(cache->backend, page->data, page_size(cache));
    free(page);
}

// Copy on write. The sequence reads the same afterwards, so this never needs undoing.
static lc_status own_page(lc_cache *cache, lc_sequence *sequence, int64_t number) {
    lc_page *shared = sequence->pages[number];
    if (shared->references == 1) return LC_OK;
    lc_page *copy = new_page(cache);
    if (!copy) return lc_fail_memory();
    memcpy(copy->data, shared->data, page_size(cache));
    release_page(cache, shared);
    sequence->pages[number] = copy;
    return LC_OK;
}

static int32_t take_cell(lc_cache *cache) {
    int32_t cell = cache->first_free_cell;
    if (cache->n_used++ == cache->n_cells) cell = (int32_t)cache->n_cells++;
    else cache->first_free_cell = cache->cells[cell];
    cache->cells[cell] = 1;
    return cell;
}

static void release_cell(lc_cache *cache, int32_t cell) {
    if (--cache->cells[cell] > 0) return;
    cache->cells[cell] = cache->first_free_cell;
    cache->first_free_cell = cell;
    cache->n_used--;
}

static lc_status make_room(lc_sequence *sequence, int64_t length) {
    int64_t capacities[3] = {sequence->capacity, sequence->capacity, sequence->capacity};
    LC_TRY(lc_grow(&sequence->tokens, &capacities[0], length, sizeof(int32_t)));
    LC_TRY(lc_grow(&sequence->positions, &capacities[1], length, sizeof(int32_t)));
    LC_TRY(lc_grow(&sequence->cells, &capacities[2], length, sizeof(int32_t)));
    sequence->capacity = capacities[0];
    return lc_grow(&sequence->pages, &sequence->page_capacity, lc_ceil_div(length, LC_PAGE),
                   sizeof(lc_page *));
}

static int64_t place_of(const lc_cache *cache, int32_t id) {
    int64_t low = 0, high = cache->n_sequences;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (cache->sequences[middle]->id < id) low = middle + 1;
        else high = middle;
    }
    return low;
}

int64_t lc_sequence_search(const lc_sequence *sequence, int64_t position) {
    int64_t low = 0, high = sequence->length;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (sequence->positions[middle] < position) low = middle + 1;
        else high = middle;
    }
    return low;
}

lc_sequence *lc_cache_find(const lc_cache *cache, int32_t id) {
    int64_t at = place_of(cache, id);
    return at < cache->n_sequences && cache->sequences[at]->id == id ? cache->sequences[at] : NULL;
}

lc_status lc_cache_open(lc_cache *cache, int32_t id, lc_sequence **sequence) {
    if ((*sequence = lc_cache_find(cache, id))) return LC_OK;
    LC_TRY(lc_grow(&cache->sequences, &cache->sequence_capacity, cache->n_sequences + 1,
                   sizeof *sequence));
    if (!(*sequence = lc_allocate(1, sizeof **sequence))) return lc_fail_memory();
    (*sequence)->id = id;
    int64_t at = place_of(cache, id);
    memmove(cache->sequences + at + 1, cache->sequences + at,
            (cache->n_sequences++ - at) * sizeof *sequence);
    cache->sequences[at] = *sequence;
    return LC_OK;
}

void lc_cache_prune(lc_cache *cache) {
    int64_t kept = 0;
    for (int64_t i = 0; i < cache->n_sequences; i++) {
        lc_sequence *sequence = cache->sequences[i];
        if (sequence->length > 0) {
            cache->sequences[kept++] = sequence;
            continue;
        }
        free(sequence->tokens);
        free(sequence->positions);
        free(sequence->cells);
        free(sequence->pages);
        free(sequence);
    }
    cache->n_sequences = kept;
}

lc_status lc_cache_append(lc_cache *cache, lc_sequence *sequence, int32_t token, int32_t position) {
    int64_t index = sequence->length;
    LC_TRY(make_room(sequence, index + 1));
    LC_TRY(lc_grow(&cache->cells, &cache->cell_capacity, cache->n_used + 1, sizeof(int32_t)));
    if (index % LC_PAGE) {
        LC_TRY(own_page(cache, sequence, index / LC_PAGE));
    } else {
        lc_page *page = new_page(cache);
        if (!page) return lc_fail_memory();
        sequence->pages[sequence->n_pages++] = page;
    }
    sequence->tokens[index] = token;
    sequence->positions[index] = position;
    sequence->cells[index] = take_cell(cache);
    sequence->length++;
    return LC_OK;
}

void lc_cache_truncate(lc_cache *cache, lc_sequence *sequence, int64_t length) {
    while (sequence->length > length) release_cell(cache, sequence->cells[--sequence->length]);
    while (sequence->n_pages > lc_ceil_div(length, LC_PAGE))
        release_page(cache, sequence->pages[--sequence->n_pages]);
}

// Moves tokens [from, length) down to `to`. The cells that they displace end up at the tail.
static lc_status close_gap(lc_cache *cache, lc_sequence *sequence, int64_t to, int64_t from) {
    const lc_cache_layout *layout = &cache->layout;
    int64_t count = sequence->length - from;
    for (int64_t page = to / LC_PAGE; page * LC_PAGE < to + count; page++)
        LC_TRY(own_page(cache, sequence, page));
    float *key = lc_allocate(2 * layout->head_size, sizeof(float));
    if (!key) return lc_fail_memory();
    float *value = key + layout->head_size;
    for (size_t offset = 0; offset < page_size(cache); offset += lc_head_size(layout))
        for (int64_t i = 0; i < count; i++) {
            lc_slot_read(layout, sequence, offset, from + i, key, value);
            lc_slot_write(layout, sequence, offset, to + i, key, value);
        }
    free(key);
    for (int64_t i = 0; i < count; i++) {
        int32_t displaced = sequence->cells[to + i];
        sequence->tokens[to + i] = sequence->tokens[from + i];
        sequence->positions[to + i] = sequence->positions[from + i];
        sequence->cells[to + i] = sequence->cells[from + i];
        sequence->cells[from + i] = displaced;
    }
    return LC_OK;
}

lc_status lc_cache_remove(lc_cache *cache, lc_sequence *sequence, int64_t first, int64_t end) {
    if (first >= end) return LC_OK;
    if (end < sequence->length) LC_TRY(close_gap(cache, sequence, first, end));
    lc_cache_truncate(cache, sequence, sequence->length - (end - first));
    return LC_OK;
}

lc_status lc_cache_copy(lc_cache *cache, const lc_sequence *from, lc_sequence *to) {
    if (from == to) return LC_OK;
    LC_TRY(make_room(to, from->length));
    lc_cache_truncate(cache, to, 0);
    for (int64_t i = 0; i < from->length; i++) {
        to->tokens[i] = from->tokens[i];
        to->positions[i] = from->positions[i];
        to->cells[i] = from->cells[i];
        cache->cells[from->cells[i]]++;
    }
    for (int64_t i = 0; i < from->n_pages; i++) (to->pages[i] = from->pages[i])->references++;
    to->length = from->length;
    to->n_pages = from->n_pages;
    return LC_OK;
}

void lc_cache_keep(lc_cache *cache, int32_t id) {
    for (int64_t i = 0; i < cache->n_sequences; i++)
        if (cache->sequences[i]->id != id) lc_cache_truncate(cache, cache->sequences[i], 0);
    lc_cache_prune(cache);
}

void lc_cache_destroy(lc_cache *cache) {
    lc_cache_keep(cache, -1);
    free(cache->sequences);
    free(cache->cells);
}
