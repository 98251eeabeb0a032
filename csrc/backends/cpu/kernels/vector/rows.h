// Kernels that walk along a row, written over an instruction set's vector operations.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "base/numbers.h"

enum { SUM_VECTORS = LC_SUM_LANES / LANES };

// Loads the first `count` lanes (perhaps none, perhaps all) from memory, and sets the rest to
// `filler`.
LC_INLINE vf load_some(const float *x, int64_t count, float filler) {
    if (count >= LANES) return vf_load(x);
    return vf_load_first(x, lc_max(count, 0), vf_set(filler));
}

LC_INLINE void store_some(float *out, int64_t count, vf value) {
    if (count >= LANES) vf_store(out, value);
    else vf_store_first(out, lc_max(count, 0), value);
}

// Adds up sums[SUM_VECTORS] in the order of lc_reduce_lanes, taking the first steps on whole
// vectors.
LC_INLINE float reduce_lanes(vf *sums) {
    for_unrolled (int width = SUM_VECTORS / 2; width > 0; width /= 2)
        for_unrolled (int v = 0; v < width; v++) sums[v] = vf_add(sums[v], sums[v + width]);
    float lanes[LANES];
    vf_store(lanes, sums[0]);
    return lc_reduce_lanes(lanes, LANES);
}

LC_INLINE vf vf_exp(vf x) {
    vf bounded = vf_max(vf_set(LC_EXP_MIN), vf_min(vf_set(LC_EXP_MAX), x));
    vf rounded = vf_fma(bounded, vf_set(LC_LOG2_E), vf_set(LC_ROUNDER));
    vf n = vf_sub(rounded, vf_set(LC_ROUNDER));
    vf r = vf_fma(n, vf_set(-LC_LN2_LOW), vf_fma(n, vf_set(-LC_LN2_HIGH), bounded));
    vf sum = vf_set(LC_EXP_POLYNOMIAL[0]);
    for_unrolled (int i = 1; i < LC_EXP_TERMS; i++)
        sum = vf_fma(sum, r, vf_set(LC_EXP_POLYNOMIAL[i]));
    vf power = vf_from_bits(vi_shift_left(vi_add(vf_bits(rounded), vi_set(127)), 23));
    return vf_zero_if_less(vf_mul(sum, power), x, vf_set(LC_EXP_MIN));
}

// Returns x * sigmoid(z).
LC_INLINE vf vf_gate(vf x, vf z) {
    return vf_div(x, vf_add(vf_set(1), vf_exp(vf_sub(vf_set(0), z))));
}

LC_INLINE vf vf_gelu(vf x, const float *polynomial, int n_terms) {
    vf square = vf_min(vf_mul(x, x), vf_set(LC_GELU_LIMIT)), sum = vf_set(polynomial[0]);
    for_unrolled (int i = 1; i < n_terms; i++) sum = vf_fma(sum, square, vf_set(polynomial[i]));
    return vf_gate(x, vf_mul(x, sum));
}

LC_INLINE vf activate(lc_activation f, vf x) {
    switch (f) {
    case LC_SILU: return vf_gate(x, x);
    case LC_GELU: return vf_gelu(x, LC_GELU_POLYNOMIAL, LC_GELU_TERMS);
    case LC_GELU_TANH: return vf_gelu(x, LC_GELU_TANH_POLYNOMIAL, 2);
    case LC_RELU: return vf_zero_if_less(x, x, vf_set(0));
    case LC_TANH:
        return vf_sub(vf_set(1), vf_div(vf_set(2), vf_add(vf_set(1), vf_exp(vf_add(x, x)))));
    case LC_SIGMOID: return vf_gate(vf_set(1), x);
    case LC_RELU_SQUARED: return vf_zero_if_less(vf_mul(x, x), x, vf_set(0));
    default: return x;
    }
}

LC_INLINE vf apply(lc_mapping f, vf a, vf b) {
    a = activate(f.activation, a);
    return f.combination == LC_ADD ? vf_add(a, b) : f.combination == LC_MUL ? vf_mul(a, b) : a;
}

LC_INLINE void map_with(lc_mapping f, lc_rows_view out, lc_rows_view a, lc_rows_view b,
                        int64_t rows, int64_t cols) {
    for (int64_t r = 0; r < rows; r++) {
        const float *first = a.data + r * a.stride, *second = b.data + r * b.stride;
        float *result = out.data + r * out.stride;
        int64_t i = 0;
        for (; i + LANES <= cols; i += LANES)
            vf_store(result + i, apply(f, vf_load(first + i), vf_load(second + i)));
        if (i < cols)
            store_some(
                result + i, cols - i,
                apply(f, load_some(first + i, cols - i, 0), load_some(second + i, cols - i, 0)));
    }
}

