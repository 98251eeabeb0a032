// Products of small tiles of `s.halves` on the tensor cores, by a warp of 32 threads.
//
// An A fragment has 16 rows and a B fragment 8, each of 4 * FRAGMENT_FOURS float16s. Of their
// product, thread 4 * g + t of the warp gets columns 2t and 2t + 1 of row g, and then of row g + 8.

CONSTANT uint FRAGMENT_FOURS = 4u;

typedef uvec4 a_fragment;
typedef uvec2 b_fragment;

FUNCTION void warp_barrier() { __syncwarp(); }

// Stores eight float16s to shared memory. `at` counts fours of them, and is even.
FUNCTION void stage_eight(uint at, uvec4 words) {
    *reinterpret_cast<uvec4 *>(&s.halves[at]) = words;
}

FUNCTION uvec4 load_a_fragment(uint at, uint stride) {
    uvec4 x;
    load_matrices(&s.halves[at + THREAD % 16u * stride + THREAD % 32u / 16u * 2u], x.v);
    return x;
}

FUNCTION uvec2 load_b_fragment(uint at, uint stride) {
    uvec2 x;
    load_matrices(&s.halves[at + THREAD % 8u * stride + THREAD % 16u / 8u * 2u], x.v);
    return x;
}

FUNCTION vec4 multiply_add(uvec4 a, uvec2 b, vec4 sums) {
    multiply_matrices(a.v, b.v, sums.v);
    return sums;
}

// Reduces x to its sum or its maximum, over the four threads that share two rows.
FUNCTION vec2 across_four(vec2 x, bool largest) { return across(4u, x, largest); }
