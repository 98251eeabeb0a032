// Reading the pages of state/pages.h, for a cache of TYPE.

CONSTANT uint ELEMENT = TYPE == F32 ? 4u : TYPE == F16 ? 2u : 1u;
// Below any real score, and safe to subtract from itself.
CONSTANT float NO_SCORE = -1e30f;

struct place {
    address pages;
    uint own, first, end;
};

FUNCTION place place_of(uint token) {
    uvec4 words = load_words4(p.places + 16u * token);
    place at;
    at.pages = p.places + words[0];
    at.own = words[1];
    at.first = words[2];
    at.end = words[3];
    return at;
}

// A key head's share of the page that holds token `index`.
FUNCTION address head_at(place at, uint index, uint head) {
    uvec2 words = load_words2(at.pages + index / PAGE * 8u);
    return (address(words[1]) << 32 | words[0]) + (p.slot_offset + head * p.head_bytes);
}

FUNCTION uint value_width() { return ceil_div(p.head_size, PANEL) * PANEL; }

FUNCTION uint key_scales_start() { return ELEMENT * PAGE * p.head_size; }

FUNCTION uint values_start() {
    return key_scales_start() + (TYPE == Q8_0 ? 4u * value_width() : 0u);
}

// These four give offsets within a head's share.
FUNCTION uint key_offset(uint slot, uint d) { return (d * PAGE + slot) * ELEMENT; }

FUNCTION uint value_offset(uint slot, uint d) {
    return values_start() + ((d / PANEL * PAGE + slot) * PANEL + d % PANEL) * ELEMENT;
}

FUNCTION uint key_scale_offset(uint slot, uint d) {
    return key_scales_start() + (d / BLOCK * PAGE + slot) * 4u;
}

FUNCTION uint value_scale_offset(uint slot, uint d) {
    return values_start() + PAGE * value_width() + (d / BLOCK * PAGE + slot) * 4u;
}

FUNCTION vec4 load_elements(address at) {
    if (TYPE == F32) return as_floats(load_words4(at));
    if (TYPE == F16) return from_halves(load_words2(at));
    uint word = load_word(at);
    return vec4(signed_byte(word, 0u), signed_byte(word, 1u), signed_byte(word, 2u),
                signed_byte(word, 3u));
}

// Dimension d of four tokens.
FUNCTION vec4 load_keys(address head, uint slot, uint d) {
    vec4 x = load_elements(head + key_offset(slot, d));
    return TYPE == Q8_0 ? x * as_floats(load_words4(head + key_scale_offset(slot, d))) : x;
}

// Four dimensions of one token.
FUNCTION vec4 load_values(address head, uint slot, uint d) {
    vec4 x = load_elements(head + value_offset(slot, d));
    return TYPE == Q8_0 ? x * load_float(head + value_scale_offset(slot, d)) : x;
}

FUNCTION float load_rotated(address head, uint token, uint d) {
    return rotated(head, d, element(p.table, token, p.table_cols, 0u), p.table_cols,
                   p.interleaved != 0u);
}

// A query row's number among all tokens' heads.
FUNCTION uint query_of(uint row, uint head) {
    return (row / p.n_sharing * p.n_heads + head) * p.n_sharing + row % p.n_sharing;
}

// With the scale, which is then in every score.
FUNCTION float load_query(uint row, uint head, uint d) {
    return load_rotated(element(p.q, query_of(row, head), p.head_size, 0u), row / p.n_sharing, d) *
           p.scale;
}

FUNCTION int position_of(place at, uint index) {
    return int(load_word(at.pages - 4u * (index + 1u)));
}

// Capped and biased, for a key that the row sees.
FUNCTION float adjusted(float score, place at, uint key, uint row, uint head) {
    if (p.cap != 0.f) score = p.cap * hyperbolic_tangent(score / p.cap);
    if (p.bias == 0u) return score;
    int reach = int(p.bias_reach),
        away = max(-reach, min(position_of(at, key) - position_of(at, at.own), reach));
    return score + load_float(element(p.bias, uint(reach + away), p.n_heads * p.n_sharing,
                                      head * p.n_sharing + row % p.n_sharing));
}
