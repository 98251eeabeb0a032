// Writes keys and values to the KV cache. A thread has one dimension of one token's head.
#include "pages.h"

SHARED(float magnitudes[LC_GROUP_SIZE];)

// Returns the int8 scale of this thread's block of dimensions. Magnitudes are compared as integers,
// so a NaN is the largest.
FUNCTION float byte_scale(float x) {
    barrier();
    s.magnitudes[THREAD] = x;
    barrier();
    uint largest = 0u;
    for (uint i = 0u; i < BLOCK; i++)
        largest =
            max(largest, floatBitsToUint(s.magnitudes[THREAD / BLOCK * BLOCK + i]) & 0x7fffffffu);
    return uintBitsToFloat(largest) / 127.f;
}

FUNCTION void store_element(address at, float x, float scale) {
    if (TYPE == F32) store_float(at, x);
    if (TYPE == F16) store_short(at, packHalf2x16(vec2(x, 0.f)));
    if (TYPE == Q8_0) store_byte(at, uint(int(roundEven(scale > 1e-37f ? x / scale : 0.f))));
}

FUNCTION void run() {
    uint per_group = LC_GROUP_SIZE / value_width(), d = THREAD % value_width();
    uint item = GROUP * per_group + THREAD / value_width(), token = item / p.n_heads;
    bool busy = THREAD / value_width() < per_group && token < p.n_tokens && d < p.head_size;
    float key = busy ? load_rotated(element(p.k, item, p.head_size, 0u), token, d) : 0.f;
    float value = busy ? load_float(element(p.v, item, p.head_size, d)) : 0.f;
    float key_scale = TYPE == Q8_0 ? byte_scale(key) : 1.f;
    float value_scale = TYPE == Q8_0 ? byte_scale(value) : 1.f;
    if (!busy) return;
    token_info at = token_info_of(token);
    address head = head_at(at, at.own, item % p.n_heads);
    uint in_page = at.own % PAGE;
    store_element(head + key_offset(in_page, d), key, key_scale);
    store_element(head + value_offset(in_page, d), value, value_scale);
    if (TYPE != Q8_0 || d % BLOCK != 0u) return;
    store_float(head + key_scale_offset(in_page, d), key_scale);
    store_float(head + value_scale_offset(in_page, d), value_scale);
}
