// Conversions and elementary functions of our own: libm's last bits differ between machines.
#pragma once

#include <fenv.h>
#include <math.h>
#include <string.h>

#include "base/activations.h"
#include "base/base.h"

// Sets the default rounding and denormal modes, and returns the previous ones for fesetenv.
static inline fenv_t lc_default_float_modes(void) {
    fenv_t previous;
    fegetenv(&previous);
    fesetenv(FE_DFL_ENV);
    return previous;
}

LC_INLINE uint32_t lc_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LC_INLINE float lc_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

LC_INLINE float lc_from_bf16(uint16_t bits) { return lc_from_bits((uint32_t)bits << 16); }

LC_INLINE float lc_from_f16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, magnitude = bits & 0x7fff;
    if (magnitude < 0x400) return lc_from_bits(sign | lc_bits((float)magnitude * 0x1p-24f));
    uint32_t exponent_gap = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return lc_from_bits(sign | ((magnitude << 13) + (exponent_gap << 23)));
}

// Reads element `index` of an array of LC_F32, LC_F16 or LC_BF16.
LC_INLINE float lc_float_at(int type, const void *array, int64_t index) {
    if (type == LC_F32) return ((const float *)array)[index];
    uint16_t bits = ((const uint16_t *)array)[index];
    return type == LC_F16 ? lc_from_f16(bits) : lc_from_bf16(bits);
}

// Converts to float16, rounding to nearest with ties to even.
LC_INLINE uint16_t lc_to_f16(float value) {
    uint32_t sign = lc_bits(value) >> 16 & 0x8000, magnitude = lc_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000) return sign | 0x7e00;
    if (magnitude >= lc_bits(65520.f)) return sign | 0x7c00;
    // Floats just above 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds.
    if (magnitude < lc_bits(0x1p-14f))
        return sign | (lc_bits(lc_from_bits(magnitude) + 0.5f) - lc_bits(0.5f));
    magnitude += 0xfff + (magnitude >> 13 & 1);
    return sign | (magnitude - ((127 - 15) << 23)) >> 13;
}

// Adding this rounds a small float to an integer, and leaves that integer in the low bits.
#define LC_ROUNDER 0x1.8p23f

// Below this magnitude a block rounds to zeros: 127 / magnitude could overflow.
#define LC_SMALLEST_BLOCK 0x1p-120f

// Quantises x[count] to codes from -127 to 127, and returns their scale. Magnitudes are compared as
// integers, so a NaN is the largest and propagates through the scale.
LC_INLINE float lc_quantize_int8(const float *restrict x, int count, int8_t *restrict codes) {
    int32_t largest_bits = 0;
    for (int i = 0; i < count; i++) {
        int32_t bits = lc_bits(x[i]) & 0x7fffffff;
        largest_bits = bits > largest_bits ? bits : largest_bits;
    }
    float largest = lc_from_bits(largest_bits);
    float inverse = largest >= LC_SMALLEST_BLOCK ? 127 / largest : 0;
    for (int i = 0; i < count; i++) codes[i] = (int8_t)lc_bits(x[i] * inverse + LC_ROUNDER);
    return largest / 127;
}

// exp(x) = 2^n * exp(r), where r = x - n * ln 2. Results below LC_EXP_MIN are 0, which keeps slow
// subnormal numbers out of attention.
#define LC_EXP_MIN -64.f
#define LC_EXP_MAX 89.f // where 2^n is infinity
#define LC_LOG2_E 0x1.715476p0f
#define LC_LN2_HIGH 0x1.62e43p-1f
#define LC_LN2_LOW -0x1.05c61p-29f
enum { LC_EXP_TERMS = 7 };
// A Chebyshev fit of exp(r) on |r| <= ln(2) / 2, highest power first.
static const float LC_EXP_POLYNOMIAL[LC_EXP_TERMS] = {
    0.00137514074f, 0.00836891588f, 0.0416695327f, 0.166665182f, 0.499999881f, 1.f, 1.f};

LC_INLINE float lc_exp(float x) {
    if (x < LC_EXP_MIN) return 0;
    if (x > LC_EXP_MAX) x = LC_EXP_MAX;
    float rounded = fmaf(x, LC_LOG2_E, LC_ROUNDER), n = rounded - LC_ROUNDER;
    float r = fmaf(n, -LC_LN2_LOW, fmaf(n, -LC_LN2_HIGH, x));
    float sum = LC_EXP_POLYNOMIAL[0];
    for (int i = 1; i < LC_EXP_TERMS; i++) sum = fmaf(sum, r, LC_EXP_POLYNOMIAL[i]);
    return sum * lc_from_bits((lc_bits(rounded) + 127) << 23);
}

// Wraps lc_exp in a function whose address a kernel table can hold.
static inline float lc_exp_function(float x) { return lc_exp(x); }

#define LC_ACTIVATION_NAME(name, number) name = number,
typedef enum { LC_ACTIVATION_LIST(LC_ACTIVATION_NAME) } lc_activation;

static const float LC_GELU_POLYNOMIAL[LC_GELU_TERMS] = {LC_GELU_COEFFICIENTS};
static const float LC_GELU_TANH_POLYNOMIAL[2] = {LC_GELU_TANH_COEFFICIENTS};

// SplitMix64's output function: each bit of the result depends on every bit of x.
LC_INLINE uint64_t lc_mix64(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

// Hashes some bytes, not cryptographically. It is part of a stored format: never change it.
uint64_t lc_checksum(const void *bytes, size_t size, uint64_t seed);

// Computes the sine and cosine of an angle in radians. Both are NaN unless |angle| < 2^32.
void lc_sincos(double angle, double *sine, double *cosine);
// Returns the natural logarithm of x > 0.
double lc_log(double x);

// Copies one head to `out`, applying RoPE to its first `width` dimensions. `table` is [width]: the
// cosines and then the sines for the token's position.
void lc_rope_head(const float *x, int64_t head_size, const float *table, int64_t width,
                  bool interleaved, float *out);
