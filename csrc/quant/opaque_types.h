// Decoders for GGUF's rarer types. Each kernel set compiles them for its own width.
#pragma once

#include "quant/lanes.h"

#define ONES LC_EACH_BYTE(1)

// Spreads the low (half 0) or high (half 1) nibble of `byte`: its bit i becomes byte i.
LC_INLINE words spread_bits(words byte, int half) {
    byte |= byte << 7;
    return (byte | byte << 14) >> 4 * half & ONES;
}

// Returns four codes, each 128 plus or minus its magnitude. Each byte of `negative` is 0 or 1.
LC_INLINE words with_signs(words magnitudes, words negative) {
    return (magnitudes ^ (128 * ONES - negative)) + negative;
}

// Extends seven sign bits with an eighth, which makes the number of negative signs even.
LC_INLINE words eight_signs(words seven) {
    words parity = seven ^ seven >> 4;
    parity ^= parity >> 2;
    return seven | ((parity ^ parity >> 1) & 1) << 7;
}

// Returns the first or last four levels, from 0 to 2, of a codebook entry for eight weights.
LC_INLINE words levels_of(const entries *e, int index, int half) {
    return nibbles_of(e, index) >> 2 * half & 3 * ONES;
}

// Writes the index-th eight weights of an IQ2 type, whose levels stand for 8, 25 and 43.
LC_INLINE void put_two_bit_eight(blocks b, const entries *e, int index, words signs) {
    for_each (half, 2) {
        words levels = levels_of(e, index, half);
        put_quad(
            b, 2 * index + half,
            with_signs(levels * 17 + (levels >> 1 & ONES) + 8 * ONES, spread_bits(signs, half)));
    }
}

LC_INLINE floats half_at(blocks b, int offset) { return from_halves(bits_at(b, offset, 0, 16)); }

LC_INLINE floats plus_half(words x) { return 0.5f + to_floats(x); }

LC_INLINE floats odd(words x) { return to_floats(2 * x + 1); }

#define DECODER(name) LC_INLINE void decode_##name(blocks b)

DECODER(IQ2_XXS) {
    floats factor = half_at(b, 0);
    for_each (g, 16) put_scale(b, g, factor * plus_half(bits_at(b, 9 + g / 2 * 8, 4, 4)) * 0.25f);
    entries e;
    for_each (i, 32) set_codebook_index(&e, i, element(b, 2 + i / 4 * 8, 8, i % 4));
    look_up(b, &e, 32);
    for_each (i, 32) put_two_bit_eight(b, &e, i, eight_signs(element(b, 6 + i / 4 * 8, 7, i % 4)));
}

DECODER(IQ2_XS) {
    floats factor = half_at(b, 0);
    for_each (g, 16) put_scale(b, g, factor * plus_half(element(b, 66, 4, g)) * 0.25f);
    entries e;
    for_each (i, 32) set_codebook_index(&e, i, bits_at(b, 2 + 2 * i, 0, 9));
    look_up(b, &e, 32);
    for_each (i, 32) put_two_bit_eight(b, &e, i, eight_signs(bits_at(b, 2 + 2 * i, 9, 7)));
}

DECODER(IQ2_S) {
    floats factor = half_at(b, 0);
    for_each (g, 16) put_scale(b, g, factor * plus_half(element(b, 74, 4, g)) * 0.25f);
    entries e;
    for_each (i, 32) set_codebook_index(&e, i, element(b, 2, 8, i) | element(b, 66, 2, i) << 8);
    look_up(b, &e, 32);
    for_each (i, 32) put_two_bit_eight(b, &e, i, element(b, 34, 8, i));
}

