// Products of a quantised panel with quantised activations, for every type at once: the format is
// a compile-time constant in each instance.
//
// With few tokens, as in decode, each tile of them unpacks the weights in registers. With many, as
// in prefill, CHUNK blocks are unpacked into the L1 cache once and reused by every tile. Both paths
// run block_product.
//
// With DOT_16_BITS a block is summed in as many chains as keep the 16-bit sums from overflowing,
// and an 8-bit code is taken as two 4-bit digits.
#pragma once

#include "backends/cpu/kernels/vector/float_product.h"

enum { WIDE_SUMS = DOT_STYLE != DOT_16_BITS };
enum { UNIT_BLOCKS = LC_MAX_UNIT / LC_BLOCK, PLANE = 4 * LC_PANEL };
// A chunk has this many blocks.
enum { CHUNK = SUMS_IN_REGISTERS && WIDE_SUMS ? 2 * UNIT_BLOCKS : UNIT_BLOCKS };
enum { FEW_TILES = SUMS_IN_REGISTERS ? 4 : 2 };

// The scales and mins of one block of a panel, as [group][vector of rows].
typedef struct {
    vf scales[2][PANEL_VECTORS], mins[2][PANEL_VECTORS];
} block_factors;

typedef struct {
    block_factors factors[CHUNK];
    vi codes[CHUNK * (WIDE_SUMS ? 1 : 2) * LC_QUADS * PANEL_VECTORS];
} unpacked_chunk;
_Static_assert(sizeof(unpacked_chunk) <= LC_UNPACK_SCRATCH, "the scratch must hold a chunk");

// Returns the number of digits in which a code is multiplied.
LC_INLINE int digits_of(lc_format f) { return !WIDE_SUMS && lc_code_bits(f) == 8 ? 2 : 1; }

// Returns how many quads one integer sum can take without overflowing.
LC_INLINE int chain_length(lc_format f) {
    int quads = LC_QUADS / lc_block_groups(f), bits = lc_code_bits(f);
    return WIDE_SUMS || bits == 8 || bits <= 4 ? quads : lc_min(quads, LC_QUADS >> (bits - 4));
}

// Moves `count` bits of each byte from bit `from` to bit `to`, and clears the others.
LC_INLINE vi move_bits(vi bytes, int from, int count, int to) {
    if (from > to) bytes = vi_shift_right(bytes, from - to);
    if (from < to) bytes = vi_shift_left(bytes, to - from);
    return vi_and(bytes, vi_set(0x01010101u * (((1u << count) - 1) << to)));
}

LC_INLINE vi load_plane(const uint8_t *planes, int plane, int vector) {
    return vi_load(planes + plane * PLANE + vector * sizeof(vi));
}

// Converts 8-bit codes to what the dot product takes: signed or unsigned bytes, or one digit of
// each.
LC_INLINE vi from_bytes(vi bytes, int digit) {
#if DOT_STYLE == DOT_SIGNED
    bytes = vi_xor(bytes, vi_set(0x80808080));
#endif
    return WIDE_SUMS ? bytes : move_bits(bytes, 4 * digit, 4, 0);
}

// Returns the table of a nonlinear type's codes, each from bit `lowest` of its byte.
LC_INLINE vi level_table(lc_format f, int lowest) {
    return move_bits(vi_table(lc_levels(f)), 0, lc_code_bits(f), lowest);
}

// Unpacks one quad of codes for one vector of rows. DOT_UNSIGNED takes codes at the top of their
// bytes; the other styles scale their sums afterwards.
LC_INLINE vi packed_codes(lc_format f, const uint8_t *planes, int digit, int quad, int vector) {
    if (f.bits == 8) return from_bytes(load_plane(planes, quad, vector), digit);
    const int low = lc_low_bits(f.bits), extra = f.bits - low;
    const int lowest = DOT_STYLE == DOT_UNSIGNED ? 8 - lc_code_bits(f) : 0;
    vi codes = move_bits(load_plane(planes, quad % low, vector), quad / low * low, low,
                         f.nonlinear ? 0 : lowest);
    if (f.nonlinear) {
        vi table = level_table(f, lowest);
        return vi_look_up(lc_code_bits(f) == 8 ? from_bytes(table, digit) : table, codes);
    }
    if (extra == 0) return codes;
    vi high = load_plane(planes, low + quad * extra / 8, vector);
    return vi_or(codes, move_bits(high, quad * extra % 8, extra, lowest + low));
}