static void map(lc_mapping f, lc_rows_view out, lc_rows_view a, lc_rows_view b, int64_t rows,
                int64_t cols) {
#define MAP_WITH(activation)                                                                       \
    case activation:                                                                               \
        map_with((lc_mapping){activation, f.combination}, out, a, b, rows, cols);                  \
        break;
    switch (f.activation) {
        MAP_WITH(LC_IDENTITY)
        MAP_WITH(LC_SILU)
        MAP_WITH(LC_GELU)
        MAP_WITH(LC_GELU_TANH)
        MAP_WITH(LC_RELU)
        MAP_WITH(LC_TANH)
        MAP_WITH(LC_SIGMOID)
        MAP_WITH(LC_RELU_SQUARED)
    }
}

static float dot(const float *x, const float *y, int64_t count) {
    vf sums[SUM_VECTORS];
    for_unrolled (int v = 0; v < SUM_VECTORS; v++) sums[v] = vf_set(0);
    for (int64_t i = 0; i < count; i += LC_SUM_LANES)
        for_unrolled (int v = 0; v < SUM_VECTORS; v++) {
            int64_t at = i + v * LANES;
            // Past the end the product is -0, which leaves any sum as it is.
            sums[v] = vf_fma(load_some(x + at, count - at, -0.f), load_some(y + at, count - at, 0),
                             sums[v]);
        }
    return reduce_lanes(sums);
}

static void rms_norm(const float *x, const float *weight, int64_t count, float epsilon,
                     float *out) {
    vf scale = vf_set(1 / sqrtf(dot(x, x, count) / count + epsilon));
    for (int64_t i = 0; i < count; i += LANES)
        store_some(out + i, count - i,
                   vf_mul(vf_mul(load_some(x + i, count - i, 0), scale),
                          load_some(weight + i, count - i, 0)));
}

static void center(const float *x, int64_t count, float *out) {
    vf sums[SUM_VECTORS];
    for_unrolled (int v = 0; v < SUM_VECTORS; v++) sums[v] = vf_set(0);
    for (int64_t i = 0; i < count; i += LC_SUM_LANES)
        for_unrolled (int v = 0; v < SUM_VECTORS; v++)
            sums[v] = vf_add(sums[v], load_some(x + i + v * LANES, count - i - v * LANES, 0));
    vf mean = vf_set(reduce_lanes(sums) / count);
    for (int64_t i = 0; i < count; i += LANES)
        store_some(out + i, count - i, vf_sub(load_some(x + i, count - i, 0), mean));
}

static float maximum(const float *x, int64_t count) {
    vf even = vf_set(-INFINITY), odd = even;
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        even = vf_max(vf_load(x + i), even);
        odd = vf_max(vf_load(x + i + LANES), odd);
    }
    for (; i < count; i += LANES) even = vf_max(load_some(x + i, count - i, -INFINITY), even);
    return vf_largest(vf_max(even, odd));
}

LC_INLINE void add_exponentials(const float *x, int64_t count, float shift, float scale, float *out,
                                vf *sums) {
    for_unrolled (int v = 0; v < SUM_VECTORS; v++) {
        if (v * LANES >= count) return;
        vf part = load_some(x + v * LANES, count - v * LANES, -INFINITY);
        part = vf_exp(vf_mul(vf_sub(part, vf_set(shift)), vf_set(scale)));
        store_some(out + v * LANES, count - v * LANES, part);
        sums[v] = vf_add(sums[v], part);
    }
}

static float exponentials(const float *x, int64_t count, float shift, float scale, float *out) {
    vf sums[SUM_VECTORS];
    for_unrolled (int v = 0; v < SUM_VECTORS; v++) sums[v] = vf_set(0);
    int64_t i = 0;
    for (; i + LC_SUM_LANES <= count; i += LC_SUM_LANES)
        add_exponentials(x + i, LC_SUM_LANES, shift, scale, out + i, sums);
    add_exponentials(x + i, count - i, shift, scale, out + i, sums);
    return reduce_lanes(sums);
}

static void axpby(float *x, float x_weight, const float *y, float y_weight, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_some(x + i, count - i,
                   vf_fma(load_some(x + i, count - i, 0), vf_set(x_weight),
                          vf_mul(load_some(y + i, count - i, 0), vf_set(y_weight))));
}

static void to_f16(const float *x, int64_t count, uint16_t *out) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) vf_store_f16(out + i, vf_load(x + i));
    for (; i < count; i++) out[i] = lc_to_f16(x[i]);
}