// IQ3_XXS's levels stand for 4, 12 and so on to 52, and then 62.
DECODER(IQ3_XXS) {
    floats factor = half_at(b, 0);
    for_each (g, 16) put_scale(b, g, factor * plus_half(bits_at(b, 69 + g / 2 * 4, 4, 4)) * 0.5f);
    entries e;
    for_each (q, 64) set_codebook_index(&e, q, element(b, 2, 8, q));
    look_up(b, &e, 64);
    for_each (q, 64) {
        words signs = eight_signs(element(b, 66 + q / 8 * 4, 7, q / 2 % 4));
        words levels = nibbles_of(&e, q) & 7 * ONES, last = (levels + ONES) >> 2 & 2 * ONES;
        put_quad(b, q, with_signs(levels * 8 | last | 4 * ONES, spread_bits(signs, q % 2)));
    }
}

DECODER(IQ3_S) {
    floats factor = half_at(b, 0);
    for_each (g, 16) put_scale(b, g, factor * odd(element(b, 106, 4, g / 2)));
    entries e;
    for_each (q, 64) set_codebook_index(&e, q, element(b, 2, 8, q) | element(b, 66, 1, q) << 8);
    look_up(b, &e, 64);
    for_each (q, 64)
        put_quad(b, q,
                 with_signs((nibbles_of(&e, q) * 2 & 14 * ONES) | ONES,
                            spread_bits(element(b, 74, 8, q / 2), q % 2)));
}

// Writes the index-th eight weights of an IQ1 type, in units of 1/8. Each is -1, 0 or 1, plus 1/8,
// or minus 1/8 if `down`.
LC_INLINE void put_one_bit_eight(blocks b, const entries *e, int index, words down) {
    for_each (half, 2)
        put_quad(b, 2 * index + half,
                 levels_of(e, index, half) * 8 + 121 * ONES - (-down & 2 * ONES));
}

DECODER(IQ1_S) {
    floats factor = half_at(b, 0);
    for_each (g, 16) put_scale(b, g, factor * odd(bits_at(b, 34 + g / 2 * 2, 12, 3)) / 8);
    entries e;
    for_each (i, 32)
        set_codebook_index(&e, i, element(b, 2, 8, i) | element(b, 34 + i / 4 * 2, 3, i % 4) << 8);
    look_up(b, &e, 32);
    for_each (i, 32) put_one_bit_eight(b, &e, i, bits_at(b, 34 + i / 4 * 2, 15, 1));
}

// IQ1_M's factor is spread over the top nibbles of the four 16-bit words that hold the scales.
DECODER(IQ1_M) {
    words bits = {0};
    for_each (i, 4) bits |= bits_at(b, 48 + 2 * i, 12, 4) << 4 * i;
    floats factor = from_halves(bits);
    for_each (g, 16) put_scale(b, g, factor * odd(element(b, 48 + g / 4 * 2, 3, g % 4)) / 8);
    entries e;
    for_each (i, 32) set_codebook_index(&e, i, element(b, 0, 8, i) | bits_at(b, 32, 4 * i, 3) << 8);
    look_up(b, &e, 32);
    for_each (i, 32) put_one_bit_eight(b, &e, i, bits_at(b, 32, 4 * i + 3, 1));
}

// Ternary codes from 0 to 3 stand for -1 to 2. They are spread over the byte's range, as the
// kernels assume of every type: bunched around 128, their sums would lose digits to the offset.
enum { TERNARY_STEP = 32 };

LC_INLINE words ternary(words codes) {
    return codes * TERNARY_STEP + LC_EACH_BYTE(128 - TERNARY_STEP);
}

LC_INLINE void put_ternary_scales(blocks b, int offset, int count) {
    floats scale = half_at(b, offset) / (float)TERNARY_STEP;
    for_each (g, count) put_scale(b, g, scale);
}

// Decodes the index-th four bytes of TQ1_0, each a fraction whose digits in base 3 are weights.
// They hold `n_digits` quads, `step` apart from quad `first`.
LC_INLINE void put_digits(blocks b, int index, int n_digits, int first, int step) {
    const uint32_t every_other = 0x00ff00ff;
    words even = element(b, 0, 32, index), odd = even >> 8;
    for_each (digit, n_digits) {
        even = (even & every_other) * 3, odd = (odd & every_other) * 3;
        put_quad(b, first + digit * step,
                 ternary((even >> 8 & every_other) | (odd & ~every_other)));
    }
}

