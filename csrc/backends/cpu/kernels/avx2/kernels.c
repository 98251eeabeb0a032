// The kernel set for AVX2, with FMA and F16C, and the one that has AVX-VNNI too. vector/prelude.h
// explains what they define.
#include <immintrin.h>

#include "backends/cpu/kernels/vector/prelude.h"

#define LANES 8
#define TILE_VECTORS 2
#define TOKEN_TILE 4
#define FLOAT_TILE 6
#define SUMS_IN_REGISTERS false

typedef __m256 vf;
typedef __m256i vi;

#define vf_set _mm256_set1_ps
#define vf_load _mm256_loadu_ps
#define vf_store _mm256_storeu_ps
#define vf_add _mm256_add_ps
#define vf_sub _mm256_sub_ps
#define vf_mul _mm256_mul_ps
#define vf_div _mm256_div_ps
#define vf_fma _mm256_fmadd_ps
// If either argument is NaN, these two give the second.
#define vf_min _mm256_min_ps
#define vf_max _mm256_max_ps
#define vf_bits _mm256_castps_si256
#define vf_from_bits _mm256_castsi256_ps
#define vi_set _mm256_set1_epi32
#define vi_add _mm256_add_epi32
#define vi_and _mm256_and_si256
#define vi_or _mm256_or_si256
#define vi_xor _mm256_xor_si256
#define vi_look_up _mm256_shuffle_epi8
#define vi_shift_left _mm256_slli_epi32
#define vi_shift_right _mm256_srli_epi32
#define vi_shift_right_signed _mm256_srai_epi32
#define vi_to_float _mm256_cvtepi32_ps

LC_INLINE vi vi_load(const void *at) { return _mm256_load_si256(at); }

LC_INLINE vf vf_load_f16(const void *at) { return _mm256_cvtph_ps(_mm_loadu_si128(at)); }

LC_INLINE vi vi_load_halves(const void *at) { return _mm256_cvtepu16_epi32(_mm_loadu_si128(at)); }

LC_INLINE vi vi_load_bytes(const void *at) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64(at)); }

// Loads a table of sixteen bytes, for vi_look_up.
LC_INLINE vi vi_table(const void *at) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(at)); }

LC_INLINE vf vf_load_bytes(const void *at) {
    return vi_to_float(_mm256_cvtepi8_epi32(_mm_loadl_epi64(at)));
}

LC_INLINE void vf_store_f16(void *at, vf x) {
    _mm_storeu_si128(at, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

LC_INLINE vi first_lanes(int count) {
    return _mm256_cmpgt_epi32(vi_set(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

LC_INLINE vf vf_load_first(const float *at, int count, vf filler) {
    vi mask = first_lanes(count);
    return _mm256_blendv_ps(filler, _mm256_maskload_ps(at, mask), vf_from_bits(mask));
}

LC_INLINE void vf_store_first(float *at, int count, vf x) {
    _mm256_maskstore_ps(at, first_lanes(count), x);
}

LC_INLINE vf vf_zero_if_less(vf x, vf a, vf b) {
    return _mm256_andnot_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ), x);
}

LC_INLINE float vf_largest(vf x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    four = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(four, _mm_movehdup_ps(four)));
}

// These keep the compiler from reordering sums, which would spill some of the 16 registers.
LC_INLINE vi in_order(vi x) {
    __asm__ volatile("" : "+x"(x));
    return x;
}

LC_INLINE vf vf_in_order(vf x) {
    __asm__ volatile("" : "+x"(x));
    return x;
}

LC_INLINE vf vf_accumulate(vf a, vf b, vf sum) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

LC_INLINE vi dot_operand(const int8_t *block, int q) { return vi_set(word_at(block + 4 * q)); }

#ifdef LC_WITH_VNNI
#define DOT_STYLE DOT_UNSIGNED
#ifdef LC_EMULATE
#include "emulation/avxvnni.h"
#endif
#define dot_add(dot, codes, operand, q) in_order(_mm256_dpbusd_avx_epi32(dot, codes, operand))
#define dot_start(codes, operand, q) dot_add(vi_set(0), codes, operand, q)
#define dot_finish(dot, shift) (dot)
#else
#define DOT_STYLE DOT_16_BITS
#define dot_start(codes, operand, q) in_order(_mm256_maddubs_epi16(codes, operand))
#define dot_add(dot, codes, operand, q)                                                            \
    in_order(_mm256_add_epi16(dot, _mm256_maddubs_epi16(codes, operand)))
#define dot_finish(dot, shift) _mm256_madd_epi16(dot, _mm256_set1_epi16(1 << (shift)))
#endif

#include "backends/cpu/kernels/avx2/quantize.h"
#include "backends/cpu/kernels/avx2/transpose.h"
#include "backends/cpu/kernels/vector/code_product.h"
#include "backends/cpu/kernels/vector/recurrent.h"
#include "backends/cpu/kernels/vector/rows.h"
#include "backends/cpu/kernels/vector/tiles.h"
#include "backends/cpu/kernels/vector/widen.h"

#ifdef LC_EMULATE
const lc_kernels lc_emulated_avxvnni_kernels = VECTOR_KERNELS("avxvnni-emulated");
#elif defined(LC_WITH_VNNI)
const lc_kernels lc_avxvnni_kernels = VECTOR_KERNELS("avxvnni");
#else
const lc_kernels lc_avx2_kernels = VECTOR_KERNELS("avx2");
#endif
