// What a vector kernel set starts from. The set then defines its vector operations and tile sizes,
// and includes the kernels that are written over them.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "base/numbers.h"

// Loops over registers must vanish, so that their arrays do.
#define for_unrolled(...) _Pragma("GCC unroll 32") for (__VA_ARGS__)
#define for_rolled(...) _Pragma("GCC unroll 1") for (__VA_ARGS__)
#define FORGET_MEMORY() __asm__ volatile("" ::: "memory")

// How a set multiplies the four codes in a lane by four activations:
#define DOT_16_BITS 0  // unsigned codes, into two 16-bit sums
#define DOT_UNSIGNED 1 // unsigned codes, into one 32-bit sum
#define DOT_SIGNED 2   // signed codes, into one 32-bit sum

LC_INLINE int32_t word_at(const void *at) {
    int32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

// The next line of each stream.
LC_INLINE void prefetch_streams(lc_prefetch *prefetch, intptr_t advance) {
    for_unrolled (int i = 0; i < LC_STREAMS; i++)
        lc_prefetch_line(prefetch->start, i * (intptr_t)prefetch->spacing);
    prefetch->start = (const void *)((uintptr_t)prefetch->start + advance * prefetch->pace);
}

// Spreads the fetching evenly over work that takes much longer than the reading.
typedef struct {
    lc_prefetch prefetch;
    int share, owed; // bytes of each stream
} pacer;

LC_INLINE void prefetch_share(pacer *p) {
    for_rolled (p->owed += p->share; p->owed > 0; p->owed -= 64) prefetch_streams(&p->prefetch, 64);
}

#define VECTOR_KERNELS(name) LC_KERNELS(name, TOKEN_TILE)
