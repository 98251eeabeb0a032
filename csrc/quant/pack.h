// Packing a row of a tuned type into a panel. A type supplies only the reader for one GGUF block.
#pragma once

#include <string.h>

#include "quant/types.h"

#define LC_EACH_BYTE(byte) (0x01010101u * (byte))

// One GGUF block, in a form common to all types.
typedef struct {
    const uint8_t *halves, *words; // its float16 factors or its exponent, and its bit-packed scales
    uint32_t quads[LC_MAX_UNIT / 4]; // its codes, a byte each
} lc_fields;

LC_INLINE uint32_t lc_word_at(const uint8_t *bytes, int index) {
    uint32_t word;
    memcpy(&word, bytes + 4 * index, sizeof word);
    return word;
}

// Returns bits [first, first + count) of each byte, moved down to bit 0.
LC_INLINE uint32_t lc_byte_bits(uint32_t word, int first, int count) {
    return word >> first & LC_EACH_BYTE((1u << count) - 1);
}

// Packs one block's quads[LC_QUADS] into `bits` planes, which are LC_PANEL words apart.
LC_INLINE void lc_pack_block(int bits, const uint32_t *quads, uint32_t *planes) {
    uint32_t packed[8] = {0};
#pragma GCC unroll 8
    for (int q = 0; q < LC_QUADS; q++) {
        if (bits == 8) {
            packed[q] = quads[q];
            continue;
        }
        int low = lc_low_bits(bits), extra = bits - low;
        packed[q % low] |= lc_byte_bits(quads[q], 0, low) << (q / low * low);
        packed[low + q * extra / 8] |= lc_byte_bits(quads[q], low, extra) << (q * extra % 8);
    }
    for (int plane = 0; plane < bits; plane++) planes[plane * LC_PANEL] = packed[plane];
}

// Packs one GGUF row of `cols` weights into lane `lane` of a panel.
LC_INLINE void lc_pack_units(lc_format format, void read(const uint8_t *, lc_fields *),
                             const uint8_t *row, int64_t cols, uint8_t *panel, int lane) {
    for (int64_t left = cols / lc_unit_length(format); left > 0; left--) {
        lc_fields fields;
        read(row, &fields);
        uint16_t *halves = (uint16_t *)panel + lane;
        uint32_t *words = (uint32_t *)(panel + lc_bytes_before_words(format) * LC_PANEL) + lane;
        if (lc_has_exponents(format)) panel[lane] = *fields.halves;
        for (int i = 0; i < lc_unit_halves(format); i++)
            memcpy(halves + i * LC_PANEL, fields.halves + 2 * i, 2);
        for (int i = 0; i < lc_unit_words(format); i++, words += LC_PANEL)
            *words = lc_word_at(fields.words, i);
        for (int b = 0; b < lc_unit_length(format) / LC_BLOCK; b++, words += format.bits * LC_PANEL)
            lc_pack_block(format.bits, fields.quads + b * LC_QUADS, words);
        row += lc_unit_bytes(format);
        panel += lc_unit_bytes(format) * LC_PANEL;
    }
}
