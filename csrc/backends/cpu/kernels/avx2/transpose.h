// Transposing a square of 8 by 8 floats. AVX-512 uses this too.
#pragma once

enum { SQUARE = 8 };

// Loading halves of rows side by side saves the shuffles that cross a register's halves.
LC_INLINE void transpose_square(float *out, int64_t out_stride, const float *x, int64_t stride) {
    for_unrolled (int half = 0; half < SQUARE; half += 4) {
        __m256 rows[4];
        for_unrolled (int r = 0; r < 4; r++)
            rows[r] =
                _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(x + r * stride + half)),
                                     _mm_loadu_ps(x + (r + 4) * stride + half), 1);
        __m256 pairs[2][2] = {
            {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])},
            {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])},
        };
        for_unrolled (int i = 0; i < 2; i++) {
            _mm256_storeu_ps(out + (half + 2 * i) * out_stride,
                             _mm256_shuffle_ps(pairs[i][0], pairs[i][1], 0x44));
            _mm256_storeu_ps(out + (half + 2 * i + 1) * out_stride,
                             _mm256_shuffle_ps(pairs[i][0], pairs[i][1], 0xee));
        }
    }
}
