// What every device kernel starts with.
//
// The kernels are written once, in what GLSL and CUDA have in common. Each platform's dialect.h
// supplies the rest: vectors, loads and stores, and reductions over a workgroup. A kernel defines
// run(), and has its arguments in `p` and its SHARED memory in `s`. GROUP is its workgroup's index,
// and THREAD its index within that.

CONSTANT uint F32 = 0u, F16 = 1u, Q8_0 = 8u, BF16 = 30u;
CONSTANT uint PANEL = 32u, BLOCK = 32u, PAGE = 32u;

#define LC_ACTIVATION_CONSTANT(name, number) CONSTANT uint name = number;
LC_ACTIVATION_LIST(LC_ACTIVATION_CONSTANT)

FUNCTION uint ceil_div(uint a, uint b) { return (a + b - 1u) / b; }

// Returns the address of an element in a matrix of four-byte values.
FUNCTION address element(address matrix, uint row, uint stride, uint column) {
    return matrix + (address(row) * stride + column) * 4u;
}

FUNCTION float load_float(address at) { return uintBitsToFloat(load_word(at)); }

FUNCTION void store_float(address at, float x) { store_word(at, floatBitsToUint(x)); }

FUNCTION vec4 as_floats(uvec4 words) {
    vec4 x;
    for_unrolled (uint i = 0u; i < 4u; i++) x[i] = uintBitsToFloat(words[i]);
    return x;
}

FUNCTION vec4 from_halves(uvec2 words) {
    vec2 low = unpackHalf2x16(words[0]), high = unpackHalf2x16(words[1]);
    return vec4(low[0], low[1], high[0], high[1]);
}

FUNCTION uvec2 as_halves(vec4 x) {
    return uvec2(packHalf2x16(vec2(x[0], x[1])), packHalf2x16(vec2(x[2], x[3])));
}

// Returns x[i]. Indexing by a variable would move the vector out of registers.
FUNCTION float pick(vec4 x, uint i) {
    return i == 0u ? x[0] : i == 1u ? x[1] : i == 2u ? x[2] : x[3];
}

FUNCTION float sum_of(vec4 x) { return x[0] + x[1] + (x[2] + x[3]); }

FUNCTION float signed_byte(uint word, uint i) { return float(int(word << (24u - 8u * i)) >> 24); }

// GLSL leaves the ends of exp's range undefined. The comparisons let a NaN through.
FUNCTION float sigmoid(float x) { return 1.f / (1.f + exponential(x < -80.f ? 80.f : -x)); }

FUNCTION float hyperbolic_tangent(float x) { return 2.f * sigmoid(x + x) - 1.f; }

FUNCTION float activate(uint f, float x) {
    if (f == LC_IDENTITY) return x;
    if (f == LC_RELU) return x < 0.f ? 0.f : x;
    if (f == LC_RELU_SQUARED) return x < 0.f ? 0.f : x * x;
    if (f == LC_TANH) return hyperbolic_tangent(x);
    if (f == LC_SIGMOID) return sigmoid(x);
    const float exact[LC_GELU_TERMS] = {LC_GELU_COEFFICIENTS},
                by_tanh[2] = {LC_GELU_TANH_COEFFICIENTS};
    float square = min(x * x, LC_GELU_LIMIT), slope = 0.f;
    for_unrolled (int i = 0; i < LC_GELU_TERMS; i++) slope = slope * square + exact[i];
    if (f == LC_GELU_TANH) slope = by_tanh[0] * square + by_tanh[1];
    return x * sigmoid(f == LC_SILU ? x : x * slope);
}

FUNCTION float combine(uint combination, float x, address other) {
    if (combination == LC_WITH_ADDEND) return x + load_float(other);
    return combination == LC_WITH_FACTOR ? x * load_float(other) : x;
}

// Returns dimension d of a head after RoPE, given a row of a RoPE table that is `width` wide.
FUNCTION float rotated(address head, uint d, address table, uint width, bool interleaved) {
    float x = load_float(head + 4u * d);
    if (d >= width) return x;
    uint n_pairs = width / 2u;
    bool second = interleaved ? d % 2u == 1u : d >= n_pairs;
    uint pair = interleaved ? d / 2u : second ? d - n_pairs : d;
    uint partner = interleaved ? d ^ 1u : second ? pair : d + n_pairs;
    float across = load_float(head + 4u * partner) * load_float(table + 4u * (n_pairs + pair));
    return x * load_float(table + 4u * pair) + (second ? across : -across);
}

// These give a thread its element, in kernels that have whole workgroups for each row and a thread
// for each column.
FUNCTION uint thread_row(uint cols) { return GROUP / ceil_div(cols, LC_GROUP_SIZE); }

FUNCTION uint thread_column(uint cols) {
    return GROUP % ceil_div(cols, LC_GROUP_SIZE) * LC_GROUP_SIZE + THREAD;
}
