// The kernel set for NEON, with the dot product extension, and the one that has i8mm too.
// vector/prelude.h explains what they define.
#include <arm_neon.h>

#include "backends/cpu/kernels/vector/prelude.h"

#define LANES 4
#define TILE_VECTORS 4
#define TOKEN_TILE 4
#define FLOAT_TILE 6
#define SUMS_IN_REGISTERS false
#define DOT_STYLE DOT_SIGNED

typedef float32x4_t vf;
typedef int32x4_t vi;

#define vf_set vdupq_n_f32
#define vf_load vld1q_f32
#define vf_store vst1q_f32
#define vf_add vaddq_f32
#define vf_sub vsubq_f32
#define vf_mul vmulq_f32
#define vf_div vdivq_f32
#define vf_largest vmaxvq_f32
#define vf_bits vreinterpretq_s32_f32
#define vf_from_bits vreinterpretq_f32_s32
#define vf_in_order(x) (x)
#define vi_set vdupq_n_s32
#define vi_add vaddq_s32
#define vi_and vandq_s32
#define vi_or vorrq_s32
#define vi_xor veorq_s32
#define vi_to_float vcvtq_f32_s32

LC_INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }

// If either argument is NaN, these two give the second.
LC_INLINE vf vf_min(vf a, vf b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
LC_INLINE vf vf_max(vf a, vf b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }

LC_INLINE vi vi_shift_left(vi x, int count) { return (vi)((uint32x4_t)x << count); }
LC_INLINE vi vi_shift_right(vi x, int count) { return (vi)((uint32x4_t)x >> count); }
LC_INLINE vi vi_shift_right_signed(vi x, int count) { return x >> count; }

LC_INLINE vi vi_load(const void *at) { return vld1q_s32(at); }

LC_INLINE vf vf_load_f16(const void *at) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at)));
}

LC_INLINE vi vi_load_halves(const void *at) { return (vi)vmovl_u16(vld1_u16(at)); }

LC_INLINE vi vi_load_bytes(const void *at) {
    return (vi)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_s32(word_at(at)))));
}

LC_INLINE vi vi_table(const void *at) { return (vi)vld1q_u8(at); }

