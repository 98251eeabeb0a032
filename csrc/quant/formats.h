// The tuned tensor types, which have kernels of their own, and the ways in which they store scales.
// These are plain macros, so that GLSL can read them too.
#ifndef LC_FORMATS_H
#define LC_FORMATS_H

// X(name, GGUF's number, bits, scaling, nonlinear). A kernel is generated for each, and for devices
// too unless it is MXFP4.
#define LC_TUNED_TYPES(X) LC_DEVICE_TYPES(X) X(MXFP4, 39, 4, LC_BLOCK_EXPONENTS, true)
#define LC_DEVICE_TYPES(X)                                                                         \
    X(Q4_0, 2, 4, LC_BLOCK_SCALES, false)                                                          \
    X(Q4_1, 3, 4, LC_BLOCK_OFFSETS, false)                                                         \
    X(Q5_0, 6, 5, LC_BLOCK_SCALES, false)                                                          \
    X(Q5_1, 7, 5, LC_BLOCK_OFFSETS, false)                                                         \
    X(Q8_0, 8, 8, LC_BLOCK_SCALES, false)                                                          \
    X(Q2_K, 10, 2, LC_HALF_SCALES_AND_MINS, false)                                                 \
    X(Q3_K, 11, 3, LC_SHORT_HALF_SCALES, false)                                                    \
    X(Q4_K, 12, 4, LC_SCALES_AND_MINS, false)                                                      \
    X(Q5_K, 13, 5, LC_SCALES_AND_MINS, false)                                                      \
    X(Q6_K, 14, 6, LC_HALF_SCALES, false)                                                          \
    X(IQ4_NL, 20, 4, LC_BLOCK_SCALES, true)                                                        \
    X(IQ4_XS, 23, 4, LC_SHORT_SCALES, true)

// A weight is scale * code - min if the type has mins, else scale * (code - 2^(bits - 1)).
//
// A unit is one GGUF block (a K type's super-block), and a block is 32 weights. A group is the part
// of a block that has a scale of its own. "Factors" are the float16 super-block scales, one for a
// unit's scales and one for its mins.
//
// X(name, number, weights in a unit, float16s and 32-bit words in its header, groups in a block,
// mins)
#define LC_SCALING_LIST(X)                                                                         \
    /* No codes: the elements are the weights. */                                                  \
    X(LC_FLOATS, 0, 1, 0, 0, 1, false)                                                             \
    /* Known only to the type's decoder. */                                                        \
    X(LC_OPAQUE, 1, 0, 0, 0, 0, false)                                                             \
    /* A float16 scale a block. */                                                                 \
    X(LC_BLOCK_SCALES, 2, 32, 1, 0, 1, false)                                                      \
    /* A float16 scale and negated min a block. */                                                 \
    X(LC_BLOCK_OFFSETS, 3, 32, 2, 0, 1, true)                                                      \
    /* A 6-bit signed scale a block, times a factor. */                                            \
    X(LC_SHORT_SCALES, 4, 256, 2, 1, 1, false)                                                     \
    /* A 6-bit scale and min a block, times factors. */                                            \
    X(LC_SCALES_AND_MINS, 5, 256, 2, 3, 1, true)                                                   \
    /* An 8-bit signed scale each half block, times a factor. */                                   \
    X(LC_HALF_SCALES, 6, 256, 1, 4, 2, false)                                                      \
    /* A 6-bit signed scale each half block, times a factor. */                                    \
    X(LC_SHORT_HALF_SCALES, 7, 256, 1, 3, 2, false)                                                \
    /* A 4-bit scale and min each half block, times factors. */                                    \
    X(LC_HALF_SCALES_AND_MINS, 8, 256, 2, 4, 2, true)                                              \
    /* A float32 scale each half block. */                                                         \
    X(LC_FLOAT_HALF_SCALES, 9, 32, 0, 2, 2, false)                                                 \
    /* A power of two a block, whose exponent is a byte before the rest of the header. */          \
    X(LC_BLOCK_EXPONENTS, 10, 32, 0, 0, 1, false)

// The 16 levels of IQ4_NL and IQ4_XS, plus 128.
#define LC_NONLINEAR_LIST 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241
// The 16 levels of MXFP4, doubled, plus 16. They fit in five bits.
#define LC_FP4_LIST 16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4

#endif
