// Readers for GGUF's types with blocks of 32 weights. Each block starts with its scale.
#pragma once

#include "quant/pack.h"

// Reads 32 codes from 16 bytes: the low nibbles are the block's first half, and the high nibbles
// its second.
LC_INLINE void read_nibbles(const uint8_t *bytes, uint32_t *quads) {
    for (int q = 0; q < LC_QUADS; q++)
        quads[q] = lc_byte_bits(lc_word_at(bytes, q % 4), q / 4 * 4, 4);
}

LC_INLINE void read_Q4_0(const uint8_t *block, lc_fields *fields) {
    fields->halves = block;
    read_nibbles(block + 2, fields->quads);
}

LC_INLINE void read_IQ4_NL(const uint8_t *block, lc_fields *fields) { read_Q4_0(block, fields); }

LC_INLINE void read_MXFP4(const uint8_t *block, lc_fields *fields) {
    fields->halves = block;
    read_nibbles(block + 1, fields->quads);
}

LC_INLINE void read_Q4_1(const uint8_t *block, lc_fields *fields) {
    fields->halves = block;
    read_nibbles(block + 4, fields->quads);
}

// Reads 32 five-bit codes: a 32-bit word with each one's top bit, and then the nibbles.
LC_INLINE void read_five_bits(const uint8_t *bytes, uint32_t *quads) {
    read_nibbles(bytes + 4, quads);
    uint32_t fifth = lc_word_at(bytes, 0);
    // The product puts each of four bits into a byte of its own.
    for (int q = 0; q < LC_QUADS; q++)
        quads[q] |= ((fifth >> 4 * q & 15) * 0x204081u & LC_EACH_BYTE(1)) << 4;
}

LC_INLINE void read_Q5_0(const uint8_t *block, lc_fields *fields) {
    fields->halves = block;
    read_five_bits(block + 2, fields->quads);
}

LC_INLINE void read_Q5_1(const uint8_t *block, lc_fields *fields) {
    fields->halves = block;
    read_five_bits(block + 4, fields->quads);
}

// Q8_0 stores signed bytes, which become unsigned codes by adding 128.
LC_INLINE void read_Q8_0(const uint8_t *block, lc_fields *fields) {
    fields->halves = block;
    for (int q = 0; q < LC_QUADS; q++)
        fields->quads[q] = lc_word_at(block + 2, q) ^ LC_EACH_BYTE(0x80);
}
