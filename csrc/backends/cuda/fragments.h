// Products of small tiles of `s.halves` on the tensor cores, by a team of 32 threads.
//
// A tall fragment has 16 rows and a short one 8, each of FRAGMENT_FOURS fours of halves. Of their
// product, thread 4 * g + t of the team gets columns 2t and 2t + 1 of row g, and then of row g + 8.

CONSTANT uint FRAGMENT_FOURS = 4u;

typedef uvec4 tall_fragment;
typedef uvec2 short_fragment;

FUNCTION void team_barrier() { __syncwarp(); }

// `at` is even.
FUNCTION void stage_eight(uint at, uvec4 words) {
    *reinterpret_cast<uvec4 *>(&s.halves[at]) = words;
}

FUNCTION uvec4 load_tall(uint at, uint stride) {
    uvec4 x;
    load_matrices(&s.halves[at + THREAD % 16u * stride + THREAD % 32u / 16u * 2u], x.v);
    return x;
}

FUNCTION uvec2 load_short(uint at, uint stride) {
    uvec2 x;
    load_matrices(&s.halves[at + THREAD % 8u * stride + THREAD % 16u / 8u * 2u], x.v);
    return x;
}

FUNCTION vec4 multiply_add(uvec4 a, uvec2 b, vec4 sums) {
    multiply_matrices(a.v, b.v, sums.v);
    return sums;
}

// The sum or the largest, over the four threads that share two rows.
FUNCTION vec2 across_four(vec2 x, bool largest) { return across(4u, x, largest); }