LC_INLINE int unpacked_index(int digit, int quad, int vector) {
    return (digit * PANEL_VECTORS + vector - vector % TILE_VECTORS) * LC_QUADS +
           quad * TILE_VECTORS + vector % TILE_VECTORS;
}

LC_INLINE vf byte_of(vi word, int byte) {
    return vi_to_float(vi_shift_right_signed(vi_shift_left(word, 24 - 8 * byte), 24));
}

LC_INLINE vi field_of(vi word, int first, int count) {
    return vi_and(vi_shift_right(word, first), vi_set((1 << count) - 1));
}

// Returns the small integer that a unit's factor multiplies, for the scale or the min of group g.
LC_INLINE vf sub_scale(lc_format f, const uint8_t *unit, bool min, int g, int v) {
    const uint8_t *words = unit + 2 * lc_unit_halves(f) * LC_PANEL;
    vi bits;
    switch (f.scaling) {
    case LC_SHORT_SCALES:
        bits = field_of(vi_load_halves((const uint16_t *)unit + LC_PANEL + v * LANES), 2 * g, 2);
        bits = vi_or(vi_shift_left(bits, 4), field_of(load_plane(words, 0, v), 4 * g, 4));
        return vi_to_float(vi_add(bits, vi_set(-32)));
    case LC_SCALES_AND_MINS:
        bits = load_plane(words, min, v);
        if (g < 4) return vi_to_float(field_of(bits, 8 * g, 6));
        return byte_of(
            vi_or(move_bits(load_plane(words, 2, v), 4 * min, 4, 0), move_bits(bits, 6, 2, 4)),
            g - 4);
    case LC_SHORT_HALF_SCALES:
        bits = vi_or(move_bits(load_plane(words, g / 4 % 2, v), g / 8 * 4, 4, 0),
                     move_bits(load_plane(words, 2, v), g / 4 * 2, 2, 4));
        // Takes 32 from each byte, with no borrow from the next.
        return byte_of(vi_xor(vi_add(bits, vi_set(0x60606060)), vi_set(0x80808080)), g % 4);
    case LC_HALF_SCALES_AND_MINS:
        return vi_to_float(field_of(load_plane(words, g / 4, v), g % 4 * 8 + 4 * min, 4));
    default: return byte_of(load_plane(words, g / 4, v), g % 4);
    }
}

// Returns 2^(exponent - 128). The second form is the larger only where that is subnormal.
LC_INLINE vf half_powers(vi exponents) {
    return vf_max(vf_from_bits(vi_shift_left(vi_add(exponents, vi_set(-1)), 23)),
                  vf_from_bits(vi_shift_left(vi_add(exponents, vi_set(1)), 21)));
}

// Reads a unit's header into the factors of its blocks, scaled for 8-bit codes.
LC_INLINE void read_factors(lc_format f, const uint8_t *restrict unit,
                            block_factors *restrict out) {
    const uint16_t *halves = (const uint16_t *)unit;
    const int groups = lc_block_groups(f);
    for (int v = 0; v < PANEL_VECTORS; v++) {
        if (f.scaling == LC_FLOAT_HALF_SCALES) {
            for_unrolled (int g = 0; g < groups; g++)
                out->scales[g][v] = vf_from_bits(load_plane(unit, g, v));
            continue;
        }
        vf factor = lc_has_exponents(f) ? half_powers(vi_load_bytes(unit + v * LANES))
                                        : vf_load_f16(halves + v * LANES);
        vf min_factor = factor;
        if (lc_code_bits(f) < 8)
            factor = vf_mul(factor, vf_set(1.f / (1 << (8 - lc_code_bits(f)))));
        if (lc_has_mins(f))
            min_factor = vf_mul(vf_load_f16(halves + LC_PANEL + v * LANES),
                                vf_set(f.scaling == LC_BLOCK_OFFSETS ? -1.f / 128 : 1.f / 128));
        if (lc_unit_length(f) == LC_BLOCK) {
            out->scales[0][v] = factor;
            if (lc_has_mins(f)) out->mins[0][v] = min_factor;
            continue;
        }
        for_unrolled (int g = 0; g < groups * UNIT_BLOCKS; g++) {
            block_factors *block = out + g / groups;
            block->scales[g % groups][v] = vf_mul(factor, sub_scale(f, unit, false, g, v));
            if (lc_has_mins(f))
                block->mins[g % groups][v] = vf_mul(min_factor, sub_scale(f, unit, true, g, v));
        }
    }
}

