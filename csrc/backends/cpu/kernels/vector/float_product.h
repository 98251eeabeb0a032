// Products with a panel of floats: unquantised weights, and attention's keys and values.
#pragma once

#include "backends/cpu/kernels/kernels.h"

enum { PANEL_VECTORS = LC_PANEL / LANES };
_Static_assert(LC_PANEL == LC_BLOCK, "a block's scales start at its first k");

LC_INLINE vf load_weights(int type, const char *at, const float *scales, int64_t k, int vector) {
    if (type == LC_BYTE_VALUES)
        return vf_mul(vf_load_bytes(at + vector * LANES), vf_set(scales[k]));
    if (type == LC_BYTE_KEYS)
        return vf_mul(vf_load_bytes(at + vector * LANES),
                      vf_load(scales + (k & -LC_BLOCK) + vector * LANES));
    if (type == LC_F32) return vf_load((const float *)at + vector * LANES);
    const uint16_t *halves = (const uint16_t *)at + vector * LANES;
    return type == LC_F16 ? vf_load_f16(halves)
                          : vf_from_bits(vi_shift_left(vi_load_halves(halves), 16));
}

LC_INLINE int column_bytes(int type) { return LC_PANEL * (type == LC_F32 ? 4 : type < 0 ? 1 : 2); }

// Accumulates one k, for `rows` rows of x against `vectors` vectors of the panel from
// `first_vector`.
LC_INLINE void float_step(int type, int rows, int vectors, const char *panel, const float *scales,
                          int64_t k, int first_vector, const float *x, vf sums[][PANEL_VECTORS]) {
    // The shorter side of the tile stays in registers, and the longer one streams past it.
    const bool by_row = rows >= vectors;
    vf weights[PANEL_VECTORS], values[FLOAT_TILE];
    for_unrolled (int i = 0; i < rows * vectors; i++) {
        const int r = by_row ? i / vectors : i % rows, v = by_row ? i % vectors : i / rows;
        // Without vf_in_order, GCC loads the weights again for each row.
        if (r == 0)
            weights[v] = vf_in_order(
                load_weights(type, panel + k * column_bytes(type), scales, k, first_vector + v));
        if (v == 0) values[r] = vf_set(x[r * LC_FLOAT_DEPTH + k]);
        sums[r][v] = vf_accumulate(values[r], weights[v], sums[r][v]);
    }
}

LC_INLINE void float_tile(int type, int rows, int vectors, const lc_float_product *p, pacer *f,
                          int first_row, int first_vector) {
    const float *x = p->x + first_row * LC_FLOAT_DEPTH, *scales = p->scales;
    vf sums[FLOAT_TILE][PANEL_VECTORS];
    // Sums with no start begin at a row of zeros, which saves the tile a branch.
    static const float ZEROS[LC_PANEL];
    const int64_t start_stride = p->start.data ? p->start.stride : 0;
    const float *start = (p->start.data ? p->start.data : ZEROS) + first_row * start_stride;
    for_unrolled (int r = 0; r < rows; r++, start += start_stride)
        for_unrolled (int v = 0; v < vectors; v++)
            sums[r][v] = vf_load(start + (first_vector + v) * LANES);

    const char *panel = p->panel;
    const int64_t depth = p->depth;
    // Only the kernels that large products spend their time in are worth their size unrolled.
    const bool unrolled = type >= 0 && (rows == FLOAT_TILE || rows == 1);
    int64_t k = 0;
    for_rolled (; k + LC_STREAMS <= depth; k += LC_STREAMS) {
        if (first_vector == 0) prefetch_share(f);
        if (rows == FLOAT_TILE && first_vector == 0)
            for_unrolled (size_t line = 0; line < rows * LC_STREAMS * sizeof *x; line += 64)
                lc_prefetch_line(x + rows * k, rows * LC_FLOAT_DEPTH * sizeof *x + line);
        if (unrolled) {
            for_unrolled (int i = 0; i < LC_STREAMS; i++)
                float_step(type, rows, vectors, panel, scales, k + i, first_vector, x, sums);
        } else {
            for_rolled (int i = 0; i < LC_STREAMS; i++)
                float_step(type, rows, vectors, panel, scales, k + i, first_vector, x, sums);
        }
    }
    for_rolled (; k < depth; k++)
        float_step(type, rows, vectors, panel, scales, k, first_vector, x, sums);
    if (p->addend.data) {
        const float *addend = p->addend.data + first_row * p->addend.stride;
        for_unrolled (int r = 0; r < rows; r++, addend += p->addend.stride)
            for_unrolled (int v = 0; v < vectors; v++)
                sums[r][v] = vf_add(sums[r][v], vf_load(addend + (first_vector + v) * LANES));
    }
    const int64_t stride = p->sums.stride;
    float *out = p->sums.data + first_row * stride;
    for_unrolled (int r = 0; r < rows; r++, out += stride)
        for_unrolled (int v = 0; v < vectors; v++)
            vf_store(out + (first_vector + v) * LANES, sums[r][v]);
}

