// The GLSL definitions of the kernels' common dialect. Threads meet only in shared memory, so
// nothing depends on the size of a subgroup.

#define address uint64_t
#define FUNCTION
#define CONSTANT const
#define for_unrolled [[unroll]] for
#define SHARED(members)                                                                            \
    struct shared_memory {                                                                         \
        members                                                                                    \
    };                                                                                             \
    shared shared_memory s;
#define THREAD gl_LocalInvocationID.x
// A dispatch may be only 65,535 groups wide.
#define GROUP (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x)

#define REFERENCE(name, type, size)                                                                \
    layout(buffer_reference, std430, buffer_reference_align = size) buffer name { type value; };
REFERENCE(byte_at, uint8_t, 1)
REFERENCE(short_at, uint16_t, 2)
REFERENCE(word_at, uint, 4)
REFERENCE(words2_at, uvec2, 8)
REFERENCE(words4_at, uvec4, 16)

uint load_word(address at) { return word_at(at).value; }
uvec2 load_words2(address at) { return words2_at(at).value; }
uvec4 load_words4(address at) { return words4_at(at).value; }
#define load_constant2 load_words2
#define load_constant4 load_words4
void store_byte(address at, uint x) { byte_at(at).value = uint8_t(x); }
void store_short(address at, uint x) { short_at(at).value = uint16_t(x); }
void store_word(address at, uint x) { word_at(at).value = x; }
void store_words2(address at, uvec2 x) { words2_at(at).value = x; }
void store_words4(address at, uvec4 x) { words4_at(at).value = x; }

void wait_for_inputs() {}

float exponential(float x) { return x < -87.f ? 0.f : exp(x); }

// Some drivers round toward zero as they pack, so the rounding is done beforehand.
uint pack_nearest(vec2 x) {
    uvec2 bits = floatBitsToUint(x);
    vec2 rounded = uintBitsToFloat(bits + 0xfffu + (bits >> 13 & 1u) & ~0x1fffu);
    return packHalf2x16(mix(rounded, x, isnan(x)));
}
#define packHalf2x16 pack_nearest

// A driver may take a subnormal float16 for 0, and the scales of K types often are such. So those
// are converted as the integers that they are.
vec2 unpack_exactly(uint word) {
    uvec2 halves = uvec2(word, word >> 16);
    vec2 small = vec2(halves & 0x3ffu) * (1.f / 16777216.f);
    small = uintBitsToFloat(floatBitsToUint(small) | (halves & 0x8000u) << 16);
    return mix(unpackHalf2x16(word), small, equal(halves & 0x7c00u, uvec2(0)));
}
#define unpackHalf2x16 unpack_exactly

// Each nibble of `choice` picks one of the eight bytes.
uint pick_bytes(uint low, uint high, uint choice) {
    uvec4 picks = uvec4(choice) >> uvec4(0, 4, 8, 12);
    uvec4 bytes =
        mix(uvec4(high), uvec4(low), equal(picks & 4u, uvec4(0))) >> (picks & 3u) * 8u & 255u;
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

#define SMALL_BYTE_BIAS 0.f
float byte_value(uint word, uint i) { return float(word >> 8u * i & 255u); }
#define small_byte_value byte_value

// Defines a reduction over the whole workgroup, which is also a barrier.
#define GROUP_FOLD(name, type, parts, join)                                                        \
    type name(type x) {                                                                            \
        parts[THREAD] = x;                                                                         \
        barrier();                                                                                 \
        if (THREAD < 16u) {                                                                        \
            for (uint i = 16u; i < LC_GROUP_SIZE; i += 16u) x = join(x, parts[THREAD + i]);        \
            parts[THREAD] = x;                                                                     \
        }                                                                                          \
        barrier();                                                                                 \
        x = parts[0];                                                                              \
        for (uint i = 1u; i < 16u; i++) x = join(x, parts[i]);                                     \
        barrier();                                                                                 \
        return x;                                                                                  \
    }
#define PLUS(a, b) (a + b)
shared float group_parts[LC_GROUP_SIZE];
shared vec4 group_parts4[LC_GROUP_SIZE];
GROUP_FOLD(group_sum, float, group_parts, PLUS)
GROUP_FOLD(group_max, float, group_parts, max)
GROUP_FOLD(group_sum4, vec4, group_parts4, PLUS)
GROUP_FOLD(group_max4, vec4, group_parts4, max)