// Returns the bytes of each prefetch stream that correspond to one block of a panel.
LC_INLINE int stream_bytes(lc_format f) {
    return lc_row_bytes(f, LC_MAX_UNIT) * LC_PANEL / UNIT_BLOCKS / LC_STREAMS;
}

LC_INLINE int prefetches_per_block(lc_format f) { return lc_ceil_div(stream_bytes(f), 64); }

enum { SPACING = PANEL_VECTORS / TILE_VECTORS };

#ifdef DOT_MATRICES
// Returns what an unpacked chunk holds for a quad: half of the rows, with the codes of two quads.
LC_INLINE vi unpacked_codes(lc_format f, const uint8_t *planes, int digit, int quad, int vector) {
    return two_rows(packed_codes(f, planes, digit, quad & ~1, vector),
                    packed_codes(f, planes, digit, quad | 1, vector), quad % 2);
}

// Computes the dot products of unpacked quads [first, end), for two tokens at a time. A last token
// that is by itself is taken twice.
LC_INLINE void matrix_dots(int tokens, const vi *codes, int first, int end, int vector,
                           const lc_q8_block *x, vi dots[][TILE_VECTORS]) {
    vi sums[TOKEN_TILE][TILE_VECTORS]; // [pair of tokens + half of the rows]
    for_unrolled (int q = first; q < end; q++)
        for_unrolled (int t = 0; t < tokens; t += 2) {
            vi both = two_tokens(x[t].codes, x[t + 1 < tokens ? t + 1 : t].codes, q & ~1);
            for_unrolled (int v = 0; v < TILE_VECTORS; v++)
                sums[t + q % 2][v] = matrix_add(q < first + 2 ? vi_set(0) : sums[t + q % 2][v],
                                                both, codes[unpacked_index(0, q, vector + v)]);
        }
    for_unrolled (int t = 0; t < tokens; t++)
        for_unrolled (int v = 0; v < TILE_VECTORS; v++)
            dots[t][v] = sums_of_token(sums[t & ~1][v], sums[t | 1][v], t % 2);
}
#else
#define unpacked_codes packed_codes
#endif