DECODER(TQ1_0) {
    put_ternary_scales(b, 52, 16);
    for_each (i, 8) put_digits(b, i, 5, i, 8);
    for_each (i, 4) put_digits(b, 8 + i, 5, 40 + i, 4);
    put_digits(b, 12, 4, 60, 1);
}

DECODER(TQ2_0) {
    put_ternary_scales(b, 64, 16);
    for_each (q, 64)
        put_quad(b, q, ternary(element(b, 0, 32, q / 32 * 8 + q % 8) >> q / 8 % 4 * 2 & 3 * ONES));
}

// Returns codes for twice the FP4 values in the low nibbles: 0, 1, 2, 3, 4, 6, 8 or 12, with a
// sign.
LC_INLINE words fp4_codes(words nibbles) {
    words beyond = (nibbles & 3 * ONES) + (nibbles & nibbles << 1 & 2 * ONES);
    return with_signs((nibbles & 7 * ONES) + (beyond & (nibbles >> 2 & ONES) * 7),
                      nibbles >> 3 & ONES);
}

// NVFP4's scale has 4 bits of exponent and 3 of fraction, and is halved here, as the codes are
// doubled. Its NaN counts as zero.
DECODER(NVFP4) {
    for_each (g, 4) {
        words byte = element(b, 0, 8, g), bits = byte & 127;
        words scale =
            CHOOSE(bits < 8, (words)(to_floats(bits) * 0x1p-10f), (bits << 20) + ((127 - 8) << 23));
        put_scale(b, g, (floats)CHOOSE(byte == 0x7f, 0, scale));
    }
    for_each (q, 16)
        put_quad(b, q, fp4_codes(element(b, 4, 32, q / 4 * 2 + q % 2) >> q / 2 % 2 * 4));
}

DECODER(Q1_0) {
    put_ternary_scales(b, 0, 8);
    for_each (q, 32) put_quad(b, q, ternary(spread_bits(element(b, 2, 8, q / 2), q % 2) * 2));
}

DECODER(Q2_0) {
    put_ternary_scales(b, 0, 4);
    for_each (q, 16) {
        words pairs = element(b, 2, 8, q);
        pairs |= pairs << 12;
        put_quad(b, q, ternary((pairs | pairs << 6) & 3 * ONES));
    }
}

#define WIDENER(name, number, length, bytes, n_entries)                                            \
    __attribute__((noinline)) static void widen_##name(const uint8_t *restrict unit, int lane,     \
                                                       const uint16_t *restrict codebook,          \
                                                       uint32_t *restrict wide) {                  \
        decode_##name((blocks){unit, lane, n_entries, length, bytes, codebook, wide});             \
    }
LC_OPAQUE_TYPES(WIDENER)

// Decodes the first `cols` weights of rows [first, end) of a panel into the same rows of an LC_WIDE
// panel.
LC_INLINE void widen_rows(const lc_type *type, const uint8_t *panel, int first, int end,
                          int64_t cols, uint8_t *wide) {
    const uint16_t *codebook = lc_type_codebook(type);
    const int length = lc_unit_length(type->format);
    for (int64_t done = 0; done < cols; done += length) {
#define WIDEN(name, number, ...)                                                                   \
    case number: widen_##name(panel, lane, codebook, (uint32_t *)wide); break;
        for (int lane = first; lane < end; lane += LANES) switch (type->id) {
                LC_OPAQUE_TYPES(WIDEN)
            }
        panel += lc_unit_bytes(type->format) * LC_PANEL;
        wide += length / LC_BLOCK * LC_WIDE_WORDS * sizeof(uint32_t) * LC_PANEL;
    }
}
