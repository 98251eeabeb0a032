// GGUF's K types: 256 weights, which are eight of our blocks.
#pragma once

#include "quant/pack.h"

// Two factors and twelve bytes of scales and mins come first. Each 32 bytes of `nibbles` hold one
// block in their low halves and the next in their high halves.
LC_INLINE void read_with_mins(const uint8_t *block, const uint8_t *nibbles, lc_fields *fields) {
    fields->halves = block;
    fields->words = block + 4;
    for (int b = 0; b < 8; b++)
        for (int q = 0; q < LC_QUADS; q++)
            fields->quads[b * LC_QUADS + q] =
                lc_byte_bits(lc_word_at(nibbles + b / 2 * 32, q), b % 2 * 4, 4);
}

LC_INLINE void read_Q4_K(const uint8_t *block, lc_fields *fields) {
    read_with_mins(block, block + 16, fields);
}

// Ahead of the nibbles, 32 bytes hold block b's fifth bits in their bit b.
LC_INLINE void read_Q5_K(const uint8_t *block, lc_fields *fields) {
    read_with_mins(block, block + 48, fields);
    for (int b = 0; b < 8; b++)
        for (int q = 0; q < LC_QUADS; q++)
            fields->quads[b * LC_QUADS + q] |= lc_byte_bits(lc_word_at(block + 16, q), b, 1) << 4;
}

// 128 bytes of nibbles and 64 of bit pairs, each in two halves of four blocks; then sixteen signed
// scales and the factor.
LC_INLINE void read_Q6_K(const uint8_t *block, lc_fields *fields) {
    fields->words = block + 192;
    fields->halves = block + 208;
    for (int b = 0; b < 8; b++) {
        const uint8_t *nibbles = block + b / 4 * 64 + b % 2 * 32, *pairs = block + 128 + b / 4 * 32;
        for (int q = 0; q < LC_QUADS; q++)
            fields->quads[b * LC_QUADS + q] =
                lc_byte_bits(lc_word_at(nibbles, q), b % 4 / 2 * 4, 4) |
                lc_byte_bits(lc_word_at(pairs, q), b % 4 * 2, 2) << 4;
    }
}
