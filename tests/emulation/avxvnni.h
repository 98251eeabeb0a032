// AVX-VNNI's one instruction that the kernels use, made of AVX2's. No sum here can saturate.
#pragma once

#include <immintrin.h>

static inline __m256i emulated_dpbusd(__m256i sums, __m256i codes, __m256i operand) {
    __m256i even = _mm256_madd_epi16(_mm256_and_si256(codes, _mm256_set1_epi16(0xff)),
                                     _mm256_srai_epi16(_mm256_slli_epi16(operand, 8), 8));
    __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(codes, 8), _mm256_srai_epi16(operand, 8));
    return _mm256_add_epi32(sums, _mm256_add_epi32(even, odd));
}

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
