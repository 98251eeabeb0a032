// The arithmetic of the CPU backend. kernels/scalar/ states each formula, and every other set gives
// the same bits. Kernels keep no state and know nothing of threads.
#pragma once

#include "base/numbers.h"
#include "quant/types.h"

// Sums over a row go to this many lanes in turn, which lc_reduce_lanes then adds up.
enum { LC_SUM_LANES = 16 };

LC_INLINE float lc_reduce_lanes(float *lanes, int count) {
#pragma GCC unroll 4
    for (int width = count / 2; width > 0; width /= 2)
        for (int i = 0; i < width; i++) lanes[i] += lanes[i + width];
    return lanes[0];
}

// LC_BLOCK activations of one token, quantised to int8 as scale * code. Products take a weight's
// code as if it had 8 bits and its zero at 128, so that one offset, -128 * scale * sum(codes),
// corrects for every type.
typedef struct {
    int8_t codes[LC_BLOCK];
    float scale, offset, half_offsets[2];
} lc_q8_block;

// Sets a block's scale and offsets, given the sums of the codes in its first and second half.
LC_INLINE void lc_set_offsets(lc_q8_block *block, float scale, int first, int second) {
    block->scale = scale;
    block->offset = scale * (-128 * (first + second));
    block->half_offsets[0] = scale * (-128 * first);
    block->half_offsets[1] = scale * (-128 * second);
}

// The most tokens in one call of multiply_codes, and the bytes of scratch memory that it may use.
enum { LC_MAX_PRODUCT_TOKENS = 132, LC_UNPACK_SCRATCH = 28 << 10 };

// A product prefetches this many cache lines at a time, one from each of as many streams.
enum { LC_STREAMS = 8 };
// The memory that a later product will read, which this one prefetches as it works: as many bytes
// as it reads itself. If `start` is NULL, there is none.
typedef struct {
    const void *start;
    // `spacing` is the bytes between streams. `start` moves `pace` bytes for each byte of a stream.
    int spacing, pace;
} lc_prefetch;

// How this processor prefetches fastest. lc_kernels_select sets it, and no result depends on it.
typedef struct {
    // An Intel core reads a third faster from LC_STREAMS places at once, an AMD one a fifth slower.
    atomic_bool sequential;
    // Zen 4 streams the weights for one token faster when left to its own prefetcher.
    atomic_bool hardware_only;
    // Zen 5 streams them faster from this many bytes ahead, which stay in the L1 cache, than from a
    // whole panel ahead. It is 0 for other processors.
    atomic_int distance;
} lc_prefetch_tuning;
extern lc_prefetch_tuning lc_cpu_prefetch;

// Describes the prefetch of `size` bytes at `start`, of which earlier products have prefetched
// `done`.
LC_INLINE lc_prefetch lc_prefetch_at(const void *start, int64_t size, int64_t done) {
    bool sequential = atomic_load_explicit(&lc_cpu_prefetch.sequential, memory_order_relaxed);
    int pace = sequential ? LC_STREAMS : 1;
    return (lc_prefetch){(const void *)((uintptr_t)start + done * pace / LC_STREAMS),
                         sequential ? 64 : size / LC_STREAMS, pace};
}

// A product of a quantised panel with quantised tokens: sums[t][r] = dot(row r, token t).
typedef struct {
    int type;
    const uint8_t *panel;
    lc_prefetch prefetch;
    int64_t n_blocks;     // the length of a row, in blocks
    const lc_q8_block *x; // [token / token_tile][block][token % token_tile]
    int n_tokens;
    float *sums;   // [n_tokens][LC_PANEL]
    void *scratch; // LC_UNPACK_SCRATCH bytes
} lc_code_product;

// The panel types of an 8-bit KV cache: signed bytes, each multiplied by its scale before use. Keys
// have LC_PANEL scales, one a lane, for each LC_BLOCK values of k. Values have one scale for each
// k.
enum { LC_BYTE_KEYS = -1, LC_BYTE_VALUES = -2 };

// The greatest depth (the inner dimension, K) of one float product. It is also the stride of x,
// which as a constant saves the kernel a register for each row.
enum { LC_FLOAT_DEPTH = 128 };

// Rows that are `stride` floats apart. A stride of 0 repeats one row.
typedef struct {
    float *data;
    int64_t stride;
} lc_rows_view;

