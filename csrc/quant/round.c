// Quantising floats to Q4_K, Q5_K and Q6_K.
//
// Each group tries a range of step sizes, fits its scale to the codes of each by weighted least
// squares, and keeps the best. The ranges and weights are those of llama-quantize, so that files
// of one name have one quality. A unit's groups are worked on side by side, as vector lanes.
#include "base/numbers.h"
#include "quant/types.h"

enum { BLOCKS = LC_MAX_UNIT / LC_BLOCK, HALF = LC_BLOCK / 2, HALVES = 2 * BLOCKS };

// Rounds to the nearest integer and clamps it to [low, high]. NaN gives `low`.
LC_INLINE float nearest(float x, float low, float high) {
    x = (x + LC_ROUNDER) - LC_ROUNDER;
    x = x > low ? x : low;
    return x < high ? x : high;
}

// Stores a value as float16, and returns what it rounded to.
static float put_half(uint8_t *at, float value) {
    uint16_t bits = lc_to_f16(value);
    memcpy(at, &bits, sizeof bits);
    return lc_from_f16(bits);
}

// ---- With mins: a value is scale * code + base, with base <= 0 ----

// The blocks of one unit, transposed so that a block is a vector lane.
typedef struct {
    float x[LC_BLOCK][BLOCKS], weight[LC_BLOCK][BLOCKS], code[LC_BLOCK][BLOCKS];
    float total_weight[BLOCKS], total_x[BLOCKS], largest[BLOCKS];
} blocks;

// A scale and a base for each block, and the weighted squared error that they leave.
typedef struct {
    float scale[BLOCKS], base[BLOCKS], error[BLOCKS];
} line_fits;

static void load_blocks(const float *x, blocks *u, line_fits *start) {
    for (int b = 0; b < BLOCKS; b++, x += LC_BLOCK) {
        float squares = 0;
        u->total_weight[b] = u->total_x[b] = start->base[b] = 0;
        u->largest[b] = x[0];
        for (int i = 0; i < LC_BLOCK; i++) squares += x[i] * x[i];
        for (int i = 0; i < LC_BLOCK; i++) {
            u->x[i][b] = x[i];
            u->total_weight[b] += u->weight[i][b] = sqrtf(squares / LC_BLOCK) + fabsf(x[i]);
            u->total_x[b] += u->weight[i][b] * x[i];
            if (x[i] > u->largest[b]) u->largest[b] = x[i];
            if (x[i] < start->base[b]) start->base[b] = x[i];
        }
    }
}

// Quantises each block by dividing its range into `steps` steps, and writes the step sizes to
// step[BLOCKS].
static void choose_codes(blocks *restrict u, const float *restrict base, float steps, float top,
                         float *restrict step) {
    float inverse[BLOCKS];
    for (int b = 0; b < BLOCKS; b++) step[b] = 1 / (inverse[b] = steps / (u->largest[b] - base[b]));
    for (int i = 0; i < LC_BLOCK; i++)
        for (int b = 0; b < BLOCKS; b++)
            u->code[i][b] = nearest(inverse[b] * (u->x[i][b] - base[b]), 0, top);
}

static void measure_error(const blocks *restrict u, line_fits *restrict fit) {
    memset(fit->error, 0, sizeof fit->error);
    for (int i = 0; i < LC_BLOCK; i++)
        for (int b = 0; b < BLOCKS; b++) {
            float residual = fit->scale[b] * u->code[i][b] + fit->base[b] - u->x[i][b];
            fit->error[b] += u->weight[i][b] * (residual * residual);
        }
}

static void fit_least_squares(const blocks *restrict u, line_fits *restrict fit) {
    float codes[BLOCKS] = {0}, squares[BLOCKS] = {0}, products[BLOCKS] = {0};
    for (int i = 0; i < LC_BLOCK; i++)
        for (int b = 0; b < BLOCKS; b++) {
            float weighted = u->weight[i][b] * u->code[i][b];
            codes[b] += weighted;
            squares[b] += weighted * u->code[i][b];
            products[b] += weighted * u->x[i][b];
        }
    for (int b = 0; b < BLOCKS; b++) {
        float determinant = u->total_weight[b] * squares[b] - codes[b] * codes[b];
        if (!(determinant > 0)) determinant = NAN;
        fit->scale[b] = (u->total_weight[b] * products[b] - u->total_x[b] * codes[b]) / determinant;
        fit->base[b] = (squares[b] * u->total_x[b] - codes[b] * products[b]) / determinant;
        if (fit->base[b] > 0) fit->base[b] = 0, fit->scale[b] = products[b] / squares[b];
    }
}

static void search_fits(const float *x, int bits, line_fits *best) {
    const float top = (1 << bits) - 1, fewest = bits == 4 ? -1 : -0.5f;
    blocks u;
    load_blocks(x, &u, best);
    choose_codes(&u, best->base, top, top, best->scale);
    measure_error(&u, best);
    for (int attempt = 0; attempt <= (bits == 4 ? 20 : 15); attempt++) {
        line_fits fit;
        choose_codes(&u, best->base, fewest + 0.1f * attempt + top, top, fit.scale);
        fit_least_squares(&u, &fit);
        measure_error(&u, &fit);
        for (int b = 0; b < BLOCKS; b++) {
            if (!(fit.error[b] < best->error[b])) continue;
            best->scale[b] = fit.scale[b];
            best->base[b] = fit.base[b];
            best->error[b] = fit.error[b];
        }
    }
}

