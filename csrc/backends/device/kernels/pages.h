// Reading the pages of state/pages.h, for a cache of TYPE.

CONSTANT uint ELEMENT = TYPE == F32 ? 4u : TYPE == F16 ? 2u : 1u;
// The score of a masked key. It is below any real score, and safe to subtract from itself.
CONSTANT float NO_SCORE = -1e30f;

// One token's entry in p.token_table: its sequence's page addresses, its own index, and the keys
// [first, end) that it sees.
struct token_info {
    address pages;
    uint own, first, end;
};

FUNCTION token_info token_info_of(uint token) {
    uvec4 words = load_words4(p.token_table + 16u * token);
    token_info at;
    at.pages = p.token_table + words[0];
    at.own = words[1];
    at.first = words[2];
    at.end = words[3];
    return at;
}

// Returns the address of a KV head's part of the page that holds token `index`.
FUNCTION address head_at(token_info at, uint index, uint head) {
    uvec2 words = load_words2(at.pages + index / PAGE * 8u);
    return (address(words[1]) << 32 | words[0]) + (p.slot_offset + head * p.head_bytes);
}

FUNCTION uint value_width() { return ceil_div(p.head_size, PANEL) * PANEL; }

FUNCTION uint key_scales_start() { return ELEMENT * PAGE * p.head_size; }

FUNCTION uint values_start() {
    return key_scales_start() + (TYPE == Q8_0 ? 4u * value_width() : 0u);
}

// These four give byte offsets within a head's part, for dimension d of the page's token `in_page`.
FUNCTION uint key_offset(uint in_page, uint d) { return (d * PAGE + in_page) * ELEMENT; }

FUNCTION uint value_offset(uint in_page, uint d) {
    return values_start() + ((d / PANEL * PAGE + in_page) * PANEL + d % PANEL) * ELEMENT;
}

FUNCTION uint key_scale_offset(uint in_page, uint d) {
    return key_scales_start() + (d / BLOCK * PAGE + in_page) * 4u;
}

FUNCTION uint value_scale_offset(uint in_page, uint d) {
    return values_start() + PAGE * value_width() + (d / BLOCK * PAGE + in_page) * 4u;
}

FUNCTION vec4 load_elements(address at) {
    if (TYPE == F32) return as_floats(load_words4(at));
    if (TYPE == F16) return from_halves(load_words2(at));
    uint word = load_word(at);
    return vec4(signed_byte(word, 0u), signed_byte(word, 1u), signed_byte(word, 2u),
                signed_byte(word, 3u));
}

// Loads dimension d of four tokens' keys.
FUNCTION vec4 load_keys(address head, uint in_page, uint d) {
    vec4 x = load_elements(head + key_offset(in_page, d));
    return TYPE == Q8_0 ? x * as_floats(load_words4(head + key_scale_offset(in_page, d))) : x;
}

// Loads four dimensions of one token's value.
FUNCTION vec4 load_values(address head, uint in_page, uint d) {
    vec4 x = load_elements(head + value_offset(in_page, d));
    return TYPE == Q8_0 ? x * load_float(head + value_scale_offset(in_page, d)) : x;
}

FUNCTION float load_rotated(address head, uint token, uint d) {
    return rotated(head, d, element(p.table, token, p.table_cols, 0u), p.table_cols,
                   p.interleaved != 0u);
}

// Returns a query row's index in [token][query head].
FUNCTION uint query_of(uint row, uint head) {
    return (row / p.gqa_ratio * p.n_heads + head) * p.gqa_ratio + row % p.gqa_ratio;
}

// Loads dimension d of a query, after RoPE and times the scale of the scores.
FUNCTION float load_query(uint row, uint head, uint d) {
    return load_rotated(element(p.q, query_of(row, head), p.head_size, 0u), row / p.gqa_ratio, d) *
           p.scale;
}

FUNCTION int position_of(token_info at, uint index) {
    return int(load_word(at.pages - 4u * (index + 1u)));
}

// Soft-caps and biases the score of a key that the row sees.
FUNCTION float cap_and_bias(float score, token_info at, uint key, uint row, uint head) {
    if (p.cap != 0.f) score = p.cap * hyperbolic_tangent(score / p.cap);
    if (p.bias == 0u) return score;
    int limit = int(p.max_distance),
        relative = max(-limit, min(position_of(at, key) - position_of(at, at.own), limit));
    return score + load_float(element(p.bias, uint(limit + relative), p.n_heads * p.gqa_ratio,
                                      head * p.gqa_ratio + row % p.gqa_ratio));
}
