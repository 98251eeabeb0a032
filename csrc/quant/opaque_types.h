// Decoders for GGUF's rarer types. Each writes one GGUF block into a lane of an LC_WIDE panel.
#pragma once

#include "base/numbers.h"
#include "quant/pack.h"

#define EACH_OF_EIGHT(byte) (0x0101010101010101u * (byte))

LC_INLINE uint16_t half_at(const uint8_t *bytes, int index) {
    return bytes[2 * index] | bytes[2 * index + 1] << 8;
}

LC_INLINE uint64_t eight_at(const uint8_t *bytes, int index) {
    uint64_t eight;
    memcpy(&eight, bytes + 8 * index, sizeof eight);
    return eight;
}

LC_INLINE int nibble_at(const uint8_t *bytes, int index) {
    return bytes[index / 2] >> index % 2 * 4 & 15;
}

// The scale of the index-th sixteen weights.
LC_INLINE void put_scale(uint32_t *wide, int index, float scale) {
    wide[(index / 2 * LC_WIDE_WORDS + index % 2) * LC_PANEL] = lc_bits(scale);
}

// The codes of the index-th eight weights.
LC_INLINE void put_eight(uint32_t *wide, int index, uint64_t codes) {
    uint32_t *planes = wide + (index / 4 * LC_WIDE_WORDS + 2 + index % 4 * 2) * LC_PANEL;
    planes[0] = codes;
    planes[LC_PANEL] = codes >> 32;
}

// Byte i of the result is bit i.
LC_INLINE uint64_t spread_bits(unsigned bits) {
    return ((EACH_OF_EIGHT(bits) & 0x8040201008040201u) + EACH_OF_EIGHT(0x7f)) >> 7 &
           EACH_OF_EIGHT(1);
}

LC_INLINE uint64_t with_signs(uint64_t magnitudes, unsigned signs) {
    uint64_t negative = spread_bits(signs);
    return ((magnitudes | EACH_OF_EIGHT(128)) ^ negative * 255) + negative;
}

// The eighth sign makes the number of negative ones even.
LC_INLINE unsigned seven_signs(uint32_t bits) {
    return (bits & 127) | __builtin_parity(bits & 127) << 7;
}

LC_INLINE uint64_t two_fours(const uint8_t *codebook, int first, int second) {
    return lc_word_at(codebook, first) | (uint64_t)lc_word_at(codebook, second) << 32;
}

LC_INLINE float factor_of(const uint8_t *block) { return lc_from_f16(half_at(block, 0)); }

#define DECODER(name)                                                                              \
    LC_INLINE void decode_##name(const uint8_t *block,                                             \
                                 __attribute__((unused)) const uint8_t *codebook, uint32_t *wide)
#define for_each(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < count; i++)

DECODER(IQ2_XXS) {
    const uint8_t *rest = block + 2;
    float factor = factor_of(block);
    for_each (g, 16) put_scale(wide, g, factor * (0.5f + (rest[g / 2 * 8 + 7] >> 4)) * 0.25f);
    for_each (i, 32) {
        unsigned signs = seven_signs(lc_word_at(rest, i / 4 * 2 + 1) >> i % 4 * 7);
        put_eight(wide, i, with_signs(eight_at(codebook, rest[i / 4 * 8 + i % 4]), signs));
    }
}

DECODER(IQ2_XS) {
    float factor = factor_of(block);
    for_each (g, 16) put_scale(wide, g, factor * (0.5f + nibble_at(block + 66, g)) * 0.25f);
    for_each (i, 32) {
        unsigned entry = half_at(block + 2, i);
        put_eight(wide, i, with_signs(eight_at(codebook, entry & 511), seven_signs(entry >> 9)));
    }
}

DECODER(IQ2_S) {
    float factor = factor_of(block);
    for_each (g, 16) put_scale(wide, g, factor * (0.5f + nibble_at(block + 74, g)) * 0.25f);
    for_each (i, 32) {
        int entry = block[2 + i] | (block[66 + i / 4] >> i % 4 * 2 & 3) << 8;
        put_eight(wide, i, with_signs(eight_at(codebook, entry), block[34 + i]));
    }
}

DECODER(IQ3_XXS) {
    const uint8_t *words = block + 66;
    float factor = factor_of(block);
    for_each (g, 16) put_scale(wide, g, factor * (0.5f + (lc_word_at(words, g / 2) >> 28)) * 0.5f);
    for_each (i, 32)
        put_eight(wide, i,
                  with_signs(two_fours(codebook, block[2 + 2 * i], block[3 + 2 * i]),
                             seven_signs(lc_word_at(words, i / 4) >> i % 4 * 7)));
}

DECODER(IQ3_S) {
    float factor = factor_of(block);
    for_each (g, 16) put_scale(wide, g, factor * (1 + 2 * nibble_at(block + 106, g / 2)));
    for_each (i, 32) {
        int high = block[66 + i / 4] >> i % 4 * 2;
        int first = block[2 + 2 * i] | (high & 1) << 8, second = block[3 + 2 * i] | (high & 2) << 7;
        put_eight(wide, i, with_signs(two_fours(codebook, first, second), block[74 + i]));
    }
}

