// The scalar kernel set, which is the reference for the others. Every float operation here, and its
// order, is part of the definition.
#include "backends/cpu/kernels/kernels.h"
#include "base/numbers.h"

static void quantize(const float *x, int64_t n_blocks, lc_q8_block *out) {
    for (int64_t b = 0; b < n_blocks; b++, x += LC_BLOCK, out++) {
        float scale = lc_quantize_int8(x, LC_BLOCK, out->codes);
        int sums[2] = {0, 0};
        for (int i = 0; i < LC_BLOCK; i++) sums[i / 16] += out->codes[i];
        lc_set_offsets(out, scale, sums[0], sums[1]);
    }
}

// Adds to `sum` the dot product of one row's unit with a token's blocks. Codes are scaled up to 8
// bits, and their scales down to match, so that the token's offset serves every type.
static float add_unit(lc_format format, const lc_unit *w, const lc_q8_block *x, float sum) {
    int groups = lc_block_groups(format), length = LC_BLOCK / groups;
    int to_8_bits = 1 << (8 - lc_code_bits(format));
    for (int g = 0; g < lc_unit_length(format) / length; g++) {
        const lc_q8_block *block = x + g / groups;
        int dot = 0;
        for (int i = 0; i < length; i++)
            dot += w->codes[g * length + i] * block->codes[g % groups * length + i];
        float wide_dot = dot * to_8_bits, scale = w->scales[g] / to_8_bits;
        float offset = groups == 1 ? block->offset : block->half_offsets[g % groups];
        if (lc_has_mins(format)) {
            sum = fmaf(wide_dot * block->scale, scale, sum);
            sum = fmaf(offset, w->mins[g] / 128, sum);
        } else {
            sum = fmaf(fmaf(wide_dot, block->scale, offset), scale, sum);
        }
    }
    return sum;
}

static lc_format format_of(int type) {
    return type == LC_TYPE_WIDE ? LC_WIDE : lc_type_find(type)->format;
}

static void multiply_codes(const lc_code_product *p) {
    lc_format format = format_of(p->type);
    memset(p->sums, 0, p->n_tokens * LC_PANEL * sizeof(float));
    for (int64_t b = 0; b < p->n_blocks; b += lc_unit_length(format) / LC_BLOCK)
        for (int row = 0; row < LC_PANEL; row++) {
            lc_unit unit;
            lc_unpack_unit(format, p->panel + lc_row_bytes(format, b * LC_BLOCK) * LC_PANEL, row,
                           &unit);
            for (int t = 0; t < p->n_tokens; t++) {
                float *sum = &p->sums[t * LC_PANEL + row];
                *sum = add_unit(format, &unit, p->x + t * p->n_blocks + b, *sum);
            }
        }
}

static float panel_at(const lc_float_product *p, int64_t k, int lane) {
    if (p->type >= 0) return lc_float_at(p->type, p->panel, k * LC_PANEL + lane);
    float scale = p->scales[p->type == LC_BYTE_KEYS ? k / LC_BLOCK * LC_PANEL + lane : k];
    return ((const int8_t *)p->panel)[k * LC_PANEL + lane] * scale;
}

static void multiply_floats(const lc_float_product *p) {
    for (int r = 0; r < LC_PANEL; r++) {
        float weights[LC_FLOAT_DEPTH];
        for (int64_t k = 0; k < p->depth; k++) weights[k] = panel_at(p, k, r);
        for (int t = 0; t < p->n_rows; t++) {
            float sum = p->start.data ? p->start.data[t * p->start.stride + r] : 0;
            for (int64_t k = 0; k < p->depth; k++)
                sum = fmaf(p->x[t * LC_FLOAT_DEPTH + k], weights[k], sum);
            if (p->addend.data) sum += p->addend.data[t * p->addend.stride + r];
            p->sums.data[t * p->sums.stride + r] = sum;
        }
    }
}

static float gelu(float x, const float *polynomial, int n_terms) {
    float square = x * x < LC_GELU_LIMIT ? x * x : LC_GELU_LIMIT, sum = polynomial[0];
    for (int i = 1; i < n_terms; i++) sum = fmaf(sum, square, polynomial[i]);
    return x / (1 + lc_exp(-(x * sum)));
}

static float activate(lc_activation f, float x) {
    switch (f) {
    case LC_SILU: return x / (1 + lc_exp(-x));
    case LC_GELU: return gelu(x, LC_GELU_POLYNOMIAL, LC_GELU_TERMS);
    case LC_GELU_TANH: return gelu(x, LC_GELU_TANH_POLYNOMIAL, 2);
    case LC_RELU: return x < 0 ? 0 : x;
    case LC_TANH: return 1 - 2 / (1 + lc_exp(x + x));
    case LC_SIGMOID: return 1 / (1 + lc_exp(-x));
    case LC_RELU_SQUARED: return x < 0 ? 0 : x * x;
    default: return x;
    }
}

static float apply(lc_mapping f, float a, float b) {
    a = activate(f.activation, a);
    return f.combination == LC_ADD ? a + b : f.combination == LC_MUL ? a * b : a;
}

