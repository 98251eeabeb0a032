// Takes the place of backends/cuda/instructions.h, and of what nvcc builds in.
#pragma once

#include <math.h>
#include <string.h>

#include "threads.h"

#define FUNCTION inline
#define for_unrolled for
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __expf expf

inline void let_next_kernel_start() {}
inline void wait_for_inputs() {}

template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return b > a || a != a ? b : a; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choice) {
    uint64_t bytes = uint64_t(high) << 32 | low;
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) word |= (bytes >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
    return word;
}

template <class T> T *pointer_to(uint64_t at) {
    if (at % sizeof(T)) report_fault();
    return reinterpret_cast<T *>(at / sizeof(T) * sizeof(T));
}

template <int N> void load_constant(uint64_t at, uint32_t (&x)[N]) {
    memcpy(x, pointer_to<uint32_t[N]>(at), sizeof x);
}

inline uint32_t pack_halves(float low, float high) {
    _Float16 halves[] = {_Float16(low), _Float16(high)};
    return __builtin_bit_cast(uint32_t, halves);
}

inline void unpack_halves(uint32_t word, float (&x)[2]) {
    _Float16 halves[2];
    memcpy(halves, &word, sizeof word);
    x[0] = halves[0], x[1] = halves[1];
}

// Exchanges a value within the warp, and returns all 32 lanes' values. Two buffers alternate, as a
// lane may be one exchange ahead.
template <class T> const T *exchange(const T &own) {
    static T given[2][256];
    static bool turns[256];
    T *all = given[turns[threadIdx.x] ^= 1];
    all[threadIdx.x] = own;
    __syncwarp();
    return all + threadIdx.x / 32 * 32;
}

inline float __shfl_xor_sync(uint32_t, float x, uint32_t mask) {
    return exchange(x)[threadIdx.x % 32 ^ mask];
}

template <int N> void load_matrices(const void *row, uint32_t (&x)[N]) {
    if (uintptr_t(row) % 16) report_fault();
    struct words {
        uint32_t four[4];
    } own;
    memcpy(&own, row, sizeof own);
    const words *rows = exchange(own);
    for (int i = 0; i < N; i++) x[i] = rows[8 * i + threadIdx.x % 32 / 4].four[threadIdx.x % 4];
}

inline void multiply_matrices(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&sums)[4]) {
    struct fragments {
        float a[4][2], b[2][2];
    } own;
    for (int i = 0; i < 4; i++) unpack_halves(a[i], own.a[i]);
    for (int i = 0; i < 2; i++) unpack_halves(b[i], own.b[i]);
    const fragments *lanes = exchange(own);
    uint32_t row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++)
            sums[i] += lanes[4 * row + k % 8 / 2].a[k / 8 * 2 + i / 2][k % 2] *
                       lanes[4 * (column + i % 2) + k % 8 / 2].b[k / 8][k % 2];
}
