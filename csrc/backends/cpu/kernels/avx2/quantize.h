// Quantising activations. A block is too short for wider vectors to help, so AVX-512 uses this too.
#pragma once

#include <immintrin.h>

#include "backends/cpu/kernels/vector/prelude.h"

static void quantize(const float *x, int64_t n_blocks, lc_q8_block *out) {
    for (int64_t b = 0; b < n_blocks; b++, x += LC_BLOCK, out += TOKEN_TILE) {
        __m256 parts[4];
        __m256i top = _mm256_setzero_si256();
        for_unrolled (int i = 0; i < 4; i++) {
            parts[i] = _mm256_loadu_ps(x + 8 * i);
            __m256i bits = _mm256_castps_si256(parts[i]);
            top = _mm256_max_epi32(top, _mm256_and_si256(bits, _mm256_set1_epi32(0x7fffffff)));
        }
        __m128i four = _mm_max_epi32(_mm256_castsi256_si128(top), _mm256_extracti128_si256(top, 1));
        four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
        __m128 largest = _mm_castsi128_ps(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0xb1)));
        __m128 usable = _mm_cmpge_ps(largest, _mm_set1_ps(LC_SMALLEST_BLOCK));
        __m256 inverse =
            _mm256_broadcastss_ps(_mm_and_ps(_mm_div_ps(_mm_set1_ps(127), largest), usable));

        __m256i codes[4];
        for_unrolled (int i = 0; i < 4; i++)
            codes[i] = _mm256_cvtps_epi32(_mm256_mul_ps(parts[i], inverse));
        __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                           _mm256_packs_epi32(codes[2], codes[3]));
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256((__m256i *)out->codes, bytes);

        // These are the sums of each eight codes, with 128 added to every code.
        __m256i eights = _mm256_sad_epu8(_mm256_xor_si256(bytes, _mm256_set1_epi8(-128)),
                                         _mm256_setzero_si256());
        __m256i halves = _mm256_add_epi32(eights, _mm256_shuffle_epi32(eights, 0x4e));
        int first = _mm256_extract_epi32(halves, 0) - 16 * 128;
        int second = _mm256_extract_epi32(halves, 4) - 16 * 128;
        __m128i multiples = _mm_setr_epi32(1, -128 * (first + second), -128 * first, -128 * second);
        _mm_storeu_ps(
            (float *)(out->codes + LC_BLOCK),
            _mm_mul_ps(_mm_div_ps(largest, _mm_set1_ps(127)), _mm_cvtepi32_ps(multiples)));
    }
}
