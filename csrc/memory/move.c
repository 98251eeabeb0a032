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
static void fill_table(const lc_rotation *rotation, int32_t from, int32_t to, float *table) {
    for (int i = 0; i < rotation->n_pairs; i++) {
        float before = (float)from * rotation->frequencies[i],
              after = (float)to * rotation->frequencies[i];
        double sine, cosine;
        lc_sincos((double)after - before, &sine, &cosine);
        table[i] = cosine;
        table[rotation->n_pairs + i] = sine;
    }
}

// At most a page of tokens.
static void move_some(const rotator *r, lc_sequence *sequence, int64_t first, int64_t end,
                      int64_t delta, int64_t divisor) {
    const lc_cache_layout *layout = r->layout;
    int width = 2 * r->rotation->n_pairs;
    for (int64_t i = first; i < end; i++) {
        int32_t moved = (sequence->positions[i] + delta) / divisor;
        fill_table(r->rotation, sequence->positions[i], moved, r->tables + (i - first) * width);
        sequence->positions[i] = moved;
    }
    for (size_t offset = 0; offset < lc_page_size(layout); offset += lc_head_size(layout))
        for (int64_t i = first; i < end; i++) {
            lc_slot_read(layout, sequence, offset, i, r->slot);
            lc_vector_decode(layout, r->slot, r->key);
            lc_rotate_head(r->key, layout->head_size, r->tables + (i - first) * width, width,
                           r->rotation->interleaved, r->rotated);
            lc_vector_encode(layout, r->rotated, r->slot);
            lc_slot_write(layout, sequence, offset, i, r->slot);
        }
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
        rotation->n_pairs > cache->layout.head_size / 2)
        return lc_fail(LC_BAD_ARGUMENT, "the move or the rotation is out of range");
    while (first < end &&
           (sequence->positions[first] + delta) / divisor == sequence->positions[first])
        first++;
    if (first >= end) return LC_OK;
    LC_TRY(check_order(sequence, first, end, delta, divisor));
    LC_TRY(lc_cache_own_pages(cache, sequence, first, end));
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
    return status;
}