LC_INLINE void float_rows(int type, int rows, const lc_float_product *p, pacer *f, int first_row) {
    // Few rows take the panel's whole width, to have enough independent sums.
    const int vectors = rows <= 3 ? PANEL_VECTORS : TILE_VECTORS;
    for_unrolled (int v = 0; v < PANEL_VECTORS; v += vectors)
        float_tile(type, rows, vectors, p, f, first_row, v);
}

LC_INLINE void float_tiles(int type, const lc_float_product *p, pacer f) {
    const int n_rows = p->n_rows;
    // Tiles of 7, 9, 10 and 11 rows would only make the library larger.
    for (int row = 0, rows; row < n_rows; row += rows) {
        rows = lc_min(n_rows - row, FLOAT_TILE);
        if (rows > 6 && rows < FLOAT_TILE && rows != 8) rows = 6;
#define TILE_OF(n)                                                                                 \
    if (n <= FLOAT_TILE && rows == n) float_rows(type, n, p, &f, row);
        TILE_OF(12)
        TILE_OF(8)
        TILE_OF(6)
        TILE_OF(5)
        TILE_OF(4)
        TILE_OF(3)
        TILE_OF(2)
        TILE_OF(1)
    }
}
_Static_assert(FLOAT_TILE <= 6 || FLOAT_TILE == 12, "every remainder needs a tile");

__attribute__((noinline)) static void f32_tiles(const lc_float_product *p, pacer f) {
    float_tiles(LC_F32, p, f);
}

// Tells whether to convert a 16-bit panel to float32 once, beforehand. Converting competes with
// multiplying, so this pays when many tiles would each repeat it.
LC_INLINE bool worth_converting(int type, int n_rows) {
    return (type == LC_F16 || type == LC_BF16) && n_rows >= (FLOAT_TILE <= 6 ? 4 : 6) * FLOAT_TILE;
}

LC_INLINE void convert_panel(int type, const char *from, int64_t depth, float *to) {
    for_rolled (int64_t k = 0; k < depth; k++, from += column_bytes(type))
        for_unrolled (int v = 0; v < PANEL_VECTORS; v++)
            vf_store(to + k * LC_PANEL + v * LANES, load_weights(type, from, NULL, k, v));
}

// Converts the panel and multiplies by that. It is not inlined, so that other products do not pay
// for its stack frame.
__attribute__((noinline)) static void converted_tiles(const lc_float_product *p, pacer f) {
    _Alignas(64) float panel[LC_FLOAT_DEPTH * LC_PANEL];
    if (p->type == LC_F16) convert_panel(LC_F16, p->panel, p->depth, panel);
    else convert_panel(LC_BF16, p->panel, p->depth, panel);
    lc_float_product converted = *p;
    converted.panel = panel;
    f32_tiles(&converted, f);
}

LC_INLINE void multiply_floats_of(int type, const lc_float_product *p) {
    const int n_rows = p->n_rows, bytes = column_bytes(type);
    pacer f = {p->prefetch, n_rows <= FLOAT_TILE ? bytes : lc_ceil_div(bytes, n_rows / FLOAT_TILE),
               0};
    if (!p->prefetch.start) f.share = 0;
    if (type == LC_F32) f32_tiles(p, f);
    else if (worth_converting(type, n_rows)) converted_tiles(p, f);
    else float_tiles(type, p, f);
}

static void multiply_floats(const lc_float_product *p) {
    switch (p->type) {
    case LC_F32: multiply_floats_of(LC_F32, p); break;
    case LC_F16: multiply_floats_of(LC_F16, p); break;
    case LC_BF16: multiply_floats_of(LC_BF16, p); break;
    case LC_BYTE_KEYS: multiply_floats_of(LC_BYTE_KEYS, p); break;
    case LC_BYTE_VALUES: multiply_floats_of(LC_BYTE_VALUES, p); break;
    }
}
