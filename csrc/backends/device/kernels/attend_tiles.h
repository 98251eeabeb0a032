// Attention for a tile of query rows, as in prefill, with an online softmax over a page at a time.
// Heads are padded to SIZE dimensions. Its two products take float16 and sum in float32. Each warp
// of 32 threads has 16 rows.
#include "pages.h"

// Strides and offsets count fours of float16s. The padding avoids bank conflicts.
CONSTANT uint BY_DIMENSION = SIZE / 4u + 2u, BY_KEY = PAGE / 4u + 2u;
CONSTANT uint KEYS_START = LC_QUERY_TILE * BY_KEY, VALUES_START = KEYS_START + PAGE * BY_DIMENSION;

// Shared memory has the softmax weights as [row][key], the keys as [key][dimension], and the values
// as [dimension][key].
SHARED(uvec2 halves[VALUES_START + SIZE * BY_KEY];)
#include "fragments.h"

// Copies a page's keys and values to shared memory. A thread transposes squares of four tokens by
// four dimensions; half of the threads take keys, and half values.
FUNCTION void stage_page(address head, uint n_keys) {
    bool of_keys = THREAD < 128u;
    uint in_page = THREAD % 8u * 4u;
    for_unrolled (uint part = 0u; part < SIZE; part += 64u) {
        uint d = part + THREAD % 128u / 8u * 4u;
        vec4 square[4];
        for_unrolled (uint i = 0u; i < 4u; i++) {
            if (of_keys)
                square[i] = d + i < p.head_size ? load_keys(head, in_page, d + i) : vec4(0.f);
            else
                square[i] = in_page + i < n_keys && d < p.head_size
                                ? load_values(head, in_page + i, d)
                                : vec4(0.f);
        }
        for_unrolled (uint i = 0u; i < 4u; i++)
            s.halves[of_keys ? KEYS_START + (in_page + i) * BY_DIMENSION + d / 4u
                             : VALUES_START + (d + i) * BY_KEY + in_page / 4u] =
                as_halves(vec4(square[0][i], square[1][i], square[2][i], square[3][i]));
    }
}

a_fragment queries[SIZE / 4u / FRAGMENT_FOURS];

// Loads the warp's queries into fragments, 32 dimensions at a time, through the shared memory of
// the softmax weights.
FUNCTION void load_queries(uvec2 tile, uint head) {
    uint warp_row = THREAD / 32u * 16u;
    for_unrolled (uint part = 0u; part < SIZE / 32u; part++) {
        for (uint r = warp_row + THREAD % 32u / 8u; r < warp_row + 16u; r += 4u) {
            vec4 four;
            for_unrolled (uint i = 0u; i < 4u; i++) {
                uint d = 32u * part + THREAD % 8u * 4u + i;
                four[i] = d < p.head_size && r < tile[1] ? load_query(tile[0] + r, head, d) : 0.f;
            }
            s.halves[r * BY_KEY + THREAD % 8u] = as_halves(four);
        }
        warp_barrier();
        for_unrolled (uint k = 0u; k < 8u; k += FRAGMENT_FOURS)
            queries[(8u * part + k) / FRAGMENT_FOURS] =
                load_a_fragment(warp_row * BY_KEY + k, BY_KEY);
        warp_barrier();
    }
}

