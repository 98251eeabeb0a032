// The kernel set for AVX-512, built once with VNNI and once without. vector/prelude.h explains what
// it defines.
#ifdef LC_EMULATE
#include "emulation/avx512.h"
#else
#include <immintrin.h>
#endif

#include "backends/cpu/kernels/vector/prelude.h"

#define LANES 16
#define TILE_VECTORS 2
#define TOKEN_TILE 6
#define FLOAT_TILE 12
#define SUMS_IN_REGISTERS true

typedef __m512 vf;
typedef __m512i vi;

#define vf_set _mm512_set1_ps
#define vf_load _mm512_loadu_ps
#define vf_store _mm512_storeu_ps
#define vf_add _mm512_add_ps
#define vf_sub _mm512_sub_ps
#define vf_mul _mm512_mul_ps
#define vf_div _mm512_div_ps
#define vf_fma _mm512_fmadd_ps
#define vf_min _mm512_min_ps
#define vf_max _mm512_max_ps
#define vf_largest _mm512_reduce_max_ps
#define vf_bits _mm512_castps_si512
#define vf_from_bits _mm512_castsi512_ps
#define vf_in_order(x) (x)
#define vi_set _mm512_set1_epi32
#define vi_load _mm512_loadu_si512
#define vi_add _mm512_add_epi32
#define vi_and _mm512_and_si512
#define vi_or _mm512_or_si512
#define vi_xor _mm512_xor_si512
#define vi_look_up _mm512_shuffle_epi8
#define vi_shift_left _mm512_slli_epi32
#define vi_shift_right _mm512_srli_epi32
#define vi_shift_right_signed _mm512_srai_epi32
#define vi_to_float _mm512_cvtepi32_ps

LC_INLINE vf vf_load_f16(const void *at) { return _mm512_cvtph_ps(_mm256_loadu_si256(at)); }

LC_INLINE vi vi_load_halves(const void *at) {
    return _mm512_cvtepu16_epi32(_mm256_loadu_si256(at));
}

LC_INLINE vi vi_load_bytes(const void *at) { return _mm512_cvtepu8_epi32(_mm_loadu_si128(at)); }

// Loads a table of sixteen bytes, for vi_look_up.
LC_INLINE vi vi_table(const void *at) { return _mm512_broadcast_i32x4(_mm_loadu_si128(at)); }

#ifndef LC_EMULATE
// Looks up each 16-bit index in a table of at most MAX_PERMUTED_ENTRIES entries, by permutes.
#define MAX_PERMUTED_ENTRIES 1024
LC_INLINE vi vi_permute_table(const uint16_t *table, int length, vi indices) {
    vi found[MAX_PERMUTED_ENTRIES / 64];
    for_unrolled (int i = 0; i < length / 64; i++)
        found[i] = _mm512_permutex2var_epi16(_mm512_loadu_si512(table + 64 * i), indices,
                                             _mm512_loadu_si512(table + 64 * i + 32));
    for_unrolled (int bit = 6; 1 << bit < length; bit++) {
        __mmask32 upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(1 << bit));
        for_unrolled (int i = 0; i < length >> (bit + 1); i++)
            found[i] = _mm512_mask_blend_epi16(upper, found[2 * i], found[2 * i + 1]);
    }
    return found[0];
}
#endif

LC_INLINE vf vf_load_bytes(const void *at) {
    return vi_to_float(_mm512_cvtepi8_epi32(_mm_loadu_si128(at)));
}

LC_INLINE void vf_store_f16(void *at, vf x) {
    _mm256_storeu_si256(at, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

LC_INLINE vf vf_load_first(const float *at, int count, vf filler) {
    return _mm512_mask_loadu_ps(filler, (1u << count) - 1, at);
}

LC_INLINE void vf_store_first(float *at, int count, vf x) {
    _mm512_mask_storeu_ps(at, (1u << count) - 1, x);
}

LC_INLINE vf vf_zero_if_less(vf x, vf a, vf b) {
    return _mm512_mask_mov_ps(x, _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), vf_set(0));
}

// Computes vf_fma in the sum's own register. Left to itself, GCC moves unrolled sums about and
// spills them.
LC_INLINE vf vf_accumulate(vf a, vf b, vf sum) {
#ifdef LC_EMULATE
    return vf_fma(a, b, sum);
#else
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
}

LC_INLINE vi dot_operand(const int8_t *block, int q) { return vi_set(word_at(block + 4 * q)); }

#ifdef LC_WITHOUT_VNNI
// Keeps the compiler from reordering sums, which would spill them.
LC_INLINE vi in_order(vi x) {
    __asm__ volatile("" : "+v"(x));
    return x;
}

#define DOT_STYLE DOT_16_BITS
#define dot_start(codes, operand, q) in_order(_mm512_maddubs_epi16(codes, operand))
#define dot_add(dot, codes, operand, q)                                                            \
    in_order(_mm512_add_epi16(dot, _mm512_maddubs_epi16(codes, operand)))
#define dot_finish(dot, shift) _mm512_madd_epi16(dot, _mm512_set1_epi16(1 << (shift)))
#else
#define DOT_STYLE DOT_UNSIGNED
#define dot_add(dot, codes, operand, q) _mm512_dpbusd_epi32(dot, codes, operand)
#define dot_start(codes, operand, q) dot_add(vi_set(0), codes, operand, q)
#define dot_finish(dot, shift) (dot)
#endif

#include "backends/cpu/kernels/avx2/quantize.h"
#include "backends/cpu/kernels/avx2/transpose.h"
#include "backends/cpu/kernels/vector/code_product.h"
#include "backends/cpu/kernels/vector/recurrent.h"
#include "backends/cpu/kernels/vector/rows.h"
#include "backends/cpu/kernels/vector/tiles.h"
#include "backends/cpu/kernels/vector/widen.h"

#ifdef LC_EMULATE
const lc_kernels lc_emulated_avx512_kernels = VECTOR_KERNELS("avx512-emulated");
#elif defined(LC_WITHOUT_VNNI)
const lc_kernels lc_avx512bw_kernels = VECTOR_KERNELS("avx512bw");
#else
const lc_kernels lc_avx512_kernels = VECTOR_KERNELS("avx512");
#endif
