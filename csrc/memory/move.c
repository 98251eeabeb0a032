// Giving cached tokens other positions.
#include <inttypes.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "memory/cache.h"

typedef struct {
    const lc_cache_layout *layout;
    const lc_rotation *rotation;
    float *tables, *key, *rotated; // a table for each token of a page
    char *slot;
} rotator;

static size_t lay_out(rotator *r, void *base) {
    lc_carver carver = {base, 0};
    r->tables = lc_carve(&carver, LC_PAGE * 2 * r->rotation->n_pairs * sizeof(float));
    r->key = lc_carve(&carver, r->layout->head_size * sizeof(float));
    r->rotated = lc_carve(&carver, r->layout->head_size * sizeof(float));
    r->slot = lc_carve(&carver, lc_slot_size(r->layout));
    return carver.used;
}

// Each of the two angles is rounded as decoding rounds it.
static void fill_table(const float *frequencies, int n_pairs, int32_t from, int32_t to,
                       float *table) {
    for (int i = 0; i < n_pairs; i++) {
        float before = (float)from * frequencies[i], after = (float)to * frequencies[i];
        double sine, cosine;
        lc_sincos((double)after - before, &sine, &cosine);
        table[i] = cosine;
        table[n_pairs + i] = sine;
    }
}

static void rotate_key(const rotator *r, lc_sequence *sequence, size_t offset, int64_t index,
                       const float *table) {
    lc_slot_read(r->layout, sequence, offset, index, r->slot);
    lc_vector_decode(r->layout, r->slot, r->key);
    lc_rotate_head(r->key, r->layout->head_size, table, 2 * r->rotation->n_pairs,
                   r->rotation->interleaved, r->rotated);
    lc_vector_encode(r->layout, r->rotated, r->slot);
    lc_slot_write(r->layout, sequence, offset, index, r->slot);
}

// At most a page of tokens.
static void move_some(const rotator *r, lc_sequence *sequence, int64_t first, int64_t end,
                      int64_t delta, int64_t divisor) {
    int n_pairs = r->rotation->n_pairs;
    int32_t *positions = sequence->positions;
    for (int layer = 0; layer < r->layout->n_layers; layer++) {
        const float *frequencies = r->rotation->frequencies + layer * n_pairs;
        if (layer == 0 || memcmp(frequencies, frequencies - n_pairs, n_pairs * sizeof(float)))
            for (int64_t i = first; i < end; i++)
                fill_table(frequencies, n_pairs, positions[i], (positions[i] + delta) / divisor,
                           r->tables + (i - first) * 2 * n_pairs);
        for (int head = 0; head < r->layout->n_heads; head++)
            for (int64_t i = first; i < end; i++)
                rotate_key(r, sequence, lc_head_offset(r->layout, layer, head), i,
                           r->tables + (i - first) * 2 * n_pairs);
    }
    for (int64_t i = first; i < end; i++) positions[i] = (positions[i] + delta) / divisor;
}

static lc_status check_order(const lc_sequence *sequence, int64_t first, int64_t end, int64_t delta,
                             int64_t divisor) {
    int64_t lowest = sequence->positions[first] + delta,
            highest = (sequence->positions[end - 1] + delta) / divisor;
    int64_t floor = first ? sequence->positions[first - 1] : 0;
    int64_t ceiling = end < sequence->length ? sequence->positions[end] : INT32_MAX;
    if (lowest >= 0 && lowest / divisor >= floor && highest <= ceiling) return LC_OK;
    return lc_fail(LC_BAD_ARGUMENT,
                   "the tokens would move to positions %" PRId64 " to %" PRId64
                   ", but must stay within %" PRId64 " to %" PRId64 " to keep their order",
                   lowest / divisor, highest, floor, ceiling);
}

lc_status lc_cache_move(lc_cache *cache, lc_sequence *sequence, int64_t first, int64_t end,
                        int64_t delta, int64_t divisor, const lc_rotation *rotation) {
    if (divisor < 1 || delta < -INT32_MAX || delta > INT32_MAX || rotation->n_pairs < 0 ||
        rotation->n_pairs > cache->layout.head_size / 2 ||
        rotation->n_layers != cache->layout.n_layers)
        return lc_fail(LC_BAD_ARGUMENT, "the move or the rotation is out of range");
    while (first < end &&
           (sequence->positions[first] + delta) / divisor == sequence->positions[first])
        first++;
    if (first >= end) return LC_OK;
    LC_TRY(check_order(sequence, first, end, delta, divisor));
    LC_TRY(lc_cache_own_pages(cache, sequence, first, end));
    LC_TRY(lc_cache_visit(cache, sequence, first, end));
    rotator r = {&cache->layout, .rotation = rotation};
    void *memory = lc_allocate(1, lay_out(&r, NULL));
    lc_status status = memory ? lc_cache_own_cells(cache, sequence, first, end) : lc_fail_memory();
    if (status == LC_OK) {
        lay_out(&r, memory);
        fenv_t callers = lc_default_float_modes();
        for (int64_t at = first; at < end; at += LC_PAGE)
            move_some(&r, sequence, at, lc_min(at + LC_PAGE, end), delta, divisor);
        fesetenv(&callers);
        sequence->n_exact = lc_min(sequence->n_exact, first);
    }
    free(memory);
    lc_status left = lc_cache_leave(cache, sequence, first, end, status == LC_OK);
    return status == LC_OK ? left : status;
}
