#include "base/numbers.h"

void lc_sincos(double angle, double *sine, double *cosine) {
    // Pi / 2 in two parts. The first has 21 bits, so its product with the quadrant is exact.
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
    const double turned[] = {s, c, -s, -c};
    *sine = turned[(int64_t)quadrant & 3];
    *cosine = turned[((int64_t)quadrant + 1) & 3];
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