// Computes the integer dot products of one group of a block, for `tokens` tokens and TILE_VECTORS
// vectors of rows.
LC_INLINE void group_dots(lc_format f, bool unpacked, int tokens, const void *codes, int group,
                          int vector, const lc_q8_block *x, pacer *pacer,
                          vi totals[][TILE_VECTORS]) {
    const int quads = LC_QUADS / lc_block_groups(f), length = chain_length(f);
    for_unrolled (int chain = 0; chain < digits_of(f) * quads / length; chain++) {
        const int digit = chain % digits_of(f),
                  first = group * quads + chain / digits_of(f) * length;
        vi dots[TOKEN_TILE][TILE_VECTORS];
        int end = first + length;
#ifdef DOT_MATRICES
        if (unpacked) matrix_dots(tokens, codes, first, end, vector, x, dots), end = first;
#endif
        for_unrolled (int q = first; q < end; q++) {
            // Prefetches are spread among the arithmetic, which a burst of them would stall.
            const int step = vector / TILE_VECTORS * LC_QUADS + q;
            if (!unpacked && digit == 0 && step % SPACING == 0 &&
                step / SPACING < prefetches_per_block(f))
                prefetch_streams(&pacer->prefetch, pacer->share);
            vi weights[TILE_VECTORS];
            for_unrolled (int v = 0; v < TILE_VECTORS; v++)
                weights[v] = unpacked ? ((const vi *)codes)[unpacked_index(digit, q, vector + v)]
                                      : packed_codes(f, codes, digit, q, vector + v);
            for_unrolled (int t = 0; t < tokens; t++) {
                vi quad = dot_operand(x[t].codes, q);
                for_unrolled (int v = 0; v < TILE_VECTORS; v++)
                    dots[t][v] = q == first ? dot_start(weights[v], quad, q)
                                            : dot_add(dots[t][v], weights[v], quad, q);
            }
        }
        for_unrolled (int t = 0; t < tokens; t++)
            for_unrolled (int v = 0; v < TILE_VECTORS; v++) {
                vi sum = dot_finish(dots[t][v], 8 - lc_code_bits(f) + 4 * digit);
#if DOT_STYLE == DOT_SIGNED
                // Puts back the 128 that was taken from each code to make it signed.
                if (lc_code_bits(f) == 8)
                    for_unrolled (int q = first; q < first + length; q += 4)
                        sum = vi_add(sum, vi_set(128 * sum_of_16(x[t].codes + 4 * q)));
#endif
                totals[t][v] = chain ? vi_add(totals[t][v], sum) : sum;
            }
        // Makes the next chain load its activations again, which is cheaper than spilling them.
        COMPILER_BARRIER();
    }
}

// A tile's float sums: in registers if the set has enough of them, and else in the caller's memory.
typedef struct {
    float *memory;
    vf held[SUMS_IN_REGISTERS ? TOKEN_TILE : 1][PANEL_VECTORS];
} tile_sums;

LC_INLINE vf get_sum(const tile_sums *s, int t, int v) {
    return SUMS_IN_REGISTERS ? s->held[t][v] : vf_load(s->memory + t * LC_PANEL + v * LANES);
}

LC_INLINE void set_sum(tile_sums *s, int t, int v, vf sum) {
    if (SUMS_IN_REGISTERS) s->held[t][v] = sum;
    else vf_store(s->memory + t * LC_PANEL + v * LANES, sum);
}

LC_INLINE void load_sums(tile_sums *s, int tokens, float *memory, bool fresh) {
    s->memory = memory;
    for_unrolled (int i = 0; i < tokens * PANEL_VECTORS; i++)
        if (fresh || SUMS_IN_REGISTERS)
            set_sum(s, i / PANEL_VECTORS, i % PANEL_VECTORS,
                    fresh ? vf_set(0) : vf_load(memory + i * LANES));
}

LC_INLINE void store_sums(const tile_sums *s, int tokens) {
    if (!SUMS_IN_REGISTERS) return;
    for_unrolled (int i = 0; i < tokens * PANEL_VECTORS; i++)
        vf_store(s->memory + i * LANES, get_sum(s, i / PANEL_VECTORS, i % PANEL_VECTORS));
}

// Adds one block's contribution to a tile's sums. `codes` is packed planes unless `unpacked`.
LC_INLINE void block_product(lc_format f, bool unpacked, int tokens, const void *codes,
                             const block_factors *factors, const lc_q8_block *x, pacer *pacer,
                             tile_sums *sums) {
    for_unrolled (int vector = 0; vector < PANEL_VECTORS; vector += TILE_VECTORS)
        for_unrolled (int g = 0; g < lc_block_groups(f); g++) {
            vi dots[TOKEN_TILE][TILE_VECTORS];
            group_dots(f, unpacked, tokens, codes, g, vector, x, pacer, dots);
            for_unrolled (int t = 0; t < tokens; t++) {
                vf scale = vf_set(x[t].scale);
                vf offset = vf_set(lc_block_groups(f) == 1 ? x[t].offset : x[t].half_offsets[g]);
                for_unrolled (int v = vector; v < vector + TILE_VECTORS; v++) {
                    vf dot = vi_to_float(dots[t][v - vector]), sum = get_sum(sums, t, v);
                    if (lc_has_mins(f)) {
                        sum = vf_fma(vf_mul(dot, scale), factors->scales[g][v], sum);
                        sum = vf_fma(offset, factors->mins[g][v], sum);
                    } else {
                        sum = vf_fma(vf_fma(dot, scale, offset), factors->scales[g][v], sum);
                    }
                    set_sum(sums, t, v, vf_in_order(sum));
                }
            }
        }
}

