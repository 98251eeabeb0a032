// The tensor types, and the packed layout that the kernels read.
//
// A matrix is cut into panels of LC_PANEL rows, the last filled up with zeros. Within a panel the
// same element of every row is stored together, so that a row is a vector lane.
//
// A panel of floats is [column][row]. A quantised panel is a series of units, one for each GGUF
// block:
//
//   uint8_t exponents[LC_PANEL]                 in MXFP4 alone
//   uint16_t halves[n_halves][LC_PANEL]         the float16 factors
//   uint32_t words[n_words][LC_PANEL]           the bit-packed scales of a K type
//   uint32_t planes[blocks][bits][LC_PANEL]     the codes of each block of LC_BLOCK weights
//
// A quad is four neighbouring codes, a byte each. At 8 bits, plane q is quad q. Otherwise, with n
// low bits (4, or 2 for the narrowest types), plane q % n holds those of quad q from bit q / n * n
// of each byte, and further planes hold the bits above them, packed upwards from bit 0.
//
// A unit of an opaque type is GGUF's own block of `size` bytes, which products decode to LC_WIDE:
//
//   uint8_t bytes[size % 4][LC_PANEL]
//   uint32_t words[size / 4][LC_PANEL]
//
// Every panel takes exactly the bytes that GGUF takes.
#pragma once

#include "base/base.h"
#include "quant/formats.h"

enum { LC_PANEL = 32, LC_BLOCK = 32, LC_QUADS = LC_BLOCK / 4, LC_MAX_UNIT = 256 };

// The opaque types are the rarer ones, which have a decoder and no kernels of their own.
// X(name, GGUF's number, weights in a unit, its bytes, entries in its codebook)
#define LC_OPAQUE_TYPES(X)                                                                         \
    X(IQ2_XXS, 16, 256, 66, 256)                                                                   \
    X(IQ2_XS, 17, 256, 74, 512)                                                                    \
    X(IQ3_XXS, 18, 256, 98, 256)                                                                   \
    X(IQ1_S, 19, 256, 50, 2048)                                                                    \
    X(IQ3_S, 21, 256, 110, 512)                                                                    \
    X(IQ2_S, 22, 256, 82, 1024)                                                                    \
    X(IQ1_M, 29, 256, 56, 2048)                                                                    \
    X(TQ1_0, 34, 256, 54, 0)                                                                       \
    X(TQ2_0, 35, 256, 66, 0)                                                                       \
    X(NVFP4, 40, 64, 36, 0)                                                                        \
    X(Q1_0, 41, 128, 18, 0)                                                                        \
    X(Q2_0, 42, 64, 18, 0)

#define LC_TYPE_NUMBER(name, number, ...) LC_TYPE_##name = number,
enum { LC_TUNED_TYPES(LC_TYPE_NUMBER) LC_OPAQUE_TYPES(LC_TYPE_NUMBER) };

#define LC_SCALING_NAME(name, number, ...) name = number,
typedef enum { LC_SCALING_LIST(LC_SCALING_NAME) } lc_scaling;

#define LC_SCALING_ROW(name, number, ...) [number] = {__VA_ARGS__},
static const struct {
    int length, halves, words, groups;
    bool mins;
} LC_SCALINGS[] = {LC_SCALING_LIST(LC_SCALING_ROW)};

// All that the packed layout and the kernels need to know of a type.
typedef struct {
    int bits;
    lc_scaling scaling;
    bool nonlinear;                  // the stored bits pick a wider code out of lc_levels
    int opaque_length, opaque_bytes; // the weights and bytes in a unit of an opaque type
} lc_format;

#define LC_FORMAT(b, s, n) ((lc_format){.bits = b, .scaling = s, .nonlinear = n})

// LC_WIDE has 8-bit codes and a float32 scale for each 16, which holds any opaque type's weights
// exactly.
enum { LC_TYPE_WIDE = -1, LC_WIDE_WORDS = 2 + LC_QUADS };
#define LC_WIDE LC_FORMAT(8, LC_FLOAT_HALF_SCALES, false)