// Stores the scales (part 0) or the mins (part 1) in six bits each, and replaces `values` by what
// they rounded to.
static void put_six_bits(float *values, int part, uint8_t *block) {
    float largest = 0;
    for (int b = 0; b < BLOCKS; b++) largest = values[b] > largest ? values[b] : largest;
    float factor = put_half(block + 2 * part, largest / 63), inverse = largest ? 63 / largest : 0;
    for (int b = 0; b < BLOCKS; b++) {
        int six = nearest(inverse * values[b], 0, 63);
        block[4 + 4 * part + b % 4] |= b < 4 ? six : six >> 4 << 6;
        if (b >= 4) block[8 + b] |= (six & 15) << 4 * part;
        values[b] = factor * six;
    }
}

static void round_with_mins(const float *x, int bits, uint8_t *block) {
    line_fits best;
    float mins[BLOCKS];
    search_fits(x, bits, &best);
    for (int b = 0; b < BLOCKS; b++) mins[b] = -best.base[b];
    put_six_bits(best.scale, 0, block);
    put_six_bits(mins, 1, block);
    uint8_t *nibbles = block + (bits == 4 ? 16 : 48);
    for (int b = 0; b < BLOCKS; b++)
        for (int i = 0; i < LC_BLOCK; i++) {
            int code = nearest((x[b * LC_BLOCK + i] + mins[b]) / best.scale[b], 0, (1 << bits) - 1);
            nibbles[b / 2 * 32 + i] |= (code & 15) << b % 2 * 4;
            if (bits == 5) block[16 + i] |= code >> 4 << b;
        }
}

// ---- Q6_K: a value is scale * code, with codes from -32 to 31 ----

static float signed_absmax(const float *x, int count) {
    float found = 0;
    for (int i = 0; i < count; i++) found = fabsf(x[i]) > fabsf(found) ? x[i] : found;
    return found;
}

static void search_scales(const float *values, float *scales) {
    float x[HALF][HALVES], extremes[HALVES], explained[HALVES] = {0};
    for (int g = 0; g < HALVES; g++) {
        for (int i = 0; i < HALF; i++) x[i][g] = values[g * HALF + i];
        extremes[g] = signed_absmax(values + g * HALF, HALF);
        scales[g] = 0;
    }
    for (int attempt = -9; attempt <= 9; attempt++) {
        float inverse[HALVES], products[HALVES] = {0}, squares[HALVES] = {0};
        for (int g = 0; g < HALVES; g++) inverse[g] = -(32 + 0.1f * attempt) / extremes[g];
        for (int i = 0; i < HALF; i++)
            for (int g = 0; g < HALVES; g++) {
                float code = nearest(inverse[g] * x[i][g], -32, 31), weight = x[i][g] * x[i][g];
                products[g] += weight * x[i][g] * code;
                squares[g] += weight * code * code;
            }
        for (int g = 0; g < HALVES; g++) {
            float scale = products[g] / squares[g];
            if (scale * products[g] > explained[g])
                explained[g] = (scales[g] = scale) * products[g];
        }
    }
}

static void round_q6_k(const float *x, uint8_t *block) {
    float scales[HALVES];
    search_scales(x, scales);
    float inverse = -128 / signed_absmax(scales, HALVES),
          factor = put_half(block + 208, 1 / inverse);
    for (int g = 0; g < HALVES; g++) {
        int scale = nearest(inverse * scales[g], -128, 127), b = g / 2;
        block[192 + g] = scale;
        for (int i = g % 2 * HALF; i < (g % 2 + 1) * HALF; i++) {
            int code = 32 + nearest(x[b * LC_BLOCK + i] / (factor * scale), -32, 31);
            block[b / 4 * 64 + b % 2 * 32 + i] |= (code & 15) << b % 4 / 2 * 4;
            block[128 + b / 4 * 32 + i] |= code >> 4 << b % 4 * 2;
        }
    }
}

lc_status lc_round_to_type(int id, lc_span values, lc_span out) {
    if (id != LC_TYPE_Q4_K && id != LC_TYPE_Q5_K && id != LC_TYPE_Q6_K)
        return lc_fail(LC_UNSUPPORTED, "the engine does not round to tensor type %d", id);
    lc_format format = lc_type_find(id)->format;
    size_t count = values.size / sizeof(float);
    if (count % LC_MAX_UNIT || out.size != lc_row_bytes(format, count))
        return lc_fail(LC_BAD_ARGUMENT, "the values and the result do not have matching sizes");
    fenv_t callers = lc_default_float_modes();
    memset(out.data, 0, out.size);
    for (size_t at = 0; at < count; at += LC_MAX_UNIT) {
        const float *x = (const float *)values.data + at;
        uint8_t *block = (uint8_t *)out.data + lc_row_bytes(format, at);
        if (lc_has_mins(format)) round_with_mins(x, format.bits, block);
        else round_q6_k(x, block);
    }
    fesetenv(&callers);
    return LC_OK;
}
