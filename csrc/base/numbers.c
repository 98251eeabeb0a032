#include "base/numbers.h"

void lc_sincos(double angle, double *sine, double *cosine) {
    // Range reduction uses pi / 2 in two parts. The first has 21 bits, so its product with the
    // quadrant is exact.
    const double high = 0x1.921fbp0, low = 0x1.5110b4611a626p-22, rounder = 0x1.8p52;
    if (!(fabs(angle) < 0x1p32)) {
        *sine = *cosine = NAN;
        return;
    }
    double quadrant = (angle * 0x1.45f306dc9c883p-1 + rounder) - rounder;
    double r = (angle - quadrant * high) - quadrant * low, square = r * r;
    double s = 1, c = 1;
#pragma GCC unroll 7
    for (int n = 14; n > 0; n -= 2) {
        s = 1 - s * square * (1. / (n * (n + 1)));
        c = 1 - c * square * (1. / (n * (n - 1)));
    }
    s *= r;
    const double by_quadrant[] = {s, c, -s, -c};
    *sine = by_quadrant[(int64_t)quadrant & 3];
    *cosine = by_quadrant[((int64_t)quadrant + 1) & 3];
}

double lc_log(double x) {
    int exponent;
    double fraction = frexp(x, &exponent);
    if (fraction < 0.75) fraction *= 2, exponent--;
    // log(f) = 2 atanh((f - 1) / (f + 1))
    double z = (fraction - 1) / (fraction + 1), sum = 0;
    for (int n = 23; n > 0; n -= 2) sum = sum * z * z + 1. / n;
    return 2 * z * sum + exponent * 0x1.62e42fefa39efp-1;
}

uint64_t lc_checksum(const void *bytes, size_t size, uint64_t seed) {
    enum { LANES = 4, STRIDE = LANES * sizeof(uint64_t) };
    uint64_t lanes[LANES] = {0}, words[LANES];
    for (size_t at = 0; at < size; at += STRIDE) {
        if (size - at >= STRIDE) memcpy(words, (const char *)bytes + at, STRIDE);
        else memcpy(memset(words, 0, STRIDE), (const char *)bytes + at, size - at);
        for (int i = 0; i < LANES; i++) {
            uint64_t product = (lanes[i] + words[i]) * 0x9e3779b97f4a7c15u;
            lanes[i] = product ^ product >> 29;
        }
    }
    for (int i = 0; i < LANES; i++) seed = lc_mix64(seed + 1) + lanes[i];
    return lc_mix64(seed);
}

// Rotates each pair (x[i * step], x[i * step + gap]). `table` is [2][pairs]: cosines, then sines.
LC_INLINE void rotate_pairs(const float *restrict x, const float *restrict table, int64_t pairs,
                            int64_t step, int64_t gap, float *restrict out) {
    for (int64_t i = 0; i < pairs; i++) {
        float first = x[i * step], second = x[i * step + gap];
        out[i * step] = first * table[i] - second * table[pairs + i];
        out[i * step + gap] = second * table[i] + first * table[pairs + i];
    }
}

void lc_rope_head(const float *x, int64_t head_size, const float *table, int64_t width,
                  bool interleaved, float *out) {
    if (interleaved) rotate_pairs(x, table, width / 2, 2, 1, out);
    else rotate_pairs(x, table, width / 2, 1, width / 2, out);
    if (width < head_size) memcpy(out + width, x + width, (head_size - width) * sizeof(float));
}
