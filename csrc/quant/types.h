// The tensor types, and the packed layout that the CPU kernels read.
//
// A matrix is cut into panels of LC_PANEL rows, the last filled up with zeros. Within a panel the
// same element of every row is stored together, so that a row is a vector lane.
//
// A panel of floats is [column][row]. A quantised panel is a run of units, one for each GGUF block:
//
//   uint16_t halves[n_halves][LC_PANEL]         the float16 factors
//   uint32_t words[n_words][LC_PANEL]           the bit-packed scales of a K type
//   uint32_t planes[blocks][bits][LC_PANEL]     the codes of each block of LC_BLOCK weights
//
// A quad is four neighbouring codes, a byte each. At 8 bits, plane q is quad q. Otherwise plane
// q % 4 holds the low four bits of quad q, in nibble q / 4, and further planes hold the bits above
// those, packed upwards from bit 0 of each byte. It takes exactly the bytes that GGUF takes.
#pragma once

#include "base/base.h"

enum { LC_PANEL = 32, LC_BLOCK = 32, LC_QUADS = LC_BLOCK / 4, LC_MAX_UNIT = 256 };
enum { LC_Q4_0 = 2, LC_Q5_0 = 6, LC_Q4_K = 12, LC_Q5_K = 13, LC_Q6_K = 14 };

// A weight is scale * code - min if the type has mins, else scale * (code - 2^(bits - 1)).
typedef enum {
    LC_FLOATS,          // no codes: the elements are the weights
    LC_BLOCK_SCALES,    // a float16 scale a block
    LC_SCALES_AND_MINS, // a 6-bit scale and min a block, times two float16 factors a unit
    LC_HALF_SCALES,     // an 8-bit scale each half block, times a float16 factor a unit
} lc_scaling;

// X(name, bits, scaling). Kernels are generated from this list.
#define LC_QUANTIZED_TYPES(X)                                                                      \
    X(Q4_0, 4, LC_BLOCK_SCALES)                                                                    \
    X(Q5_0, 5, LC_BLOCK_SCALES)                                                                    \
    X(Q8_0, 8, LC_BLOCK_SCALES)                                                                    \
    X(Q4_K, 4, LC_SCALES_AND_MINS)                                                                 \
    X(Q5_K, 5, LC_SCALES_AND_MINS)                                                                 \
    X(Q6_K, 6, LC_HALF_SCALES)

// All that the packed layout and the kernels need to know of a type.
typedef struct {
    int bits;
    lc_scaling scaling;
} lc_format;

LC_INLINE int lc_unit_length(lc_format f) {
    return f.scaling == LC_FLOATS ? 1 : f.scaling == LC_BLOCK_SCALES ? LC_BLOCK : LC_MAX_UNIT;
}
LC_INLINE int lc_unit_halves(lc_format f) {
    return f.scaling == LC_FLOATS ? 0 : f.scaling == LC_SCALES_AND_MINS ? 2 : 1;
}
LC_INLINE int lc_unit_words(lc_format f) {
    return f.scaling == LC_SCALES_AND_MINS ? 3 : f.scaling == LC_HALF_SCALES ? 4 : 0;
}
// These two count the bytes of one row.
LC_INLINE int lc_header_bytes(lc_format f) { return 2 * lc_unit_halves(f) + 4 * lc_unit_words(f); }
LC_INLINE int lc_unit_bytes(lc_format f) {
    return lc_header_bytes(f) + lc_unit_length(f) * f.bits / 8;
}
LC_INLINE size_t lc_row_bytes(lc_format f, int64_t cols) {
    return cols / lc_unit_length(f) * lc_unit_bytes(f);
}
// How many parts of a block have a scale of their own.
LC_INLINE int lc_block_groups(lc_format f) { return f.scaling == LC_HALF_SCALES ? 2 : 1; }

typedef struct {
    int id;
    const char *name;
    lc_format format;
    // Puts one row of GGUF bytes into lane `lane` of a panel.
    void (*pack_row)(const uint8_t *row, int64_t cols, uint8_t *panel, int lane);
} lc_type;

// NULL if there is no such type.
const lc_type *lc_type_find(int id);

// One row's share of a unit, spelled out. Scales and mins are per group.
typedef struct {
    uint8_t codes[LC_MAX_UNIT];
    float scales[2 * LC_MAX_UNIT / LC_BLOCK], mins[LC_MAX_UNIT / LC_BLOCK];
} lc_unit;

void lc_unpack_unit(lc_format format, const uint8_t *unit, int lane, lc_unit *unpacked);
// Dequantises one row of a packed matrix.
void lc_unpack_row(const lc_type *type, const uint8_t *matrix, int64_t row, int64_t cols,
                   float *values);