// Multiplies one tile of tokens by the whole panel, unpacking it in registers. With each block it
// prefetches a fixed number of lines, moving on by the pacer's share for each.
LC_INLINE void one_tile(lc_format f, int tokens, const lc_code_product *p, int first_token,
                        pacer *pacer) {
    const int unit_blocks = lc_unit_length(f) / LC_BLOCK;
    const lc_q8_block *x = p->x + first_token * p->n_blocks;
    const uint8_t *at = p->panel;
    tile_sums sums;
    load_sums(&sums, tokens, p->sums + first_token * LC_PANEL, true);
    for (int64_t left = p->n_blocks; left > 0; left -= unit_blocks) {
        block_factors factors[UNIT_BLOCKS];
        read_factors(f, at, factors);
        at += lc_header_bytes(f) * LC_PANEL;
        for_rolled (int b = 0; b < unit_blocks; b++) {
            block_product(f, false, tokens, at, &factors[b], x, pacer, &sums);
            at += f.bits * PLANE;
            x += TOKEN_TILE;
        }
    }
    store_sums(&sums, tokens);
}

LC_INLINE int unpacked_vectors(lc_format f) { return digits_of(f) * LC_QUADS * PANEL_VECTORS; }

// What the passes over one chunk share: its unpacking, and then each tile.
typedef struct {
    unpacked_chunk *chunk;
    pacer pacer;
    int n_blocks;
    bool first;
} chunk_pass;

// Unpacks a chunk of blocks from `at`, and returns the address after them.
LC_INLINE const uint8_t *unpack(lc_format f, const uint8_t *at, chunk_pass *pass) {
    unpacked_chunk *chunk = pass->chunk;
    for_rolled (int b = 0; b < pass->n_blocks; b++, at += f.bits * PLANE) {
        prefetch_share(&pass->pacer);
        if (b % (lc_unit_length(f) / LC_BLOCK) == 0) {
            read_factors(f, at, &chunk->factors[b]);
            at += lc_header_bytes(f) * LC_PANEL;
        }
        vi *codes = chunk->codes + b * unpacked_vectors(f);
        for_unrolled (int v = 0; v < PANEL_VECTORS; v++)
            for_unrolled (int q = 0; q < LC_QUADS; q++)
                for_unrolled (int digit = 0; digit < digits_of(f); digit++)
                    codes[unpacked_index(digit, q, v)] = unpacked_codes(f, at, digit, q, v);
    }
    return at;
}

// Multiplies one tile of tokens by the unpacked chunk, while prefetching the next tile's
// activations, which are `next_x` bytes on.
LC_INLINE void unpacked_tile(lc_format f, chunk_pass *pass, const lc_q8_block *x, float *memory,
                             intptr_t next_x) {
    const vi *codes = pass->chunk->codes;
    const block_factors *factors = pass->chunk->factors, *end = factors + pass->n_blocks;
    tile_sums sums;
    if (pass->first) load_sums(&sums, TOKEN_TILE, memory, true);
    else load_sums(&sums, TOKEN_TILE, memory, false);
    for_rolled (; factors < end; factors++, codes += unpacked_vectors(f), x += TOKEN_TILE) {
        prefetch_share(&pass->pacer);
        for_unrolled (size_t line = 0; line < TOKEN_TILE * sizeof *x; line += 64)
            lc_prefetch_line(x, next_x + line);
        block_product(f, true, TOKEN_TILE, codes, factors, x, NULL, &sums);
    }
    store_sums(&sums, TOKEN_TILE);
}