LC_INLINE bool lc_has_exponents(lc_format f) { return f.scaling == LC_BLOCK_EXPONENTS; }
LC_INLINE const uint8_t *lc_levels(lc_format f) {
    static const uint8_t levels[2][16] = {{LC_NONLINEAR_LIST}, {LC_FP4_LIST}};
    return levels[lc_has_exponents(f)];
}

LC_INLINE int lc_unit_length(lc_format f) {
    return f.scaling == LC_OPAQUE ? f.opaque_length : LC_SCALINGS[f.scaling].length;
}
LC_INLINE int lc_unit_halves(lc_format f) { return LC_SCALINGS[f.scaling].halves; }
LC_INLINE int lc_unit_words(lc_format f) { return LC_SCALINGS[f.scaling].words; }
LC_INLINE int lc_block_groups(lc_format f) { return LC_SCALINGS[f.scaling].groups; }
LC_INLINE bool lc_has_mins(lc_format f) { return LC_SCALINGS[f.scaling].mins; }
LC_INLINE int lc_code_bits(lc_format f) {
    return !f.nonlinear ? f.bits : lc_has_exponents(f) ? 5 : 8;
}
LC_INLINE int lc_low_bits(int bits) { return bits < 4 ? 2 : 4; }
// These four count the bytes of one row.
LC_INLINE int lc_header_bytes(lc_format f) {
    return lc_has_exponents(f) + 2 * lc_unit_halves(f) + 4 * lc_unit_words(f);
}
LC_INLINE int lc_bytes_before_words(lc_format f) {
    return lc_has_exponents(f) + 2 * lc_unit_halves(f);
}
LC_INLINE int lc_unit_bytes(lc_format f) {
    if (f.scaling == LC_OPAQUE) return f.opaque_bytes;
    return lc_header_bytes(f) + lc_unit_length(f) * f.bits / 8;
}
LC_INLINE size_t lc_row_bytes(lc_format f, int64_t cols) {
    return cols / lc_unit_length(f) * lc_unit_bytes(f);
}

typedef struct lc_type {
    int id;
    const char *name;
    lc_format format;
    // Puts one row of GGUF bytes into lane `lane` of a panel.
    void (*pack_row)(const struct lc_type *type, const uint8_t *row, int64_t cols, uint8_t *panel,
                     int lane);
    size_t codebook_size;
} lc_type;

// Returns the type with this GGUF number, or NULL if there is none.
const lc_type *lc_type_find(int id);
// Returns the type's codebook, or NULL until lc_set_codebook has given it.
const uint16_t *lc_type_codebook(const lc_type *type);

// One row of a unit, unpacked: a code for each weight, and a scale and a min for each group.
typedef struct {
    uint8_t codes[LC_MAX_UNIT];
    float scales[2 * LC_MAX_UNIT / LC_BLOCK], mins[2 * LC_MAX_UNIT / LC_BLOCK];
} lc_unit;

void lc_unpack_unit(lc_format format, const uint8_t *unit, int lane, lc_unit *unpacked);
// Dequantises the first `cols` weights of one row of a panel.
void lc_dequantize_lane(lc_format format, const uint8_t *panel, int lane, int64_t cols,
                        float *values);
// Dequantises one row of a packed matrix.
void lc_unpack_row(const lc_type *type, const uint8_t *matrix, int64_t row, int64_t cols,
                   float *values);
// Decodes the first `cols` columns of an opaque panel to LC_WIDE, a row at a time.
void lc_widen_panel(const lc_type *type, const uint8_t *panel, int64_t cols, uint8_t *wide);
// Converts a packed matrix back to the GGUF rows that it was made from.
lc_status lc_restore_rows(const lc_type *type, const uint8_t *matrix, int64_t rows, int64_t cols,
                          uint8_t *out);
