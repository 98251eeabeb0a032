// What every vector kernel set includes first. The set then defines its vector operations and tile
// sizes, and includes the kernels that are written over them.
//
//   vf, vi             vectors of LANES floats and of LANES int32s, with operations vf_* and vi_*
//   TILE_VECTORS       the vectors of a panel's rows in one register tile
//   TOKEN_TILE         the tokens in one tile of a quantised product
//   FLOAT_TILE         the tokens in one tile of a float product
//   SUMS_IN_REGISTERS  whether a quantised tile's float sums fit in registers too
//   DOT_STYLE          the kind of integer dot product that dot_start, dot_add and dot_finish use
//   DOT_MATRICES       defined if the set can multiply two tokens by two rows at once
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "base/numbers.h"

#define for_rolled(...) _Pragma("GCC unroll 1") for (__VA_ARGS__)
#define COMPILER_BARRIER() __asm__ volatile("" ::: "memory")

// How a set multiplies the four codes in a lane by four activations:
#define DOT_16_BITS 0  // unsigned codes, into two 16-bit sums
#define DOT_UNSIGNED 1 // unsigned codes, into one 32-bit sum
#define DOT_SIGNED 2   // signed codes, into one 32-bit sum

LC_INLINE int32_t word_at(const void *at) {
    int32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

// Prefetches the next cache line of each stream, and moves each on by `advance` bytes.
LC_INLINE void prefetch_streams(lc_prefetch *prefetch, intptr_t advance) {
    for_unrolled (int i = 0; i < LC_STREAMS; i++)
        lc_prefetch_line(prefetch->start, i * (intptr_t)prefetch->spacing);
    prefetch->start = (const void *)((uintptr_t)prefetch->start + advance * prefetch->pace);
}

// Spreads prefetches evenly over work that takes much longer than the reading.
typedef struct {
    lc_prefetch prefetch;
    int share, backlog; // bytes of each stream: due with each call, and not yet prefetched
} pacer;

LC_INLINE void prefetch_share(pacer *p) {
    for_rolled (p->backlog += p->share; p->backlog > 0; p->backlog -= 64)
        prefetch_streams(&p->prefetch, 64);
}

#define VECTOR_KERNELS(name) LC_KERNELS(name, TOKEN_TILE)
