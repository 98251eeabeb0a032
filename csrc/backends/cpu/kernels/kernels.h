// The arithmetic of the CPU backend. kernels/scalar/ states each formula, and every other set gives
// the same bits. Kernels keep no state and know nothing of threads.
#pragma once

#include "base/numbers.h"
#include "quant/types.h"

// Sums over a row go to this many lanes in turn, which lc_fold_lanes then adds up.
enum { LC_SUM_LANES = 16 };

LC_INLINE float lc_fold_lanes(float *lanes, int count) {
#pragma GCC unroll 4
    for (int width = count / 2; width > 0; width /= 2)
        for (int i = 0; i < width; i++) lanes[i] += lanes[i + width];
    return lanes[0];
}

// LC_BLOCK activations of one token, as scale * code. Products take a weight's code as if it had 8
// bits and its zero at 128, so that one offset, -128 * scale * sum(codes), corrects for every type.
typedef struct {
    int8_t codes[LC_BLOCK];
    float scale, offset, half_offsets[2];
} lc_activations;

// Given the sums of the codes in each half of the block.
LC_INLINE void lc_set_offsets(lc_activations *block, float scale, int first, int second) {
    block->scale = scale;
    block->offset = scale * (-128 * (first + second));
    block->half_offsets[0] = scale * (-128 * first);
    block->half_offsets[1] = scale * (-128 * second);
}

// The most tokens in one call of multiply_codes, and the working memory that it may use.
enum { LC_TOKEN_PANEL = 132, LC_UNPACK_SCRATCH = 28 << 10 };

// The memory that a later product will read, which this one fetches as it works: as many bytes as
// it reads itself, LC_STREAMS lines at a time. With no start, there is none.
enum { LC_STREAMS = 8 };
typedef struct {
    const void *start;
    int spacing, pace; // between those lines; and how far `start` moves for a byte of each stream
} lc_prefetch;

// How this processor reads memory fastest. lc_kernels_select sets it, and no result depends on it.
typedef struct {
    // An Intel core reads a third faster from LC_STREAMS places at once, an AMD one a fifth slower.
    atomic_bool in_order;
    // Zen 4 streams the weights for one token faster when left to its own prefetcher.
    atomic_bool unaided;
} lc_read_habits;
extern lc_read_habits lc_reads;

// The rest of `size` bytes, of which earlier products fetched `done`.
LC_INLINE lc_prefetch lc_prefetch_at(const void *start, int64_t size, int64_t done) {
    bool in_order = atomic_load_explicit(&lc_reads.in_order, memory_order_relaxed);
    int pace = in_order ? LC_STREAMS : 1;
    return (lc_prefetch){(const void *)((uintptr_t)start + done * pace / LC_STREAMS),
                         in_order ? 64 : size / LC_STREAMS, pace};
}

// sums[t][r] = row r of `panel` times token t, with sums[] LC_PANEL wide.
typedef struct {
    int type;
    const uint8_t *panel;
    lc_prefetch prefetch;
    int64_t n_blocks;
    const lc_activations *x; // [token / token_tile][block][token % token_tile]
    int n_tokens;
    float *sums;
    void *scratch;
} lc_code_product;

// Panels of signed bytes, each multiplied by its scale before use. Keys have LC_PANEL scales, one a
// lane, for each LC_BLOCK values of k. Values have one scale for each k.
enum { LC_BYTE_KEYS = -1, LC_BYTE_VALUES = -2 };

// The greatest depth of one product. It is also the stride of x, which as a constant saves the
// kernel a register for each row.
enum { LC_FLOAT_DEPTH = 128 };

// Rows that are `stride` floats apart. A stride of 0 repeats one row.
typedef struct {
    float *data;
    int64_t stride;
} lc_rows_view;

// sums[t][r] = start[t][r], plus each x[t][k] * panel[k][r] in order of k, plus addend[t][r], for
// LC_PANEL values of r. Either of those two may have no data.
typedef struct {
    int type;
    const void *panel;
    const float *scales;
    lc_prefetch prefetch;
    int64_t depth;
    const float *x; // [n_rows][LC_FLOAT_DEPTH]
    int n_rows;
    lc_rows_view start, addend, sums;
} lc_float_product;

// combination(activation(a), b)
typedef enum { LC_ALONE, LC_ADD, LC_MUL } lc_combination;
typedef struct {
    lc_activation activation;
    lc_combination combination;
} lc_mapping;

typedef struct {
    const char *name;
    int token_tile;
    // Successive blocks go to out[0], out[token_tile], and so on.
    void (*quantize)(const float *x, int64_t n_blocks, lc_activations *out);
    void (*multiply_codes)(const lc_code_product *product);
    void (*multiply_floats)(const lc_float_product *product);
    // out = f(a, b), element by element. For a mapping of one argument, pass a as b.
    void (*map)(lc_mapping f, lc_rows_view out, lc_rows_view a, lc_rows_view b, int64_t rows,
                int64_t cols);
    void (*rms_norm)(const float *x, const float *weight, int64_t count, float epsilon, float *out);
    // out = x - mean(x)
    void (*center)(const float *x, int64_t count, float *out);
    // Passes over NaN.
    float (*maximum)(const float *x, int64_t count);
    // out = exp((x - shift) * scale). Returns their sum.
    float (*exponentials)(const float *x, int64_t count, float shift, float scale, float *out);
    // lc_exp, where it can use the FMA instruction.
    float (*exponential)(float x);
    // x = x * x_weight + y * y_weight
    void (*blend)(float *x, float x_weight, const float *y, float y_weight, int64_t count);
    void (*to_f16)(const float *x, int64_t count, uint16_t *out);
    float (*dot)(const float *x, const float *y, int64_t count);
    // The first `cols` columns of an opaque panel, as LC_WIDE.
    void (*widen)(const lc_type *type, const uint8_t *panel, int64_t cols, uint8_t *wide);
    // Some columns of a panel, as [column][LC_PANEL]. Of a quantised type, they are whole blocks.
    void (*dequantize)(int type, const uint8_t *panel, int64_t first, int count, float *out);
    // `rows` and `cols` are those of x.
    void (*transpose)(lc_rows_view out, lc_rows_view x, int rows, int cols);
} lc_kernels;

// The table of a set whose functions have these names.
#define LC_KERNELS(name, token_tile)                                                               \
    {name,     token_tile, quantize, multiply_codes, multiply_floats, map,                         \
     rms_norm, center,     maximum,  exponentials,   lc_exp_function, blend,                       \
     to_f16,   dot,        widen,    dequantize,     transpose}

extern const lc_kernels lc_scalar_kernels, lc_avx2_kernels, lc_avx512bw_kernels;
extern const lc_kernels lc_avx512_kernels, lc_emulated_avx512_kernels, lc_neon_kernels;

lc_status lc_kernels_select(const lc_kernels **kernels);
