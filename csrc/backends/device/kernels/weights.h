// Reading the packed layout of quant/types.h, for weights of TYPE.
//
// A thread takes four neighbouring rows at once, so that its loads are 16 bytes wide. A block of
// floats is read as BITS planes too, each of one or two columns.

#define LC_BITS_IF(name, number, bits, scaling, nonlinear) TYPE == number ? bits:
#define LC_SCALING_IF(name, number, bits, scaling, nonlinear) TYPE == number ? scaling:
#define LC_NONLINEAR_IF(name, number, bits, scaling, nonlinear) TYPE == number ? nonlinear:
#define LC_SCALING_CONSTANT(name, number, length, halves, words, groups, mins)                     \
    CONSTANT uint name = number;
#define LC_LENGTH_IF(name, number, length, halves, words, groups, mins) SCALING == name ? length:
#define LC_HALVES_IF(name, number, length, halves, words, groups, mins) SCALING == name ? halves:
#define LC_WORDS_IF(name, number, length, halves, words, groups, mins) SCALING == name ? words:
#define LC_GROUPS_IF(name, number, length, halves, words, groups, mins) SCALING == name ? groups:
#define LC_MINS_IF(name, number, length, halves, words, groups, mins) SCALING == name ? mins:

LC_SCALING_LIST(LC_SCALING_CONSTANT)
CONSTANT uint BITS = LC_DEVICE_TYPES(LC_BITS_IF) TYPE == F32 ? 32 : 16;
CONSTANT uint SCALING = LC_DEVICE_TYPES(LC_SCALING_IF) LC_FLOATS;
CONSTANT bool NONLINEAR = LC_DEVICE_TYPES(LC_NONLINEAR_IF) false;
CONSTANT uint UNIT_LENGTH = LC_SCALING_LIST(LC_LENGTH_IF) 0;
CONSTANT uint HALVES = LC_SCALING_LIST(LC_HALVES_IF) 0;
CONSTANT uint WORDS = LC_SCALING_LIST(LC_WORDS_IF) 0;
CONSTANT uint SCALE_GROUPS = LC_SCALING_LIST(LC_GROUPS_IF) 0;
CONSTANT bool MINS = LC_SCALING_LIST(LC_MINS_IF) false;

CONSTANT bool FLOATS = SCALING == LC_FLOATS;
CONSTANT uint UNIT_BLOCKS = FLOATS ? 1u : UNIT_LENGTH / BLOCK;
CONSTANT uint UNIT_BYTES = 2u * HALVES + 4u * WORDS + UNIT_LENGTH * BITS / 8u;
CONSTANT uint CODE_BITS = NONLINEAR ? 8u : BITS;
CONSTANT uint LOW_BITS = BITS < 4u   ? 2u
                         : BITS < 8u ? 4u
                                     : 8u,
              HIGH_BITS = FLOATS ? 0u : BITS - LOW_BITS;

struct four_rows {
    address panel;
    uint lane, depth;
};

// Locates four neighbouring rows of a packed matrix. `row` is a multiple of 4.
FUNCTION four_rows rows_at(address matrix, uint row, uint depth) {
    four_rows rows;
    rows.lane = row % PANEL;
    rows.panel = matrix + address(row - rows.lane) * (depth / UNIT_LENGTH * UNIT_BYTES);
    rows.depth = depth;
    return rows;
}

FUNCTION address unit_at(four_rows rows, uint block) {
    return rows.panel + address(block / UNIT_BLOCKS) * (UNIT_BYTES * PANEL);
}

// Loads one word of the block's unit for each of the four rows, counting from the first word after
// the unit's float16s.
FUNCTION uvec4 fetch_word(four_rows rows, uint block, uint word) {
    return load_constant4(unit_at(rows, block) + (2u * HALVES + 4u * word) * PANEL +
                          4u * rows.lane);
}

// Returns the address of a column of float weights. Past the end of a row, it is the last column's.
FUNCTION address column_at(four_rows rows, uint column) {
    return rows.panel + (address(min(column, rows.depth - 1u)) * PANEL + rows.lane) * (BITS / 8u);
}

FUNCTION uvec4 fetch_plane(four_rows rows, uint block, uint plane) {
    if (BITS == 32u) return load_constant4(column_at(rows, block * BLOCK + plane));
    if (!FLOATS) return fetch_word(rows, block, WORDS + block % UNIT_BLOCKS * BITS + plane);
    uvec2 even = load_constant2(column_at(rows, block * BLOCK + 2u * plane));
    uvec2 odd = load_constant2(column_at(rows, block * BLOCK + 2u * plane + 1u));
    return uvec4(even[0], even[1], odd[0], odd[1]);
}

// These give the two planes that hold column j of quad q. Only with F32 do they depend on j.
FUNCTION uint low_plane(uint q, uint j) {
    return BITS == 32u ? 4u * q + j : FLOATS ? 2u * q : q % LOW_BITS;
}

FUNCTION uint high_plane(uint q, uint j) {
    if (BITS == 16u) return 2u * q + 1u;
    return HIGH_BITS == 0u ? low_plane(q, j) : LOW_BITS + q * HIGH_BITS / 8u;
}

FUNCTION uint byte_bits(uint word, uint first, uint count) {
    return word >> first & 0x01010101u * ((1u << count) - 1u);
}

