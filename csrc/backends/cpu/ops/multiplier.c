#include "backends/cpu/ops/multiplier.h"

// Float weights are taken this many columns at a time, which stay in the L1 cache as the tokens
// pass. The tokens are laid out to match, as [chunk][token][column], and so are read in order.
enum { FLOAT_CHUNK = LC_FLOAT_DEPTH, WINDOW_BYTES = 128 << 10 };

void lc_multiplier_accept(lc_multiplier *m, const lc_type *type) {
    m->any_floats |= type->format.scaling == LC_FLOATS;
    m->any_codes |= type->format.scaling != LC_FLOATS;
    m->any_opaque |= type->format.scaling == LC_OPAQUE;
}

void lc_multiplier_alloc(lc_multiplier *m, lc_bump *bump, const lc_worker *worker,
                         bool private_rows) {
    size_t codes_size = m->any_codes * lc_round_up(m->n_rows, m->kernels->token_tile) *
                        (m->depth / LC_BLOCK) * sizeof(lc_q8_block);
    size_t floats_size =
        m->any_floats * m->n_rows * lc_round_up(m->depth, FLOAT_CHUNK) * sizeof(float);
    m->codes = private_rows ? lc_bump_per_worker(bump, worker, codes_size)
                            : lc_bump_alloc(bump, codes_size);
    m->floats = private_rows ? lc_bump_per_worker(bump, worker, floats_size)
                             : lc_bump_alloc(bump, floats_size);
    m->unpacked = lc_bump_per_worker(bump, worker, LC_UNPACK_SCRATCH);
    m->wide = lc_bump_per_worker(bump, worker,
                                 m->any_opaque * lc_row_bytes(LC_WIDE, m->depth) * LC_PANEL);
}

void lc_multiplier_set_row(const lc_multiplier *m, int64_t index, const float *row) {
    for (int64_t k = 0; m->any_floats && k < m->depth; k += FLOAT_CHUNK)
        memcpy(m->floats + k * m->n_rows + index * FLOAT_CHUNK, row + k,
               lc_min(FLOAT_CHUNK, m->depth - k) * sizeof(float));
    int64_t n_blocks = m->depth / LC_BLOCK, in_tile = index % m->kernels->token_tile;
    if (m->any_codes)
        m->kernels->quantize(row, n_blocks, m->codes + (index - in_tile) * n_blocks + in_tile);
}

int lc_range_length(const lc_kernels *kernels, int64_t n_rows) {
    // Every set's tiles, of codes and of floats, divide this. So only the last range has a part.
    enum { WHOLE_TILES = 12 };
    int64_t n_ranges = lc_ceil_div(n_rows, LC_MAX_PRODUCT_TOKENS);
    return lc_round_up(lc_ceil_div(n_rows, n_ranges),
                       n_ranges > 1 ? WHOLE_TILES : kernels->token_tile);
}

// Returns the prefetch to use. Where prefetching does harm, it is aimed at the current panel, which
// spares the kernels a branch. One token's product with a `decoded` opaque panel is too short to
// hide a prefetch, so the decoder prefetches instead.
static lc_prefetch worth_prefetching(lc_prefetch prefetch, const void *current, bool decoded,
                                     lc_row_range rows) {
    bool harmful =
        rows.count == 1 &&
        (decoded || atomic_load_explicit(&lc_cpu_prefetch.hardware_only, memory_order_relaxed));
    return harmful ? (lc_prefetch){.start = current} : prefetch;
}

// Multiplies by a panel of floats. One can fill half of the L2 cache, so it is prefetched a window
// ahead, not a whole panel.
static void multiply_floats(const lc_multiplier *m, lc_panel panel, const void *next,
                            lc_row_range rows, float *sums) {
    int64_t column_bytes = LC_PANEL * panel.type->format.bits / 8;
    int64_t n_windows = lc_ceil_div(m->depth * column_bytes, WINDOW_BYTES);
    int64_t window = lc_min(m->depth, lc_round_up(lc_ceil_div(m->depth, n_windows), FLOAT_CHUNK));
    for (int64_t first = 0; first < m->depth; first += window) {
        int64_t end = lc_min(first + window, m->depth);
        const void *prefetch = end < m->depth ? panel.data + end * column_bytes : next;
        for (int64_t k = first; k < end; k += FLOAT_CHUNK)
            m->kernels->multiply_floats(&(lc_float_product){
                .type = panel.type->id,
                .panel = panel.data + k * column_bytes,
                .prefetch = worth_prefetching(
                    lc_prefetch_at(prefetch, window * column_bytes, (k - first) * column_bytes),
                    panel.data + k * column_bytes, false, rows),
                .depth = lc_min(FLOAT_CHUNK, end - k),
                .x = m->floats + k * m->n_rows + rows.first * FLOAT_CHUNK,
                .n_rows = rows.count,
                .start = {k > 0 ? sums : NULL, LC_PANEL},
                .sums = {sums, LC_PANEL},
            });
    }
}

void lc_multiply_panel(const lc_multiplier *m, lc_panel panel, const void *next, lc_row_range rows,
                       float *sums) {
    lc_format format = panel.type->format;
    if (format.scaling == LC_FLOATS) {
        multiply_floats(m, panel, next, rows, sums);
        return;
    }
    bool opaque = format.scaling == LC_OPAQUE;
    if (opaque) m->kernels->widen(panel.type, panel.data, m->depth, m->wide);
    const uint8_t *codes = opaque ? m->wide : panel.data;
    int distance = atomic_load_explicit(&lc_cpu_prefetch.distance, memory_order_relaxed);
    if (distance && rows.count == 1) next = (const void *)((uintptr_t)codes + distance);
    int64_t n_blocks = m->depth / LC_BLOCK;
    m->kernels->multiply_codes(&(lc_code_product){
        .type = opaque ? LC_TYPE_WIDE : panel.type->id,
        .panel = codes,
        .prefetch =
            worth_prefetching(lc_prefetch_at(next, lc_row_bytes(format, m->depth) * LC_PANEL, 0),
                              codes, opaque, rows),
        .n_blocks = n_blocks,
        .x = m->codes + rows.first * n_blocks,
        .n_tokens = rows.count,
        .sums = sums,
        .scratch = m->unpacked,
    });
}