LC_INLINE vi vi_look_up(vi table, vi indices) {
    return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

LC_INLINE vf vf_load_bytes(const void *at) {
    int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(word_at(at)));
    return vi_to_float(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

LC_INLINE void vf_store_f16(void *at, vf x) { vst1_u16(at, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

LC_INLINE vf vf_load_first(const float *at, int count, vf filler) {
    for_unrolled (int i = 0; i < LANES - 1; i++)
        if (i < count) filler[i] = at[i];
    return filler;
}

LC_INLINE void vf_store_first(float *at, int count, vf x) {
    for_unrolled (int i = 0; i < LANES - 1; i++)
        if (i < count) at[i] = x[i];
}

LC_INLINE vf vf_zero_if_less(vf x, vf a, vf b) {
    return (vf)vbicq_u32((uint32x4_t)x, vcltq_f32(a, b));
}

#define vf_accumulate vf_fma

// One load serves four quads: the dot product picks its own out of the register.
LC_INLINE vi dot_operand(const int8_t *block, int q) { return (vi)vld1q_s8(block + q / 4 * 16); }

LC_INLINE vi dot_add(vi dot, vi codes, vi operand, int q) {
    switch (q % 4) {
    case 0: return vdotq_laneq_s32(dot, (int8x16_t)codes, (int8x16_t)operand, 0);
    case 1: return vdotq_laneq_s32(dot, (int8x16_t)codes, (int8x16_t)operand, 1);
    case 2: return vdotq_laneq_s32(dot, (int8x16_t)codes, (int8x16_t)operand, 2);
    default: return vdotq_laneq_s32(dot, (int8x16_t)codes, (int8x16_t)operand, 3);
    }
}

LC_INLINE vi dot_start(vi codes, vi operand, int q) {
    return dot_add(vi_set(0), codes, operand, q);
}

LC_INLINE vi dot_finish(vi dot, int shift) { return vi_shift_left(dot, shift); }

#ifdef LC_WITH_I8MM
#define DOT_MATRICES

// Given two quads of four rows, returns the eight codes of each of the first or last two rows.
LC_INLINE vi two_rows(vi quad, vi next_quad, int half) {
    return half ? vzip2q_s32(quad, next_quad) : vzip1q_s32(quad, next_quad);
}

// Returns two quads of each of two tokens.
LC_INLINE vi two_tokens(const int8_t *first, const int8_t *second, int q) {
    return (vi)vcombine_s8(vld1_s8(first + 4 * q), vld1_s8(second + 4 * q));
}

// Adds the dot products of two tokens with two rows to sums[token][row].
LC_INLINE vi matrix_add(vi sums, vi tokens, vi rows) {
    return vmmlaq_s32(sums, (int8x16_t)tokens, (int8x16_t)rows);
}

// Returns one token's sums with four rows, from those of two tokens with each half of them.
LC_INLINE vi sums_of_token(vi low, vi high, int token) {
    return (vi)(token ? vzip2q_s64((int64x2_t)low, (int64x2_t)high)
                      : vzip1q_s64((int64x2_t)low, (int64x2_t)high));
}
#endif

LC_INLINE int sum_of_16(const int8_t *codes) { return vaddlvq_s8(vld1q_s8(codes)); }

static void quantize(const float *x, int64_t n_blocks, lc_q8_block *out) {
    for (int64_t b = 0; b < n_blocks; b++, x += LC_BLOCK, out += TOKEN_TILE) {
        vi top = vi_set(0);
        for_unrolled (int i = 0; i < LC_BLOCK; i += LANES)
            top = vmaxq_s32(top, vi_and(vf_bits(vf_load(x + i)), vi_set(0x7fffffff)));
        float largest = lc_from_bits(vmaxvq_s32(top));
        vf inverse = vf_set(largest >= LC_SMALLEST_BLOCK ? 127 / largest : 0);
        for_unrolled (int i = 0; i < LC_BLOCK; i += 2 * LANES) {
            int16x4_t low = vmovn_s32(vcvtnq_s32_f32(vf_mul(vf_load(x + i), inverse)));
            vi high = vcvtnq_s32_f32(vf_mul(vf_load(x + i + LANES), inverse));
            vst1_s8(out->codes + i, vmovn_s16(vmovn_high_s32(low, high)));
        }
        lc_set_offsets(out, largest / 127, sum_of_16(out->codes), sum_of_16(out->codes + 16));
    }
}

enum { SQUARE = 4 };

LC_INLINE void transpose_square(float *out, int64_t out_stride, const float *x, int64_t stride) {
    float32x4x2_t even = vzipq_f32(vf_load(x), vf_load(x + 2 * stride));
    float32x4x2_t odd = vzipq_f32(vf_load(x + stride), vf_load(x + 3 * stride));
    for_unrolled (int i = 0; i < 2; i++) {
        vf_store(out + 2 * i * out_stride, vzip1q_f32(even.val[i], odd.val[i]));
        vf_store(out + (2 * i + 1) * out_stride, vzip2q_f32(even.val[i], odd.val[i]));
    }
}

#include "backends/cpu/kernels/vector/code_product.h"
#include "backends/cpu/kernels/vector/recurrent.h"
#include "backends/cpu/kernels/vector/rows.h"
#include "backends/cpu/kernels/vector/tiles.h"
#include "backends/cpu/kernels/vector/widen.h"

#ifdef LC_WITH_I8MM
const lc_kernels lc_i8mm_kernels = VECTOR_KERNELS("i8mm");
#else
const lc_kernels lc_neon_kernels = VECTOR_KERNELS("neon");
#endif