static void map(lc_mapping f, lc_rows_view out, lc_rows_view a, lc_rows_view b, int64_t rows,
                int64_t cols) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t i = 0; i < cols; i++)
            out.data[r * out.stride + i] =
                apply(f, a.data[r * a.stride + i], b.data[r * b.stride + i]);
}

static float dot(const float *x, const float *y, int64_t count) {
    float lanes[LC_SUM_LANES] = {0};
    for (int64_t i = 0; i < count; i++)
        lanes[i % LC_SUM_LANES] = fmaf(x[i], y[i], lanes[i % LC_SUM_LANES]);
    return lc_reduce_lanes(lanes, LC_SUM_LANES);
}

static void rms_norm(const float *x, const float *weight, int64_t count, float epsilon,
                     float *out) {
    float scale = 1 / sqrtf(dot(x, x, count) / count + epsilon);
    for (int64_t i = 0; i < count; i++) out[i] = x[i] * scale * weight[i];
}

static void center(const float *x, int64_t count, float *out) {
    float lanes[LC_SUM_LANES] = {0};
    for (int64_t i = 0; i < count; i++) lanes[i % LC_SUM_LANES] += x[i];
    float mean = lc_reduce_lanes(lanes, LC_SUM_LANES) / count;
    for (int64_t i = 0; i < count; i++) out[i] = x[i] - mean;
}

static float maximum(const float *x, int64_t count) {
    float largest = -INFINITY;
    for (int64_t i = 0; i < count; i++)
        if (x[i] > largest) largest = x[i];
    return largest;
}

static float exponentials(const float *x, int64_t count, float shift, float scale, float *out) {
    float lanes[LC_SUM_LANES] = {0};
    for (int64_t i = 0; i < count; i++)
        lanes[i % LC_SUM_LANES] += out[i] = lc_exp((x[i] - shift) * scale);
    return lc_reduce_lanes(lanes, LC_SUM_LANES);
}

static void axpby(float *x, float x_weight, const float *y, float y_weight, int64_t count) {
    for (int64_t i = 0; i < count; i++) x[i] = fmaf(x[i], x_weight, y[i] * y_weight);
}

static void to_f16(const float *x, int64_t count, uint16_t *out) {
    for (int64_t i = 0; i < count; i++) out[i] = lc_to_f16(x[i]);
}

static void widen(const lc_type *type, const uint8_t *panel, int64_t cols, uint8_t *wide) {
    lc_widen_panel(type, panel, cols, wide);
}

static void dequantize(int type, const uint8_t *panel, int64_t first, int count, float *out) {
    lc_format format = format_of(type);
    int length = lc_unit_length(format);
    for (int64_t start = first - first % length; start < first + count; start += length)
        for (int lane = 0; lane < LC_PANEL; lane++) {
            float unit[LC_MAX_UNIT];
            if (format.scaling == LC_FLOATS)
                unit[0] = lc_float_at(type, panel, start * LC_PANEL + lane);
            else
                lc_dequantize_lane(format, panel + lc_row_bytes(format, start) * LC_PANEL, lane,
                                   length, unit);
            for (int64_t k = lc_max(start, first); k < lc_min(start + length, first + count); k++)
                out[(k - first) * LC_PANEL + lane] = unit[k - start];
        }
}

static void transpose(lc_rows_view out, lc_rows_view x, int rows, int cols) {
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < cols; c++) out.data[c * out.stride + r] = x.data[r * x.stride + c];
}

static void convolve(const float *const *inputs, const float *taps, int n_taps, const float *bias,
                     int count, float *out) {
    for (int i = 0; i < count; i++) {
        out[i] = bias[i];
        for (int k = 0; k < n_taps; k++)
            out[i] = fmaf(inputs[k][i], taps[(i / LC_PANEL * n_taps + k) * LC_PANEL + i % LC_PANEL],
                          out[i]);
    }
}

// Runs one token through one column of the state, which is read from `from`.
static float recur_column(const lc_recurrence *r, int t, int column, const float *from) {
    const float *key = r->keys.data + t * r->keys.stride;
    const float *query = r->queries.data + t * r->queries.stride;
    float value = r->values.data[t * r->values.stride + column], recalled = 0, out = 0;
    if (r->corrects) {
        for (int k = 0; k < r->depth; k++)
            recalled = fmaf(from[k * r->width + column], key[k], recalled);
        value -= recalled * r->decays[t];
    }
    for (int k = 0, at = column; k < r->depth; k++, at += r->width) {
        r->to[at] = fmaf(key[k], value * r->rates[t], from[at] * r->decays[t]);
        out = fmaf(r->to[at], query[k], out);
    }
    return out;
}

static void recur(const lc_recurrence *r) {
    for (int t = 0; t < r->n_tokens; t++)
        for (int column = 0; column < r->width; column++)
            r->out.data[t * r->out.stride + column] =
                recur_column(r, t, column, t ? r->to : r->from);
}

const lc_kernels lc_scalar_kernels = LC_KERNELS("scalar", 1);
