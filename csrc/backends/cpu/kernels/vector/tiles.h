// Making tiles of floats for training's products: dequantising, and transposing.
#pragma once

#include "backends/cpu/kernels/vector/code_product.h"

// Unpacks one quad of codes to the top of their bytes, which is what read_factors scales for.
LC_INLINE vi eight_bit_codes(lc_format f, const uint8_t *planes, int quad, int vector) {
    if (f.bits == 8) return load_plane(planes, quad, vector);
    const int low = lc_low_bits(f.bits), extra = f.bits - low, lowest = 8 - lc_code_bits(f);
    vi codes = move_bits(load_plane(planes, quad % low, vector), quad / low * low, low,
                         f.nonlinear ? 0 : lowest);
    if (f.nonlinear) return vi_look_up(level_table(f, lowest), codes);
    if (extra == 0) return codes;
    vi high = load_plane(planes, low + quad * extra / 8, vector);
    return vi_or(codes, move_bits(high, quad * extra % 8, extra, lowest + low));
}

LC_INLINE void dequantize_block(lc_format f, const uint8_t *planes, const block_factors *factors,
                                float *out) {
    for_rolled (int v = 0; v < PANEL_VECTORS; v++)
        for_unrolled (int q = 0; q < LC_QUADS; q++) {
            const int g = q * lc_block_groups(f) / LC_QUADS;
            vi codes = eight_bit_codes(f, planes, q, v);
            for_unrolled (int j = 0; j < 4; j++) {
                vf code = vi_to_float(field_of(codes, 8 * j, 8)), scale = factors->scales[g][v];
                vf_store(out + (4 * q + j) * LC_PANEL + v * LANES,
                         lc_has_mins(f)
                             ? vf_sub(vf_mul(scale, code), vf_mul(factors->mins[g][v], vf_set(128)))
                             : vf_mul(scale, vf_sub(code, vf_set(128))));
            }
        }
}

LC_INLINE void dequantize_of(lc_format f, const uint8_t *panel, int64_t first, int count,
                             float *out) {
    block_factors factors[UNIT_BLOCKS];
    for_rolled (int done = 0; done < count; done += LC_BLOCK) {
        const uint8_t *unit = panel + lc_row_bytes(f, first + done) * LC_PANEL;
        int b = (first + done) % lc_unit_length(f) / LC_BLOCK;
        if (done == 0 || b == 0) read_factors(f, unit, factors);
        dequantize_block(f, unit + lc_header_bytes(f) * LC_PANEL + b * f.bits * PLANE, &factors[b],
                         out + done * LC_PANEL);
    }
}

LC_INLINE void widen_floats(int type, const uint8_t *panel, int64_t first, int count, float *out) {
    for (int k = 0; k < count; k++)
        for_unrolled (int v = 0; v < PANEL_VECTORS; v++)
            vf_store(out + k * LC_PANEL + v * LANES,
                     load_weights(type, (const char *)panel + (first + k) * column_bytes(type),
                                  NULL, 0, v));
}

static void dequantize(int type, const uint8_t *panel, int64_t first, int count, float *out) {
#define DEQUANTIZE(name, number, bits, scaling, nonlinear)                                         \
    case number:                                                                                   \
        dequantize_of(LC_FORMAT(bits, scaling, nonlinear), panel, first, count, out);              \
        break;
    switch (type) {
        LC_TUNED_TYPES(DEQUANTIZE)
    case LC_TYPE_WIDE: dequantize_of(LC_WIDE, panel, first, count, out); break;
    case LC_F32: widen_floats(LC_F32, panel, first, count, out); break;
    case LC_F16: widen_floats(LC_F16, panel, first, count, out); break;
    case LC_BF16: widen_floats(LC_BF16, panel, first, count, out); break;
    }
}

static void transpose(lc_rows_view out, lc_rows_view x, int rows, int cols) {
    const int whole_rows = rows / SQUARE * SQUARE, whole_cols = cols / SQUARE * SQUARE;
    for (int r = 0; r < whole_rows; r += SQUARE)
        for (int c = 0; c < whole_cols; c += SQUARE)
            transpose_square(out.data + c * out.stride + r, out.stride, x.data + r * x.stride + c,
                             x.stride);
    for (int r = 0; r < rows; r++)
        for (int c = r < whole_rows ? whole_cols : 0; c < cols; c++)
            out.data[c * out.stride + r] = x.data[r * x.stride + c];
}
