// Sequences, their pages, and the count of tokens in use.
#include "memory/cache.h"

#include <stdlib.h>
#include <string.h>

static void free_page(lc_cache *cache, lc_page *page) {
    lc_unmap(page->data, lc_page_size(&cache->layout));
    if (page->device_part)
        cache->device->api->free(cache->device, page->device_part,
                                 lc_device_part_size(&cache->layout));
    free(page);
}

static lc_status allocate_page(lc_cache *cache, lc_page **result) {
    lc_page *page = lc_allocate(1, sizeof *page);
    if (!page) return lc_fail_memory();
    lc_status status =
        (page->data = lc_map(lc_page_size(&cache->layout))) ? LC_OK : lc_fail_memory();
    if (status == LC_OK && cache->device)
        status = cache->device->api->allocate(cache->device, lc_device_part_size(&cache->layout),
                                              &page->device_part);
    if (status == LC_OK) *result = page;
    else free_page(cache, page);
    return status;
}

static lc_status new_page(lc_cache *cache, lc_page **page) {
    if (cache->spare) {
        *page = cache->spare;
        cache->spare = cache->spare->next_spare;
        cache->spare_size -= lc_page_size(&cache->layout);
    } else {
        LC_TRY(allocate_page(cache, page));
    }
    (*page)->references = 1;
    cache->n_pages++;
    return LC_OK;
}

static void release_page(lc_cache *cache, lc_page *page) {
    if (--page->references > 0) return;
    cache->n_pages--;
    if (cache->spare_size + lc_page_size(&cache->layout) > cache->spare_limit) {
        free_page(cache, page);
        return;
    }
    page->next_spare = cache->spare;
    cache->spare = page;
    cache->spare_size += lc_page_size(&cache->layout);
}

void lc_cache_free_spare(lc_cache *cache) {
    for (lc_page *page; (page = cache->spare); free_page(cache, page))
        cache->spare = page->next_spare;
    cache->spare_size = 0;
}

// Copy on write. The sequence reads the same afterwards, so this never needs undoing.
static lc_status own_page(lc_cache *cache, lc_sequence *sequence, int64_t number) {
    lc_page *shared = sequence->pages[number];
    if (shared->references == 1) return LC_OK;
    lc_page *copy = NULL;
    LC_TRY(new_page(cache, &copy));
    memcpy(copy->data, shared->data, lc_device_part_start(&cache->layout));
    lc_status status = LC_OK;
    if (cache->device)
        status =
            cache->device->api->transfer(cache->device, LC_COPY, copy->device_part,
                                         shared->device_part, lc_device_part_size(&cache->layout));
    release_page(cache, status == LC_OK ? shared : copy);
    if (status == LC_OK) sequence->pages[number] = copy;
    return status;
}

lc_status lc_cache_visit(const lc_cache *cache, const lc_sequence *sequence, int64_t first,
                         int64_t end) {
    size_t start = lc_device_part_start(&cache->layout), size = lc_device_part_size(&cache->layout);
    for (int64_t number = first / LC_PAGE; cache->device && number * LC_PAGE < end; number++) {
        const lc_page *page = sequence->pages[number];
        LC_TRY(cache->device->api->transfer(cache->device, LC_READ, page->data + start,
                                            page->device_part, size));
    }
    return LC_OK;
}

lc_status lc_cache_leave(const lc_cache *cache, const lc_sequence *sequence, int64_t first,
                         int64_t end, bool changed) {
    size_t start = lc_device_part_start(&cache->layout), size = lc_device_part_size(&cache->layout);
    for (int64_t number = first / LC_PAGE; cache->device && number * LC_PAGE < end; number++) {
        const lc_page *page = sequence->pages[number];
        if (changed)
            LC_TRY(cache->device->api->transfer(cache->device, LC_WRITE, page->device_part,
                                                page->data + start, size));
        lc_discard(page->data + start, size);
    }
    return LC_OK;
}