// Multiplies one or two tokens of a tile that is not whole by the unpacked chunk.
LC_INLINE void unpacked_rest(lc_format f, int tokens, const chunk_pass *pass, const lc_q8_block *x,
                             float *memory) {
    const vi *codes = pass->chunk->codes;
    const block_factors *factors = pass->chunk->factors, *end = factors + pass->n_blocks;
    tile_sums sums;
    if (pass->first) load_sums(&sums, tokens, memory, true);
    else load_sums(&sums, tokens, memory, false);
    for_rolled (; factors < end; factors++, codes += unpacked_vectors(f), x += TOKEN_TILE)
        block_product(f, true, tokens, codes, factors, x, NULL, &sums);
    store_sums(&sums, tokens);
}

LC_INLINE void many_tiles(lc_format f, const lc_code_product *p) {
    const int n_tiles = p->n_tokens / TOKEN_TILE;
    const int64_t depth = p->n_blocks;
    chunk_pass pass = {p->scratch,
                       .pacer = {p->prefetch, lc_ceil_div(stream_bytes(f), 1 + n_tiles), 0}};
    const uint8_t *at = p->panel;
    for (int64_t first = 0; first < depth; first += CHUNK) {
        pass.n_blocks = lc_min(CHUNK, depth - first);
        pass.first = first == 0;
        at = unpack(f, at, &pass);
        for (int tile = 0; tile < n_tiles; tile++)
            unpacked_tile(f, &pass, p->x + (tile * depth + first) * TOKEN_TILE,
                          p->sums + tile * TOKEN_TILE * LC_PANEL,
                          depth * TOKEN_TILE * sizeof *p->x);
        const lc_q8_block *x = p->x + (n_tiles * depth + first) * TOKEN_TILE;
        for (int t = n_tiles * TOKEN_TILE; t < p->n_tokens; t += 2, x += 2)
            if (t + 1 < p->n_tokens) unpacked_rest(f, 2, &pass, x, p->sums + t * LC_PANEL);
            else unpacked_rest(f, 1, &pass, x, p->sums + t * LC_PANEL);
    }
}

LC_INLINE void few_tiles(lc_format f, const lc_code_product *p) {
    const int n_prefetches = prefetches_per_block(f) * lc_ceil_div(p->n_tokens, TOKEN_TILE);
    pacer pacer = {p->prefetch, lc_ceil_div(stream_bytes(f), n_prefetches), 0};
    for_rolled (int first = 0; first < p->n_tokens; first += TOKEN_TILE) {
        const int tokens = lc_min(TOKEN_TILE, p->n_tokens - first);
        for_unrolled (int n = 1; n <= TOKEN_TILE; n++)
            if (tokens == n) one_tile(f, n, p, first, &pacer);
    }
}

LC_INLINE void multiply_codes_of(lc_format f, const lc_code_product *p) {
    if (p->n_tokens > FEW_TILES * TOKEN_TILE) many_tiles(f, p);
    else few_tiles(f, p);
}
_Static_assert(LC_MAX_PRODUCT_TOKENS % TOKEN_TILE == 0, "a range of tokens is whole tiles");

#define INSTANCE(name, number, bits, scaling, nonlinear)                                           \
    __attribute__((noinline)) static void multiply_##name(const lc_code_product *p) {              \
        multiply_codes_of(LC_FORMAT(bits, scaling, nonlinear), p);                                 \
    }
LC_TUNED_TYPES(INSTANCE)
INSTANCE(WIDE, LC_TYPE_WIDE, 8, LC_FLOAT_HALF_SCALES, false)

static void multiply_codes(const lc_code_product *p) {
#define DISPATCH(name, ...)                                                                        \
    case LC_TYPE_##name: multiply_##name(p); break;
    switch (p->type) {
        LC_TUNED_TYPES(DISPATCH)
        DISPATCH(WIDE, )
    }
}
