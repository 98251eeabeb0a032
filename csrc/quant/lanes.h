// Helpers for decoding the opaque types, with a row in each vector lane. They read the GGUF blocks
// of LANES neighbouring rows of a panel, and write to an LC_WIDE panel. The includer defines LANES,
// and may define vi_permute_table for short codebooks.
#pragma once

#include "quant/pack.h"

typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));

// One GGUF block of each of LANES rows, and the LC_WIDE panel to decode them into.
typedef struct {
    const uint8_t *unit;
    int lane, n_entries; // the first row, and the codebook's length
    int length, size;    // the weights and the bytes in a block
    const uint16_t *codebook;
    uint32_t *wide;
} blocks;

#define for_each(i, count) for_unrolled (int i = 0; i < (count); i++)

LC_INLINE words stored_byte(blocks b, int offset) {
    words bytes = {0};
    for_each (i, LANES) bytes[i] = b.unit[offset * LC_PANEL + b.lane + i];
    return bytes;
}

LC_INLINE words stored_word(blocks b, int offset) {
    words word;
    memcpy(&word, b.unit + offset * LC_PANEL + 4 * b.lane, sizeof word);
    return word;
}

// Reads `count` bits, up to 32, starting `first` bits after the block's byte `offset`.
LC_INLINE words bits_at(blocks b, int offset, int first, int count) {
    words bits = {0};
    first += 8 * offset;
    for_each (byte, (first % 8 + count + 7) / 8) {
        int at = first / 8 + byte, within = at < b.size % 4 ? 0 : (at - b.size % 4) % 4;
        if (byte > 0 && within > 0) continue; // it came with the byte before
        words stored = at < b.size % 4 ? stored_byte(b, at) : stored_word(b, at - within);
        int shift = 8 * (at - within) - first;
        bits |= shift < 0 ? stored >> -shift : stored << shift;
    }
    return bits & UINT32_MAX >> (32 - count);
}

// Reads element `index` of an array of `width`-bit numbers that starts at byte `offset`.
LC_INLINE words element(blocks b, int offset, int width, int index) {
    return bits_at(b, offset, index * width, width);
}

// Up to 64 codebook indices for each row, two to a word, which look_up replaces by their entries.
typedef union {
    words pairs[32];
    uint16_t each[64 * LANES];
} entries;

LC_INLINE void set_codebook_index(entries *e, int index, words codebook_index) {
    e->pairs[index / 2] = index % 2 ? e->pairs[index / 2] | codebook_index << 16 : codebook_index;
}

LC_INLINE void look_up(blocks b, entries *e, int count) {
#ifdef MAX_PERMUTED_ENTRIES
    if (b.n_entries <= MAX_PERMUTED_ENTRIES) {
#pragma GCC unroll 1
        for (int i = 0; i < count / 2; i++)
            e->pairs[i] = (words)vi_permute_table(b.codebook, b.n_entries, (vi)e->pairs[i]);
        return;
    }
#endif
#pragma GCC unroll 16
    for (int i = 0; i < count * LANES; i++) {
        uint32_t entry = b.codebook[e->each[i]];
        // Keeps the loop scalar, which is faster than the gathers or inserts of a vector one.
        __asm__("" : "+r"(entry));
        e->each[i] = entry;
    }
}

// Returns an entry's four nibbles, one at the bottom of each byte. The bits above them are not
// cleared.
LC_INLINE words nibbles_of(const entries *e, int index) {
    words entry = index % 2 ? e->pairs[index / 2] >> 16 : e->pairs[index / 2] & 0xffff;
    return entry | entry << 12;
}

// Converts numbers below 2^31 to floats.
LC_INLINE floats to_floats(words x) {
    typedef int32_t integers __attribute__((vector_size(4 * LANES)));
    return __builtin_convertvector((integers)x, floats);
}

#define CHOOSE(condition, yes, no) (((words)(condition) & (yes)) | (~(words)(condition) & (no)))

// Converts float16 to float32, as lc_from_f16 does.
LC_INLINE floats from_halves(words bits) {
    words magnitude = bits & 0x7fff, gap = CHOOSE(magnitude >= 0x7c00, 255 - 31, 127 - 15);
    words small = (words)(to_floats(magnitude) * 0x1p-24f);
    return (floats)(bits >> 15 << 31 |
                    CHOOSE(magnitude < 0x400, small, (magnitude << 13) + (gap << 23)));
}

// Writes the scale of the index-th sixteen weights.
LC_INLINE void put_scale(blocks b, int index, floats scale) {
    memcpy(b.wide + (index / 2 * LC_WIDE_WORDS + index % 2) * LC_PANEL + b.lane, &scale,
           sizeof scale);
}

// Prefetches one quad's share of later blocks, a cache line at most, so that reading overlaps
// decoding.
LC_INLINE void prefetch_for_quad(blocks b, int index) {
    enum { LINE = 64, AHEAD = 8 << 10 };
    const int share = lc_ceil_div(b.size * LANES, b.length / 4);
    const int line = lc_round_up(index * share, LINE);
    if (line < (index + 1) * share) lc_prefetch_line(b.unit, AHEAD + b.lane * b.size + line);
}

// Writes the codes of the index-th four weights.
LC_INLINE void put_quad(blocks b, int index, words codes) {
    prefetch_for_quad(b, index);
    memcpy(b.wide + (index / LC_QUADS * LC_WIDE_WORDS + 2 + index % LC_QUADS) * LC_PANEL + b.lane,
           &codes, sizeof codes);
}
