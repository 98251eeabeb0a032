// Products of small tiles of `s.halves`, with each thread given the sums that it would have on a
// tensor core. A warp here is any 32 consecutive threads, whatever the subgroup size. See
// cuda/fragments.h.

const uint FRAGMENT_FOURS = 1u;

#define a_fragment uvec4
#define b_fragment uvec4
#define warp_barrier barrier

void stage_eight(uint at, uvec4 words) {
    s.halves[at] = words.xy;
    s.halves[at + 1u] = words.zw;
}

uvec4 load_a_fragment(uint at, uint stride) {
    at += THREAD % 32u / 4u * stride;
    return uvec4(s.halves[at], s.halves[at + 8u * stride]);
}

uvec4 load_b_fragment(uint at, uint stride) {
    at += THREAD % 4u * 2u * stride;
    return uvec4(s.halves[at], s.halves[at + stride]);
}

vec4 multiply_add(uvec4 a, uvec4 b, vec4 sums) {
    vec4 upper = from_halves(a.xy), lower = from_halves(a.zw);
    vec4 left = from_halves(b.xy), right = from_halves(b.zw);
    for_unrolled (uint k = 0u; k < 4u; k++)
        sums += vec4(upper[k], upper[k], lower[k], lower[k]) *
                vec4(left[k], right[k], left[k], right[k]);
    return sums;
}

shared vec2 four_parts[LC_GROUP_SIZE];

vec2 across_four(vec2 x, bool largest) {
    four_parts[THREAD] = x;
    barrier();
    for_unrolled (uint i = 1u; i < 4u; i++)
        x = largest ? max(x, four_parts[THREAD ^ i]) : x + four_parts[THREAD ^ i];
    barrier();
    return x;
}
