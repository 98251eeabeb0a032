// Readers for GGUF's K types, whose super-block of 256 weights is eight blocks of LC_BLOCK.
#pragma once

#include "quant/block_types.h"

// Reads the low two bits of every code. Each 32 bytes hold those of four blocks.
LC_INLINE void read_pairs(const uint8_t *pairs, uint32_t *quads) {
    for (int b = 0; b < 8; b++)
        for (int q = 0; q < LC_QUADS; q++)
            quads[b * LC_QUADS + q] = lc_byte_bits(lc_word_at(pairs + b / 4 * 32, q), b % 4 * 2, 2);
}

// Sets bit `to` of every code from 32 bytes, which hold block b's in their bit b.
LC_INLINE void add_top_bits(const uint8_t *bytes, int to, uint32_t *quads) {
    for (int b = 0; b < 8; b++)
        for (int q = 0; q < LC_QUADS; q++)
            quads[b * LC_QUADS + q] |= lc_byte_bits(lc_word_at(bytes, q), b, 1) << to;
}

LC_INLINE void read_Q2_K(const uint8_t *block, lc_fields *fields) {
    fields->words = block;
    fields->halves = block + 80;
    read_pairs(block + 16, fields->quads);
}

LC_INLINE void read_Q3_K(const uint8_t *block, lc_fields *fields) {
    fields->words = block + 96;
    fields->halves = block + 108;
    read_pairs(block + 32, fields->quads);
    add_top_bits(block, 2, fields->quads);
}

// IQ4_XS's second 16-bit field is not a factor: it holds the top two bits of each scale, and the
// word after it their low four.
LC_INLINE void read_IQ4_XS(const uint8_t *block, lc_fields *fields) {
    fields->halves = block;
    fields->words = block + 4;
    for (int b = 0; b < 8; b++) read_nibbles(block + 8 + 16 * b, fields->quads + b * LC_QUADS);
}

// Reads the header and the low four bits of Q4_K or Q5_K. Two factors and twelve bytes of scales
// and mins come first. Each 32 bytes of `nibbles` hold one block in their low nibbles and the next
// in their high ones.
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

LC_INLINE void read_Q5_K(const uint8_t *block, lc_fields *fields) {
    read_with_mins(block, block + 48, fields);
    add_top_bits(block + 16, 4, fields->quads);
}

// Q6_K has 128 bytes of nibbles and 64 of bit pairs, each in two halves of four blocks; then
// sixteen signed scales and the factor.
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
