// Computes RoPE's cosines and sines. A device's own sine is coarse for large angles, so range
// reduction is done in integers.

// Returns |angle| modulo a whole turn, in units of 2^-32 turns. It needs |angle| < 2^32.
FUNCTION uint turns_of(float angle) {
    uint bits = floatBitsToUint(angle), mantissa = (bits & 0x7fffffu) | 0x800000u;
    int shift = 150 - int(bits >> 23 & 255u);
    // The two halves of 2^64 / (2 pi).
    uint64_t turns = uint64_t(mantissa) * 0x28be60dbu + (uint64_t(mantissa) * 0x9391054au >> 32);
    return uint(shift < 0 ? turns << min(-shift, 63) : turns >> min(shift, 63));
}

FUNCTION float sine_of(uint turns) {
    // Folded into a quarter turn either side of 0, where the series is short.
    if (turns + 0x40000000u > 0x80000000u) turns = 0x80000000u - turns;
    float x = float(int(turns)) * (6.28318531f / 4294967296.f), sum = 1.f;
    for_unrolled (int n = 12; n > 0; n -= 2) sum = 1.f - sum * x * x * (1.f / float(n * (n + 1)));
    return x * sum;
}

FUNCTION void run() {
    uint row = thread_row(p.cols), i = thread_column(p.cols);
    if (i >= p.cols) return;
    float frequency = load_float(p.table + 4u * i);
    if (p.divisors != 0u) frequency /= load_float(p.divisors + 4u * i);
    float angle = float(int(load_word(element(p.x, row, 1u, 0u)))) * frequency;
    uint turns = angle < 0.f ? 0u - turns_of(angle) : turns_of(angle);
    store_float(element(p.result, row, 2u * p.cols, i), sine_of(turns + 0x40000000u) * p.magnitude);
    store_float(element(p.result, row, 2u * p.cols, p.cols + i), sine_of(turns) * p.magnitude);
}
