// AVX-512 on an AVX2 processor: SIMDe, and the few instructions that its older releases lack.
#pragma once

#include <immintrin.h>

#define SIMDE_X86_AVX512F_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512BW_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512VNNI_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

typedef union {
    __m512 floats;
    __m512i ints;
    __m256 float_halves[2];
    __m256i int_halves[2];
    float lanes[16];
} wide;

#define LOW(x) _mm256_castsi256_si128(x)
#define HIGH(x) _mm256_extracti128_si256(x, 1)
#define INT_HALF(x, i) ((wide){.ints = x}.int_halves[i])
#define FLOAT_HALF(x, i) ((wide){.floats = x}.float_halves[i])
#define FLOATS(low, high) ((wide){.float_halves = {low, high}}.floats)
#define INTS(low, high) ((wide){.int_halves = {low, high}}.ints)

static inline __m512 masked_load(__m512 filler, unsigned mask, const float *at) {
    wide x = {filler};
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) x.lanes[i] = at[i];
    return x.floats;
}

static inline void masked_store(float *at, unsigned mask, __m512 x) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) at[i] = (wide){x}.lanes[i];
}

static inline float largest_lane(__m512 x) {
    wide all = {x};
    for (int i = 1; i < 16; i++)
        if (all.lanes[i] > all.lanes[0]) all.lanes[0] = all.lanes[i];
    return all.lanes[0];
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_srai_epi32
#undef _mm512_mask_loadu_ps
#undef _mm512_mask_storeu_ps
#undef _mm512_reduce_max_ps

#define _mm512_cvtph_ps(x) FLOATS(_mm256_cvtph_ps(LOW(x)), _mm256_cvtph_ps(HIGH(x)))
#define _mm512_cvtps_ph(x, mode)                                                                   \
    _mm256_setr_m128i(_mm256_cvtps_ph(FLOAT_HALF(x, 0), mode),                                     \
                      _mm256_cvtps_ph(FLOAT_HALF(x, 1), mode))
#define _mm512_cvtepu16_epi32(x) INTS(_mm256_cvtepu16_epi32(LOW(x)), _mm256_cvtepu16_epi32(HIGH(x)))
#define _mm512_cvtepi8_epi32(x)                                                                    \
    INTS(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))
#define _mm512_cvtepu8_epi32(x)                                                                    \
    INTS(_mm256_cvtepu8_epi32(x), _mm256_cvtepu8_epi32(_mm_srli_si128(x, 8)))
#define _mm512_cvtepi32_ps(x)                                                                      \
    FLOATS(_mm256_cvtepi32_ps(INT_HALF(x, 0)), _mm256_cvtepi32_ps(INT_HALF(x, 1)))
#define _mm512_srai_epi32(x, n)                                                                    \
    INTS(_mm256_srai_epi32(INT_HALF(x, 0), n), _mm256_srai_epi32(INT_HALF(x, 1), n))
#define _mm512_mask_loadu_ps masked_load
#define _mm512_mask_storeu_ps masked_store
#define _mm512_reduce_max_ps largest_lane