// A product of a panel with float32 rows. For each r below LC_PANEL,
//   sums[t][r] = start[t][r] + (x[t][k] * panel[k][r], added in order of k) + addend[t][r]
// `start` and `addend` count as 0 if their data is NULL.
typedef struct {
    int type;
    const void *panel;   // [depth][LC_PANEL]
    const float *scales; // only for LC_BYTE_KEYS and LC_BYTE_VALUES
    lc_prefetch prefetch;
    int64_t depth;
    const float *x; // [n_rows][LC_FLOAT_DEPTH]
    int n_rows;
    lc_rows_view start, addend, sums;
} lc_float_product;

// Some tokens of a linear recurrence on a state S[depth][width], with width at most LC_PANEL:
//   S = decay * S;  S += outer(key, rate * (value - key @ S));  out = query @ S
// The term key @ S is there only if it `corrects`.
typedef struct {
    bool corrects;
    int depth, width, n_tokens;
    const float *from;           // the state before the tokens
    float *to;                   // the state after them, which may be the same memory
    const float *decays, *rates; // [n_tokens]
    lc_rows_view queries, keys;  // [n_tokens][depth]
    lc_rows_view values, out;    // [n_tokens][width]
} lc_recurrence;

// An elementwise function of a and b: activation(a), alone or plus b or times b.
typedef enum { LC_UNARY, LC_ADD, LC_MUL } lc_combination;
typedef struct {
    lc_activation activation;
    lc_combination combination;
} lc_mapping;

typedef struct {
    const char *name;
    int token_tile; // the tokens that multiply_codes takes together
    // Quantises one token's x[n_blocks * LC_BLOCK]. Its blocks go to out[0], out[token_tile], and
    // so on.
    void (*quantize)(const float *x, int64_t n_blocks, lc_q8_block *out);
    void (*multiply_codes)(const lc_code_product *product);
    void (*multiply_floats)(const lc_float_product *product);
    // Computes out = f(a, b), element by element. For a mapping of one argument, pass a as b.
    void (*map)(lc_mapping f, lc_rows_view out, lc_rows_view a, lc_rows_view b, int64_t rows,
                int64_t cols);
    void (*rms_norm)(const float *x, const float *weight, int64_t count, float epsilon, float *out);
    // Computes out = x - mean(x).
    void (*center)(const float *x, int64_t count, float *out);
    // Returns the largest element, ignoring NaN.
    float (*maximum)(const float *x, int64_t count);
    // Computes out = exp((x - shift) * scale), and returns the sum of out.
    float (*exponentials)(const float *x, int64_t count, float shift, float scale, float *out);
    // Computes lc_exp, compiled with this set's FMA instruction.
    float (*exponential)(float x);
    // Computes x = x * x_weight + y * y_weight.
    void (*axpby)(float *x, float x_weight, const float *y, float y_weight, int64_t count);
    void (*to_f16)(const float *x, int64_t count, uint16_t *out);
    float (*dot)(const float *x, const float *y, int64_t count);
    // Decodes the first `cols` columns of an opaque panel to LC_WIDE.
    void (*widen)(const lc_type *type, const uint8_t *panel, int64_t cols, uint8_t *wide);
    // Dequantises a panel's columns from `first` to out[count][LC_PANEL]. For a quantised type,
    // they must be whole blocks.
    void (*dequantize)(int type, const uint8_t *panel, int64_t first, int count, float *out);
    // Transposes x[rows][cols] to out[cols][rows].
    void (*transpose)(lc_rows_view out, lc_rows_view x, int rows, int cols);
    // Computes out[i] = bias[i] + the sum over k of inputs[k][i] * tap k of channel i. The taps are
    // [channel / LC_PANEL][n_taps][LC_PANEL].
    void (*convolve)(const float *const *inputs, const float *taps, int n_taps, const float *bias,
                     int count, float *out);
    void (*recur)(const lc_recurrence *recurrence);
} lc_kernels;

// The table of a set whose functions have these names.
#define LC_KERNELS(name, token_tile)                                                               \
    {name,     token_tile, quantize, multiply_codes, multiply_floats, map,                         \
     rms_norm, center,     maximum,  exponentials,   lc_exp_function, axpby,                       \
     to_f16,   dot,        widen,    dequantize,     transpose,       convolve,                    \
     recur}

extern const lc_kernels lc_scalar_kernels, lc_avx2_kernels, lc_avx512bw_kernels;
extern const lc_kernels lc_avx512_kernels, lc_emulated_avx512_kernels, lc_neon_kernels;
extern const lc_kernels lc_avxvnni_kernels, lc_emulated_avxvnni_kernels, lc_i8mm_kernels;

// Selects the kernel set that LLAMACY_ISA names, or else the fastest that this processor runs.
lc_status lc_kernels_select(const lc_kernels **kernels);
