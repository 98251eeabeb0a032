// A product with SIZE tokens, as in decode, which is bound by reading the weights. It is all
// float32.
//
// Each thread has four rows of weights and one slice of the depth. The slices move along the depth
// a block each at a time, and their sums are added up at the end. A fused norm's scale is applied
// to those sums, so that the tokens are read only once.
#include "product.h"
#include "rows.h"

CONSTANT uint MAX_SLICES = SIZE == 1u ? 64u : 32u;
// A staged block is its eight quads and then the sums of its quarters, which also avoid bank
// conflicts.
CONSTANT uint STAGED = 9u;

SHARED(vec4 staged[SIZE * MAX_SLICES * STAGED];)

// Copies the next `n_slices` blocks of token t to shared memory, times any norm weight. Returns
// this thread's share of their sum of squares.
FUNCTION float stage(uint t, address row, uint first_block, uint n_slices) {
    uint part = (THREAD + t * 128u) % LC_GROUP_SIZE, column = first_block * BLOCK + 8u * part;
    if (part >= 4u * n_slices) return 0.f;
    uint at = (t * MAX_SLICES + part / 4u) * STAGED;
    vec4 squares = vec4(0.f), sums = vec4(0.f);
    for_unrolled (uint i = 0u; i < 2u; i++) {
        vec4 x = load_four(row, column + 4u * i, p.depth);
        squares += x * x;
        if (p.norm != 0u) x = x * load_four(p.norm, column + 4u * i, p.depth);
        sums += x;
        s.staged[at + part % 4u * 2u + i] = x;
    }
    s.staged[at + 8u][part % 4u] = sum_of(sums);
    return sum_of(squares);
}

uvec4 planes[BITS];
header block_header;
vec4 sums[SIZE];

FUNCTION void fetch(four_rows rows, uint block) {
    if (block * BLOCK >= p.depth) return;
    block_header = fetch_header(rows, block);
    for_unrolled (uint i = 0u; i < BITS; i++) planes[i] = fetch_plane(rows, block, i);
}

FUNCTION void multiply(uint block, uint slice) {
    for_unrolled (uint group = 0u; group < SCALE_GROUPS; group++) {
        vec4 dots[SIZE];
        for_unrolled (uint t = 0u; t < SIZE; t++) dots[t] = vec4(0.f);
        for_unrolled (uint i = 0u; i < 8u / SCALE_GROUPS; i++) {
            uint q = group * 4u + i;
            vec4 x[SIZE];
            for_unrolled (uint t = 0u; t < SIZE; t++)
                x[t] = s.staged[(t * MAX_SLICES + slice) * STAGED + q];
            for_unrolled (uint j = 0u; j < 4u; j++) {
                vec4 codes = column_codes(planes[low_plane(q, j)], planes[high_plane(q, j)], q, j);
                for_unrolled (uint t = 0u; t < SIZE; t++) dots[t] += codes * x[t][j];
            }
        }
        scaling f = scaling_of(block_header, block, group);
        for_unrolled (uint t = 0u; t < SIZE; t++) {
            vec4 quarters = s.staged[(t * MAX_SLICES + slice) * STAGED + 8u];
            float total = SCALE_GROUPS == 1u ? sum_of(quarters)
                                             : quarters[2u * group] + quarters[2u * group + 1u];
            sums[t] += FLOATS ? dots[t] : f.scale * dots[t] - f.offset * total;
        }
    }
}

FUNCTION float total_of(uint t, uint row, uint n_quads) {
    vec4 totals = vec4(0.f);
    for (uint thread = row / 4u; thread < LC_GROUP_SIZE; thread += 4u * n_quads)
        for_unrolled (uint i = 0u; i < 4u; i++)
            totals[i] += s.staged[t * LC_GROUP_SIZE + thread + i * n_quads][row % 4u];
    return sum_of(totals);
}

FUNCTION void run() {
    bool gated = (p.mode & LC_MODE_GATED) != 0u;
    uint n_quads = (p.mode & LC_MODE_WIDE) != 0u ? 8u : 4u, n_slices = LC_GROUP_SIZE / n_quads;
    uint n_rows = gated ? 2u * n_quads : 4u * n_quads, n_choices = p.mode >> LC_MODE_CHOICES;
    uint n_ranges = ceil_div(p.n_tokens, SIZE), first_token = GROUP % n_ranges * SIZE;
    weight_rows own = rows_of_group(GROUP / n_ranges, n_rows);
    uint all_rows = p.rows[own.weight], start = 0u;
    if (n_choices != 0u) {
        wait_for_inputs();
        start = load_word(element(p.other, first_token, 1u, 0u)) * all_rows;
    }
    // An expert's rows need not start at a quad.
    uint first_row = (start & ~3u) + own.first_row, quad = THREAD % n_quads,
         slice = THREAD / n_quads;
    // Vulkan lets arguments be indexed only by what all threads agree on.
    four_rows rows =
        rows_at(4u * quad < n_rows ? p.weights[own.weight] : p.weights[1],
                min(first_row + 4u * quad % n_rows, (start + all_rows - 1u) & ~3u), p.depth);
    // No kernel writes weights, so these can be loading while the previous kernel finishes.
    fetch(rows, slice);
    wait_for_inputs();

    float squares[SIZE];
    for_unrolled (uint t = 0u; t < SIZE; t++) {
        sums[t] = vec4(0.f);
        squares[t] = 0.f;
    }
    for (uint first = 0u; first * BLOCK < p.depth; first += n_slices) {
        for_unrolled (uint t = 0u; t < SIZE; t++) {
            uint token = min(first_token + t, p.n_tokens - 1u) / max(n_choices, 1u);
            squares[t] += stage(t, element(p.x, token, p.depth, 0u), first, n_slices);
        }
        barrier();
        if ((first + slice) * BLOCK < p.depth) multiply(first + slice, slice);
        fetch(rows, first + n_slices + slice);
        barrier();
    }

    uint own_token = THREAD / n_rows, row = THREAD % n_rows;
    float scale = 1.f;
    for_unrolled (uint t = 0u; t < SIZE; t++) {
        s.staged[t * LC_GROUP_SIZE + THREAD] = sums[t];
        if (p.norm == 0u) continue;
        float total = group_sum(squares[t]);
        if (t == own_token) scale = inversesqrt(total / float(p.depth) + p.epsilon);
    }
    barrier();
    uint token = first_token + own_token, column = first_row + row - start;
    if (own_token >= SIZE || token >= p.n_tokens || column >= all_rows) return;
    float result = epilogue(own.weight, token, column, total_of(own_token, row, n_quads) * scale);
    if (gated) result *= biased(1u, column, total_of(own_token, n_rows + row, n_quads) * scale);
    store_float(element(p.results[own.weight], token, all_rows, column), result);
}