// Replaces each byte of the quad, a 4-bit index, by its entry in LC_NONLINEAR_LIST.
FUNCTION uint nonlinear_codes(uint quad) {
    const uint codes[16] = {LC_NONLINEAR_LIST};
    uvec4 table = uvec4(0u);
    for_unrolled (uint i = 0u; i < 16u; i++) table[i / 4u] |= codes[i] << i % 4u * 8u;
    uint nibbles = pick_bytes(quad | quad >> 4, 0u, 0x4420u), within = nibbles & 0x7777u;
    return pick_bytes(pick_bytes(table[0], table[1], within),
                      pick_bytes(table[2], table[3], within), 0x3210u | (nibbles ^ within) >> 1);
}

// Returns the constant that column_codes adds to each code.
FUNCTION float code_bias() { return CODE_BITS < 8u ? SMALL_BYTE_BIAS : 0.f; }

FUNCTION vec4 float_column(uvec4 low, uvec4 high, uint j) {
    uvec4 both = j < 2u ? low : high;
    uvec2 words = j % 2u == 0u ? uvec2(both[0], both[1]) : uvec2(both[2], both[3]);
    uvec4 widened =
        uvec4(words[0] << 16, words[0] & 0xffff0000u, words[1] << 16, words[1] & 0xffff0000u);
    return TYPE == F16 ? from_halves(words) : as_floats(TYPE == BF16 ? widened : low);
}

FUNCTION vec4 coded_column(uvec4 low, uvec4 high, uint q, uint j) {
    vec4 codes;
    for_unrolled (uint r = 0u; r < 4u; r++) {
        uint quad = byte_bits(low[r], q / LOW_BITS * LOW_BITS, LOW_BITS) |
                    byte_bits(high[r], q * HIGH_BITS % 8u, HIGH_BITS) << LOW_BITS;
        if (NONLINEAR) quad = nonlinear_codes(quad);
        codes[r] = CODE_BITS == 8u ? byte_value(quad, j) : small_byte_value(quad, j);
    }
    return codes;
}

// Returns the codes in column j of quad q, for each of the four rows. A float is its own code.
FUNCTION vec4 column_codes(uvec4 low, uvec4 high, uint q, uint j) {
    return FLOATS ? float_column(low, high, j) : coded_column(low, high, q, j);
}

// The part of a unit's header that one block needs.
struct header {
    uvec2 halves[2];
    uvec4 words[3];
};

FUNCTION header fetch_header(four_rows rows, uint block) {
    header h;
    uint b = block % UNIT_BLOCKS;
    address halves = unit_at(rows, block) + 2u * rows.lane;
    h.halves[0] = FLOATS ? uvec2(0u) : load_constant2(halves);
    h.halves[1] = HALVES == 2u ? load_constant2(halves + 2u * PANEL) : uvec2(0u);
    uint first = WORDS == 4u ? b / 2u : SCALING == LC_SHORT_HALF_SCALES ? b % 4u / 2u : 0u;
    h.words[0] = WORDS != 0u ? fetch_word(rows, block, first) : uvec4(0u);
    h.words[1] = SCALING == LC_SCALES_AND_MINS ? fetch_word(rows, block, 1u) : uvec4(0u);
    h.words[2] = WORDS == 3u ? fetch_word(rows, block, 2u) : uvec4(0u);
    return h;
}

FUNCTION float six_bit_value(uint own, uint nibbles, uint b) {
    uint four =
        b < 4u ? byte_bits(own, 0u, 6u) : byte_bits(nibbles, 0u, 4u) | byte_bits(own, 6u, 2u) << 4;
    return byte_value(four >> b % 4u * 8u, 0u);
}

// For the codes that column_codes gives, a weight is scale * code - offset.
struct scaling {
    vec4 scale, offset;
};

FUNCTION scaling scaling_of(header h, uint block, uint group) {
    scaling f;
    f.scale = FLOATS ? vec4(1.f) : from_halves(h.halves[0]);
    f.offset = MINS ? from_halves(h.halves[1]) : vec4(0.f);
    uint g = block % UNIT_BLOCKS * SCALE_GROUPS + group;
    for_unrolled (uint r = 0u; r < 4u; r++) {
        uint word = h.words[0][r], last = h.words[2][r], own = word >> g % 4u * 8u;
        if (SCALING == LC_BLOCK_OFFSETS) {
            f.offset[r] = -f.offset[r];
        } else if (SCALING == LC_SHORT_SCALES) {
            uint high = h.halves[1][r / 2u] >> (r % 2u * 16u + 2u * g) & 3u;
            f.scale[r] *= float((word >> 4u * g & 15u) | high << 4) - 32.f;
        } else if (SCALING == LC_SCALES_AND_MINS) {
            f.scale[r] *= six_bit_value(word, last, g);
            f.offset[r] *= six_bit_value(h.words[1][r], last >> 4, g);
        } else if (SCALING == LC_HALF_SCALES) {
            f.scale[r] *= byte_value(own ^ 128u, 0u) - 128.f;
        } else if (SCALING == LC_SHORT_HALF_SCALES) {
            uint high = last >> (g % 4u * 8u + g / 4u * 2u) & 3u;
            f.scale[r] *= float((own >> g / 8u * 4u & 15u) | high << 4) - 32.f;
        } else if (SCALING == LC_HALF_SCALES_AND_MINS) {
            f.scale[r] *= float(own & 15u);
            f.offset[r] *= float(own >> 4 & 15u);
        }
    }
    float zero = MINS ? 0.f : float(1u << (CODE_BITS - 1u));
    if (!FLOATS) f.offset += f.scale * (zero + code_bias());
    return f;
}
