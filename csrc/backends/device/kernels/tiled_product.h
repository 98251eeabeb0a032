// A product with many tokens, as in prefill. A workgroup takes a tile of them and a tile of the
// weight's rows through shared memory as float16, a step of the depth at a time. Its sums are
// float32.
#include "product.h"

// Strides and offsets count fours of float16s. The padding avoids bank conflicts.
CONSTANT uint STRIDE = LC_TILE_STEP / 4u + 2u, WEIGHTS_START = LC_TILE_TOKENS * STRIDE;

SHARED(uvec2 halves[WEIGHTS_START + LC_TILE_ROWS * STRIDE];)
#include "fragments.h"

// The next step is prefetched into these registers while this one is multiplied.
uvec4 tokens[4], low, high;
header block_header;

// Returns the block of weights that this thread loads in a step. Past the end of the depth the
// tokens are 0, so any block will do.
FUNCTION uint block_at(uint step) {
    return min(2u * step + THREAD % 16u / 8u, (p.depth - 1u) / BLOCK);
}

FUNCTION void fetch(four_rows rows, uint first_token, uint step) {
    uint stride = ceil_div(p.depth, LC_TILE_STEP) * LC_TILE_STEP / 2u, block = block_at(step);
    for_unrolled (uint i = 0u; i < 4u; i++) {
        uint token = min(first_token + 32u * i + THREAD / 8u, p.n_tokens - 1u);
        tokens[i] =
            load_words4(element(p.x, token, stride, step * LC_TILE_STEP / 2u + THREAD % 8u * 4u));
    }
    block_header = fetch_header(rows, block);
    low = fetch_plane(rows, block, low_plane(THREAD % 8u, 0u));
    high = FLOATS || HIGH_BITS != 0u ? fetch_plane(rows, block, high_plane(THREAD % 8u, 0u)) : low;
}

FUNCTION void stage(uint step) {
    for_unrolled (uint i = 0u; i < 4u; i++)
        stage_eight((32u * i + THREAD / 8u) * STRIDE + THREAD % 8u * 2u, tokens[i]);
    uint q = THREAD % 8u;
    scaling f = scaling_of(block_header, block_at(step), q * SCALE_GROUPS / 8u);
    vec4 columns[4];
    for_unrolled (uint j = 0u; j < 4u; j++) {
        columns[j] = column_codes(low, high, q, j);
        if (!FLOATS) columns[j] = f.scale * columns[j] - f.offset;
    }
    for_unrolled (uint r = 0u; r < 4u; r++)
        s.halves[WEIGHTS_START + (THREAD / 16u * 4u + r) * STRIDE + THREAD % 16u] =
            as_halves(vec4(columns[0][r], columns[1][r], columns[2][r], columns[3][r]));
}

FUNCTION void run() {
    uint n_ranges = ceil_div(p.n_tokens, LC_TILE_TOKENS),
         first_token = GROUP % n_ranges * LC_TILE_TOKENS;
    weight_rows own = rows_of_group(GROUP / n_ranges, LC_TILE_ROWS);
    uint all_rows = p.rows[own.weight], n_steps = ceil_div(p.depth, LC_TILE_STEP);
    four_rows rows =
        rows_at(p.weights[own.weight],
                min(own.first_row + THREAD / 16u * 4u, (all_rows - 1u) & ~3u), p.depth);
    // Each warp of 32 threads has 32 tokens and 32 rows.
    uint warp_token = THREAD / 64u * 32u, warp_row = THREAD / 32u % 2u * 32u;
    vec4 sums[2][4];
    for_unrolled (uint i = 0u; i < 8u; i++) sums[i / 4u][i % 4u] = vec4(0.f);

    fetch(rows, first_token, 0u);
    for (uint step = 0u; step < n_steps; step++) {
        stage(step);
        barrier();
        if (step + 1u < n_steps) fetch(rows, first_token, step + 1u);
        for_unrolled (uint k = 0u; k < LC_TILE_STEP / 4u; k += FRAGMENT_FOURS) {
            a_fragment a[2];
            for_unrolled (uint m = 0u; m < 2u; m++)
                a[m] = load_a_fragment((warp_token + 16u * m) * STRIDE + k, STRIDE);
            for_unrolled (uint n = 0u; n < 4u; n++) {
                b_fragment b =
                    load_b_fragment(WEIGHTS_START + (warp_row + 8u * n) * STRIDE + k, STRIDE);
                for_unrolled (uint m = 0u; m < 2u; m++)
                    sums[m][n] = multiply_add(a[m], b, sums[m][n]);
            }
        }
        barrier();
    }

    // The sums leave through shared memory, so that a warp's writes are coalesced.
    for_unrolled (uint m = 0u; m < 2u; m++) {
        uint warp_start = THREAD / 32u * 16u * 20u, lane = THREAD % 32u;
        for_unrolled (uint i = 0u; i < 8u; i++) {
            vec4 four = sums[m][i / 2u];
            s.halves[warp_start + (i % 2u * 8u + lane / 4u) * 20u + i / 2u * 4u + lane % 4u] =
                uvec2(floatBitsToUint(four[i % 2u * 2u]), floatBitsToUint(four[i % 2u * 2u + 1u]));
        }
        warp_barrier();
        uint token = first_token + warp_token + 16u * m, row = own.first_row + warp_row + lane;
        for (uint t = 0u; t < 16u && token + t < p.n_tokens && row < all_rows; t++) {
            float sum = uintBitsToFloat(s.halves[warp_start + t * 20u + lane / 2u][lane % 2u]);
            store_float(
                element(p.results[own.weight], token + t, all_rows, row),
                epilogue(own.weight, token + t, row, sum * load_float(p.norm + 4u * (token + t))));
        }
        warp_barrier();
    }
}