// -1, 0 or 1, and then an eighth more or less: in eighths.
LC_INLINE uint64_t nudged(const uint8_t *codebook, int entry, bool down) {
    return eight_at(codebook, entry) * 8 + EACH_OF_EIGHT(121) - down * EACH_OF_EIGHT(2);
}

DECODER(IQ1_S) {
    float factor = factor_of(block);
    for_each (g, 16)
        put_scale(wide, g, factor * (2 * (half_at(block + 34, g / 2) >> 12 & 7) + 1) / 8);
    for_each (i, 32) {
        int high = half_at(block + 34, i / 4);
        put_eight(wide, i,
                  nudged(codebook, block[2 + i] | (high >> i % 4 * 3 & 7) << 8, high >> 15));
    }
}

// The factor is spread over the top nibbles of the four halves that hold the scales.
DECODER(IQ1_M) {
    uint16_t bits = 0;
    for_each (i, 4) bits |= half_at(block + 48, i) >> 12 << 4 * i;
    float factor = lc_from_f16(bits);
    for_each (g, 16)
        put_scale(wide, g, factor * (2 * (half_at(block + 48, g / 4) >> g % 4 * 3 & 7) + 1) / 8);
    for_each (i, 32) {
        int high = nibble_at(block + 32, i);
        put_eight(wide, i, nudged(codebook, block[i] | (high & 7) << 8, high >> 3));
    }
}

// Codes from 0 to 3 that stand for -1 to 2. They are spread over the byte, as products take every
// type's codes to be: bunched around 128, their sums would lose digits to the offset.
enum { TERNARY_STEP = 32 };

LC_INLINE uint64_t ternary(uint64_t codes) {
    return codes * TERNARY_STEP + EACH_OF_EIGHT(128 - TERNARY_STEP);
}

// A byte is a fraction whose digits in base 3 are weights: 5 in each of 32 bytes, then of 16, and
// then 4 in each of 4.
DECODER(TQ1_0) {
    static const uint8_t POWERS[] = {1, 3, 9, 27, 81}, RUNS[][2] = {{32, 5}, {16, 5}, {4, 4}};
    uint8_t codes[LC_MAX_UNIT], *next = codes;
    float factor = factor_of(block + 52);
    for_each (run, 3) {
        for (int digit = 0; digit < RUNS[run][1]; digit++)
            for (int i = 0; i < RUNS[run][0]; i++)
                *next++ = (uint8_t)(block[i] * POWERS[digit]) * 3 >> 8;
        block += RUNS[run][0];
    }
    for_each (g, 16) put_scale(wide, g, factor / TERNARY_STEP);
    for_each (i, 32) put_eight(wide, i, ternary(eight_at(codes, i)));
}

DECODER(TQ2_0) {
    float factor = factor_of(block + 64);
    for_each (g, 16) put_scale(wide, g, factor / TERNARY_STEP);
    for_each (i, 32) {
        uint64_t pairs = eight_at(block, i / 16 * 4 + i % 4) >> i / 4 % 4 * 2;
        put_eight(wide, i, ternary(pairs & EACH_OF_EIGHT(3)));
    }
}

// Twice the 4-bit floats in the low or high nibbles of eight bytes.
LC_INLINE uint64_t small_floats(const uint8_t *bytes, bool high) {
    static const int8_t DOUBLED[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    uint64_t codes = 0;
    for_each (i, 8) codes |= (uint64_t)(128 + DOUBLED[bytes[i] >> 4 * high & 15]) << 8 * i;
    return codes;
}

// The scale is 2^(byte - 127), which is halved here.
DECODER(MXFP4) {
    uint32_t bits = block[0] < 2 ? 0x200000u << block[0] : (block[0] - 1u) << 23;
    for_each (g, 2) put_scale(wide, g, lc_from_bits(bits));
    for_each (i, 4) put_eight(wide, i, small_floats(block + 1 + i % 2 * 8, i / 2));
}

// A scale has 4 bits of exponent and 3 of fraction, and is halved here. Its NaN counts as zero.
DECODER(NVFP4) {
    for_each (g, 4) {
        int exponent = block[g] >> 3 & 15, fraction = block[g] & 7;
        int steps = exponent ? (8 + fraction) << (exponent - 1) : fraction;
        put_scale(wide, g, block[g] == 0x7f ? 0 : steps * 0x1p-10f);
    }
    for_each (i, 8) put_eight(wide, i, small_floats(block + 4 + i / 2 * 8, i % 2));
}

DECODER(Q1_0) {
    float factor = factor_of(block);
    for_each (g, 8) put_scale(wide, g, factor / TERNARY_STEP);
    for_each (i, 16) put_eight(wide, i, ternary(spread_bits(block[2 + i]) * 2));
}

DECODER(Q2_0) {
    float factor = factor_of(block);
    for_each (g, 4) put_scale(wide, g, factor / TERNARY_STEP);
    for_each (i, 8) {
        uint64_t pairs = half_at(block + 2, i), codes = 0;
        for_each (j, 8) codes += (pairs >> 2 * j & 3) << 8 * j;
        put_eight(wide, i, ternary(codes));
    }
}
