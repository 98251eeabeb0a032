#include "state/tokens.h"

#include <stdlib.h>
#include <string.h>

static lc_status reserve_cells(lc_cells *cells, int64_t count) {
    return lc_grow(&cells->entries, &cells->capacity, cells->n_used + count, sizeof(int32_t));
}

static int32_t take_cell(lc_cells *cells) {
    int32_t cell = cells->first_free;
    if (cells->n_used++ == cells->n_entries) cell = (int32_t)cells->n_entries++;
    else cells->first_free = cells->entries[cell];
    cells->entries[cell] = 1;
    return cell;
}

static void release_cell(lc_cells *cells, int32_t cell) {
    if (--cells->entries[cell] > 0) return;
    cells->entries[cell] = cells->first_free;
    cells->first_free = cell;
    cells->n_used--;
}

static lc_status reserve_tokens(lc_tokens *tokens, int64_t length) {
    int64_t capacities[2] = {tokens->capacity, tokens->capacity};
    LC_TRY(lc_grow(&tokens->ids, &capacities[0], length, sizeof(int32_t)));
    LC_TRY(lc_grow(&tokens->positions, &capacities[1], length, sizeof(int32_t)));
    return lc_grow(&tokens->cells, &tokens->capacity, length, sizeof(int32_t));
}

lc_status lc_tokens_append(lc_tokens *tokens, lc_cells *cells, int32_t id, int32_t position) {
    LC_TRY(reserve_tokens(tokens, tokens->length + 1));
    LC_TRY(reserve_cells(cells, 1));
    tokens->ids[tokens->length] = id;
    tokens->positions[tokens->length] = position;
    tokens->cells[tokens->length++] = take_cell(cells);
    return LC_OK;
}

void lc_tokens_share(lc_tokens *tokens, lc_cells *cells, int64_t index, int32_t cell) {
    cells->entries[cell]++;
    release_cell(cells, tokens->cells[index]);
    tokens->cells[index] = cell;
}

// Copies `count` tokens, perhaps within one list.
static void copy(lc_tokens *to, int64_t to_index, const lc_tokens *from, int64_t from_index,
                 int64_t count) {
    if (count == 0) return;
    memmove(to->ids + to_index, from->ids + from_index, count * sizeof(int32_t));
    memmove(to->positions + to_index, from->positions + from_index, count * sizeof(int32_t));
    memmove(to->cells + to_index, from->cells + from_index, count * sizeof(int32_t));
}

lc_status lc_tokens_fork(const lc_tokens *from, lc_cells *cells, lc_tokens *to) {
    LC_TRY(reserve_tokens(to, from->length));
    copy(to, 0, from, 0, from->length);
    for (int64_t i = 0; i < from->length; i++) cells->entries[from->cells[i]]++;
    to->length = from->length;
    to->n_exact = from->n_exact;
    to->adapter_hash = from->adapter_hash;
    return LC_OK;
}

void lc_tokens_remove(lc_tokens *tokens, lc_cells *cells, lc_range range) {
    for (int64_t i = range.first; i < range.end; i++) release_cell(cells, tokens->cells[i]);
    copy(tokens, range.first, tokens, range.end, tokens->length - range.end);
    tokens->length -= range.end - range.first;
    tokens->n_exact = lc_min(tokens->n_exact, range.first);
}

void lc_tokens_free(lc_tokens *tokens, lc_cells *cells) {
    lc_tokens_remove(tokens, cells, (lc_range){0, tokens->length});
    free(tokens->ids);
    free(tokens->positions);
    free(tokens->cells);
}

int64_t lc_tokens_shared(const lc_tokens *tokens, const lc_cells *cells, lc_range range) {
    int64_t count = 0;
    for (int64_t i = range.first; i < range.end; i++) count += cells->entries[tokens->cells[i]] > 1;
    return count;
}

lc_status lc_tokens_prepare_unshare(const lc_tokens *tokens, lc_cells *cells, lc_range range) {
    int64_t needed = lc_tokens_shared(tokens, cells, range), free = cells->quota - cells->n_used;
    return needed <= free ? reserve_cells(cells, needed) : lc_fail_full(needed, free);
}

void lc_tokens_unshare(lc_tokens *tokens, lc_cells *cells, lc_range range) {
    for (int64_t i = range.first; i < range.end; i++) {
        release_cell(cells, tokens->cells[i]);
        tokens->cells[i] = take_cell(cells);
    }
}

int64_t lc_tokens_search(const lc_tokens *tokens, int64_t position) {
    int64_t low = 0, high = tokens->length;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (tokens->positions[middle] < position) low = middle + 1;
        else high = middle;
    }
    return low;
}
