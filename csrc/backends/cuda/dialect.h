// The CUDA definitions of the kernels' common dialect, which is as much of GLSL as they use.
#pragma once

#include <instructions.h>

typedef uint32_t uint;
typedef uint64_t address;

#define CONSTANT static constexpr
#define THREAD threadIdx.x
#define GROUP blockIdx.x
// A kernel's source is the body of a class, whose members are then one thread's variables.
#define SHARED(members)                                                                            \
    struct alignas(16) shared_memory {                                                             \
        members                                                                                    \
    };                                                                                             \
    static FUNCTION shared_memory &group_memory() {                                                \
        __shared__ shared_memory memory;                                                           \
        return memory;                                                                             \
    }                                                                                              \
    shared_memory &s = group_memory();

template <class T, int N> struct alignas(sizeof(T) * N) vec {
    T v[N];
    vec() = default;
    explicit FUNCTION vec(T x) {
        for_unrolled (int i = 0; i < N; i++) v[i] = x;
    }
    FUNCTION vec(T x, T y) : v{x, y} {}
    FUNCTION vec(T x, T y, T z, T w) : v{x, y, z, w} {}
    FUNCTION T &operator[](uint i) { return v[i]; }
    FUNCTION T operator[](uint i) const { return v[i]; }
#define LC_OPERATOR(op)                                                                            \
    FUNCTION vec operator op(vec other) const {                                                    \
        for_unrolled (int i = 0; i < N; i++) other.v[i] = v[i] op other.v[i];                      \
        return other;                                                                              \
    }
    LC_OPERATOR(+)
    LC_OPERATOR(-)
    LC_OPERATOR(*)
    FUNCTION vec operator*(T factor) const { return *this * vec(factor); }
    FUNCTION void operator+=(vec other) { *this = *this + other; }
};
typedef vec<float, 2> vec2;
typedef vec<float, 4> vec4;
typedef vec<uint, 2> uvec2;
typedef vec<uint, 4> uvec4;

FUNCTION uint load_word(address at) { return *pointer_to<uint>(at); }
FUNCTION uvec2 load_words2(address at) { return *pointer_to<uvec2>(at); }
FUNCTION uvec4 load_words4(address at) { return *pointer_to<uvec4>(at); }
FUNCTION void store_byte(address at, uint x) { *pointer_to<uint8_t>(at) = x; }
FUNCTION void store_short(address at, uint x) { *pointer_to<uint16_t>(at) = x; }
FUNCTION void store_word(address at, uint x) { *pointer_to<uint>(at) = x; }
FUNCTION void store_words2(address at, uvec2 x) { *pointer_to<uvec2>(at) = x; }
FUNCTION void store_words4(address at, uvec4 x) { *pointer_to<uvec4>(at) = x; }

// These load through the read-only cache, from memory that no kernel of the same submission writes.
FUNCTION uvec2 load_constant2(address at) {
    uvec2 x;
    load_constant(at, x.v);
    return x;
}

FUNCTION uvec4 load_constant4(address at) {
    uvec4 x;
    load_constant(at, x.v);
    return x;
}

FUNCTION void barrier() { __syncthreads(); }
FUNCTION float uintBitsToFloat(uint x) { return __uint_as_float(x); }
FUNCTION uint floatBitsToUint(float x) { return __float_as_uint(x); }
FUNCTION float inversesqrt(float x) { return rsqrtf(x); }
FUNCTION float roundEven(float x) { return rintf(x); }
FUNCTION float exponential(float x) { return __expf(x); }
FUNCTION uint packHalf2x16(vec2 x) { return pack_halves(x[0], x[1]); }

FUNCTION vec2 unpackHalf2x16(uint word) {
    vec2 x;
    unpack_halves(word, x.v);
    return x;
}

// Each nibble of `choice` picks one of the eight bytes.
FUNCTION uint pick_bytes(uint low, uint high, uint choice) {
    return __byte_perm(low, high, choice);
}

// Converting an integer is slow, so a byte is put straight into a float's mantissa. One below 128
// fits so high up that the bias can stay, and be taken off a whole block's sum.
#define SMALL_BYTE_BIAS 128.f
FUNCTION float small_byte_value(uint word, uint i) {
    return __uint_as_float(__byte_perm(word, 0x43000000u, 0x7044u | i << 8));
}

FUNCTION float byte_value(uint word, uint i) {
    return __uint_as_float(__byte_perm(word, 0x4b000000u, 0x7440u | i)) - 8388608.f;
}

FUNCTION float join(bool largest, float a, float b) { return largest ? max(a, b) : a + b; }

// Reduces x to its sum, or its maximum if `largest`, over each `width` neighbouring threads.
template <int N> FUNCTION vec<float, N> across(uint width, vec<float, N> x, bool largest) {
    for_unrolled (uint step = 1; step < width; step *= 2)
        for_unrolled (int i = 0; i < N; i++)
            x[i] = join(largest, x[i], __shfl_xor_sync(~0u, x[i], step));
    return x;
}

// Reduces x over the whole workgroup. It is also a barrier.
template <int N> FUNCTION vec<float, N> group_fold(vec<float, N> x, bool largest) {
    __shared__ vec<float, N> parts[LC_GROUP_SIZE / 32];
    x = across(32, x, largest);
    if (THREAD % 32 == 0) parts[THREAD / 32] = x;
    barrier();
    x = parts[0];
    for_unrolled (uint warp = 1; warp < LC_GROUP_SIZE / 32; warp++)
        for_unrolled (int i = 0; i < N; i++) x[i] = join(largest, x[i], parts[warp][i]);
    barrier();
    return x;
}

FUNCTION float group_sum(float x) { return group_fold(vec<float, 1>(x), false)[0]; }
FUNCTION float group_max(float x) { return group_fold(vec<float, 1>(x), true)[0]; }
FUNCTION vec4 group_sum4(vec4 x) { return group_fold(x, false); }
FUNCTION vec4 group_max4(vec4 x) { return group_fold(x, true); }