lc_status lc_cache_own_pages(lc_cache *cache, lc_sequence *sequence, int64_t first, int64_t end) {
    for (int64_t page = first / LC_PAGE; page * LC_PAGE < end; page++)
        LC_TRY(own_page(cache, sequence, page));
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

lc_status lc_cache_own_cells(lc_cache *cache, lc_sequence *sequence, int64_t first, int64_t end) {
    int64_t needed = 0, free = cache->quota - cache->n_used;
    for (int64_t i = first; i < end; i++) needed += cache->cells[sequence->cells[i]] > 1;
    if (needed > free) return lc_fail_full(needed, free);
    LC_TRY(lc_grow(&cache->cells, &cache->cell_capacity, cache->n_used + needed, sizeof(int32_t)));
    for (int64_t i = first; i < end; i++) {
        release_cell(cache, sequence->cells[i]);
        sequence->cells[i] = take_cell(cache);
    }
    return LC_OK;
}

void lc_cache_share_cell(lc_cache *cache, lc_sequence *sequence, int64_t index, int32_t cell) {
    cache->cells[cell]++;
    release_cell(cache, sequence->cells[index]);
    sequence->cells[index] = cell;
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

lc_keys lc_keys_seen(const lc_cache_view *view, const lc_node *node, const lc_stretch *stretch,
                     int t) {
    if (lc_op_is_of_source(node->op)) return (lc_keys){0, stretch->source->length};
    const lc_sequence *sequence = stretch->sequence;
    int64_t own = stretch->first_index + t, position = sequence->positions[own];
    int64_t window = node->call.params[LC_ATTENTION_WINDOW];
    return (lc_keys){window ? lc_sequence_search(sequence, position - window + 1) : 0,
                     view->causal ? own + 1
                     : window     ? lc_sequence_search(sequence, position + window)
                                  : sequence->length};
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
        LC_TRY(new_page(cache, &sequence->pages[sequence->n_pages]));
        sequence->n_pages++;
    }
    sequence->tokens[index] = token;
    sequence->positions[index] = position;
    sequence->cells[index] = take_cell(cache);
    sequence->length++;
    return LC_OK;
}

lc_status lc_cache_append_shared(lc_cache *cache, lc_sequence *to, const lc_sequence *from,
                                 int64_t end) {
    LC_TRY(make_room(to, end));
    for (int64_t i = to->length; i < end; i++) {
        to->tokens[i] = from->tokens[i];
        to->positions[i] = from->positions[i];
        to->cells[i] = from->cells[i];
        cache->cells[from->cells[i]]++;
    }
    for (; to->n_pages * LC_PAGE < end; to->n_pages++)
        (to->pages[to->n_pages] = from->pages[to->n_pages])->references++;
    to->length = end;
    return LC_OK;
}

void lc_cache_truncate(lc_cache *cache, lc_sequence *sequence, int64_t length) {
    sequence->n_exact = lc_min(sequence->n_exact, length);
    while (sequence->length > length) release_cell(cache, sequence->cells[--sequence->length]);
    while (sequence->n_pages > lc_ceil_div(length, LC_PAGE))
        release_page(cache, sequence->pages[--sequence->n_pages]);
}

// Moves tokens [from, length) down to `to`. The cells that they displace end up at the tail.
static lc_status close_gap(lc_cache *cache, lc_sequence *sequence, int64_t to, int64_t from) {
    const lc_cache_layout *layout = &cache->layout;
    int64_t count = sequence->length - from;
    LC_TRY(lc_cache_own_pages(cache, sequence, to, to + count));
    LC_TRY(lc_cache_visit(cache, sequence, to, to + count));
    LC_TRY(lc_cache_visit(cache, sequence, lc_max(from, to + count), sequence->length));
    char *slot = lc_allocate(1, lc_slot_size(layout));
    if (!slot) return lc_fail_memory();
    for (size_t offset = 0; offset < lc_page_size(layout); offset += lc_head_size(layout))
        for (int64_t i = 0; i < count; i++) {
            lc_slot_read(layout, sequence, offset, from + i, slot);
            lc_slot_write(layout, sequence, offset, to + i, slot);
        }
    free(slot);
    LC_TRY(lc_cache_leave(cache, sequence, to, to + count, true));
    LC_TRY(lc_cache_leave(cache, sequence, from, sequence->length, false));
    sequence->n_exact = lc_min(sequence->n_exact, to);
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

lc_status lc_cache_stage_copy(lc_cache *cache, int32_t from, int32_t to) {
    lc_sequence *copy;
    LC_TRY(lc_cache_open(cache, lc_staged_id(to), &copy));
    const lc_sequence *original = lc_cache_find(cache, from);
    if (!original) return LC_OK;
    copy->origin = original->origin;
    copy->n_exact = original->n_exact;
    return lc_cache_append_shared(cache, copy, original, original->length);
}

static int compare_ids(const void *a, const void *b) {
    return (*(lc_sequence *const *)a)->id - (*(lc_sequence *const *)b)->id;
}

void lc_cache_settle(lc_cache *cache, bool commit) {
    int64_t n_staged = place_of(cache, 0);
    for (int64_t i = 0; i < n_staged; i++) {
        lc_sequence *staged = cache->sequences[i];
        lc_sequence *loser = commit ? lc_cache_find(cache, staged->id - INT32_MIN) : staged;
        if (loser) lc_cache_truncate(cache, loser, 0);
    }
    for (int64_t i = 0; i < n_staged; i++) cache->sequences[i]->id -= INT32_MIN;
    lc_cache_prune(cache);
    if (cache->n_sequences > 1)
        qsort(cache->sequences, cache->n_sequences, sizeof(lc_sequence *), compare_ids);
}

int64_t lc_cache_own_count(const lc_cache *cache, int32_t id) {
    const lc_sequence *sequence = lc_cache_find(cache, id);
    int64_t count = 0;
    for (int64_t i = 0; sequence && i < sequence->length; i++)
        count += cache->cells[sequence->cells[i]] == 1;
    return count;
}

// The cells that a sequence has on one page.
typedef struct {
    lc_page **page;
    const int32_t *cells;
    int count;
} page_use;

static int compare_uses(const void *first, const void *second) {
    const page_use *a = first, *b = second;
    int order = memcmp(a->cells, b->cells, lc_min(a->count, b->count) * sizeof(int32_t));
    return order ? order : a->count - b->count;
}

// Pages never have gaps. What can be wasted is a copy whose own tokens have since been removed.
lc_status lc_cache_defrag(lc_cache *cache) {
    int64_t n_uses = 0;
    for (int64_t s = 0; s < cache->n_sequences; s++) n_uses += cache->sequences[s]->n_pages;
    page_use *uses = lc_allocate(n_uses, sizeof *uses), *next = uses;
    if (!uses) return lc_fail_memory();
    for (int64_t s = 0; s < cache->n_sequences; s++) {
        lc_sequence *sequence = cache->sequences[s];
        for (int64_t at = 0; at < sequence->length; at += LC_PAGE)
            *next++ = (page_use){&sequence->pages[at / LC_PAGE], sequence->cells + at,
                                 lc_min(LC_PAGE, sequence->length - at)};
    }
    // In this order, a use that another one begins with stands just before such a one.
    qsort(uses, n_uses, sizeof *uses, compare_uses);
    for (int64_t i = n_uses - 2; i >= 0; i--) {
        page_use use = uses[i], longer = uses[i + 1];
        if (use.count > longer.count ||
            memcmp(use.cells, longer.cells, use.count * sizeof(int32_t)))
            continue;
        (*longer.page)->references++;
        release_page(cache, *use.page);
        *use.page = *longer.page;
    }
    free(uses);
    return LC_OK;
}

void lc_cache_drop(lc_cache *cache, int32_t id) {
    lc_sequence *sequence = lc_cache_find(cache, id);
    if (!sequence) return;
    lc_cache_truncate(cache, sequence, 0);
    lc_cache_prune(cache);
}

void lc_cache_keep(lc_cache *cache, int32_t id) {
    for (int64_t i = place_of(cache, 0); i < cache->n_sequences; i++)
        if (cache->sequences[i]->id != id) lc_cache_truncate(cache, cache->sequences[i], 0);
    lc_cache_prune(cache);
}

void lc_cache_destroy(lc_cache *cache) {
    lc_cache_keep(cache, -1);
    lc_cache_free_spare(cache);
    free(cache->sequences);
    free(cache->cells);
}