FUNCTION void run() {
    // The last tiles of a prompt have the most keys, so they start first.
    uint head = GROUP % p.n_heads, warp_row = THREAD / 32u * 16u, pair = THREAD % 4u;
    uvec2 tile = load_words2(p.tiles + (p.n_tiles - 1u - GROUP / p.n_heads) * 8u);
    load_queries(tile, head);
    // A thread has two rows, eight apart, and in each fragment two neighbouring columns of both.
    uint thread_row = warp_row + THREAD % 32u / 4u, rows[2];
    token_info at[2];
    for_unrolled (uint r = 0u; r < 2u; r++) {
        rows[r] = tile[0] + min(thread_row + 8u * r, tile[1] - 1u);
        at[r] = token_info_of(rows[r] / p.gqa_ratio);
    }
    uint first = token_info_of(tile[0] / p.gqa_ratio).first,
         end = token_info_of((tile[0] + tile[1] - 1u) / p.gqa_ratio).end;
    vec2 max_score = vec2(NO_SCORE), total = vec2(0.f);
    vec4 sums[SIZE / 8u];
    for_unrolled (uint n = 0u; n < SIZE / 8u; n++) sums[n] = vec4(0.f);

    for (uint base = first / PAGE * PAGE; base < end; base += PAGE) {
        stage_page(head_at(at[0], base, head), end - base);
        barrier();
        vec4 scores[4];
        for_unrolled (uint n = 0u; n < 4u; n++) {
            scores[n] = vec4(0.f);
            for_unrolled (uint k = 0u; k < SIZE / 4u; k += FRAGMENT_FOURS)
                scores[n] = multiply_add(
                    queries[k / FRAGMENT_FOURS],
                    load_b_fragment(KEYS_START + 8u * n * BY_DIMENSION + k, BY_DIMENSION),
                    scores[n]);
        }
        bool plain =
            p.cap == 0.f && p.bias == 0u && base >= at[1].first && base + PAGE <= at[0].end;
        if (!plain) {
            for_unrolled (uint i = 0u; i < 16u; i++) {
                uint key = base + i / 4u * 8u + 2u * pair + i % 2u, r = i / 2u % 2u;
                // Twice NO_SCORE has no weight even in a row that has seen no key yet.
                scores[i / 4u][i % 4u] =
                    key >= at[r].first && key < at[r].end
                        ? cap_and_bias(scores[i / 4u][i % 4u], at[r], key, rows[r], head)
                        : 2.f * NO_SCORE;
            }
        }
        vec2 new_max = max_score;
        for_unrolled (uint i = 0u; i < 16u; i++)
            new_max[i / 2u % 2u] = max(new_max[i / 2u % 2u], scores[i / 4u][i % 4u]);
        new_max = across_four(new_max, true);
        vec2 correction =
            vec2(exponential(max_score[0] - new_max[0]), exponential(max_score[1] - new_max[1]));
        max_score = new_max;
        total = total * correction;
        for_unrolled (uint i = 0u; i < 8u; i++) {
            uint n = i / 2u, r = i % 2u;
            vec2 two = vec2(exponential(scores[n][2u * r] - max_score[r]),
                            exponential(scores[n][2u * r + 1u] - max_score[r]));
            total[r] += two[0] + two[1];
            s.halves[(thread_row + 8u * r) * BY_KEY + 2u * n + pair / 2u][pair % 2u] =
                packHalf2x16(two);
        }
        warp_barrier();
        for_unrolled (uint n = 0u; n < SIZE / 8u; n++)
            sums[n] = sums[n] * vec4(correction[0], correction[0], correction[1], correction[1]);
        for_unrolled (uint k = 0u; k < PAGE / 4u; k += FRAGMENT_FOURS) {
            a_fragment weights = load_a_fragment(warp_row * BY_KEY + k, BY_KEY);
            for_unrolled (uint n = 0u; n < SIZE / 8u; n++)
                sums[n] = multiply_add(
                    weights, load_b_fragment(VALUES_START + 8u * n * BY_KEY + k, BY_KEY), sums[n]);
        }
        barrier();
    }

    total = across_four(total, false);
    for_unrolled (uint r = 0u; r < 2u; r++) {
        if (thread_row + 8u * r >= tile[1]) continue;
        address result = element(p.result, query_of(rows[r], head), p.head_size, 0u);
        float inverse = 1.f / total[r];
        for_unrolled (uint i = 0u; i < SIZE / 4u; i++) {
            uint d = i / 2u * 8u + 2u * pair + i % 2u;
            if (d < p.head_size)
                store_float(result + 4u * d, sums[i / 2u][2u * r + i % 2u] * inverse);
        }
    }
}
