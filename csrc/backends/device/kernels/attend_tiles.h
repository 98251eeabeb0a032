// Attention for a tile of query rows, a page at a time, with heads padded to SIZE dimensions. Its
// two products take float16 and sum in float32. Each team of 32 threads has 16 rows.
#include "pages.h"

// In fours of halves. The padding spreads rows over the banks.
CONSTANT uint BY_DIMENSION = SIZE / 4u + 2u, BY_KEY = PAGE / 4u + 2u;
CONSTANT uint KEYS_START = LC_QUERY_TILE * BY_KEY, VALUES_START = KEYS_START + PAGE * BY_DIMENSION;

// The weights as [row][key], the keys as [key][dimension], and the values as [dimension][key].
SHARED(uvec2 halves[VALUES_START + SIZE * BY_KEY];)
#include "fragments.h"

// A thread turns squares of four tokens by four dimensions: half of the threads keys, half values.
FUNCTION void stage_page(address head, uint n_keys) {
    bool of_keys = THREAD < 128u;
    uint slot = THREAD % 8u * 4u;
    for_unrolled (uint part = 0u; part < SIZE; part += 64u) {
        uint d = part + THREAD % 128u / 8u * 4u;
        vec4 square[4];
        for_unrolled (uint i = 0u; i < 4u; i++) {
            if (of_keys) square[i] = d + i < p.head_size ? load_keys(head, slot, d + i) : vec4(0.f);
            else
                square[i] = slot + i < n_keys && d < p.head_size ? load_values(head, slot + i, d)
                                                                 : vec4(0.f);
        }
        for_unrolled (uint i = 0u; i < 4u; i++)
            s.halves[of_keys ? KEYS_START + (slot + i) * BY_DIMENSION + d / 4u
                             : VALUES_START + (d + i) * BY_KEY + slot / 4u] =
                as_halves(vec4(square[0][i], square[1][i], square[2][i], square[3][i]));
    }
}

tall_fragment queries[SIZE / 4u / FRAGMENT_FOURS];

// They pass through the place of the weights, 32 dimensions at a time.
FUNCTION void load_queries(uvec2 tile, uint head) {
    uint team_row = THREAD / 32u * 16u;
    for_unrolled (uint part = 0u; part < SIZE / 32u; part++) {
        for (uint r = team_row + THREAD % 32u / 8u; r < team_row + 16u; r += 4u) {
            vec4 four;
            for_unrolled (uint i = 0u; i < 4u; i++) {
                uint d = 32u * part + THREAD % 8u * 4u + i;
                four[i] = d < p.head_size && r < tile[1] ? load_query(tile[0] + r, head, d) : 0.f;
            }
            s.halves[r * BY_KEY + THREAD % 8u] = as_halves(four);
        }
        team_barrier();
        for_unrolled (uint k = 0u; k < 8u; k += FRAGMENT_FOURS)
            queries[(8u * part + k) / FRAGMENT_FOURS] = load_tall(team_row * BY_KEY + k, BY_KEY);
        team_barrier();
    }
}

FUNCTION void run() {
    // The last tiles of a prompt have the most keys, so they start first.
    uint head = GROUP % p.n_heads, team_row = THREAD / 32u * 16u, pair = THREAD % 4u;
    uvec2 tile = load_words2(p.tiles + (p.n_tiles - 1u - GROUP / p.n_heads) * 8u);
    load_queries(tile, head);
    // A thread has two rows, eight apart, and in each fragment two neighbouring columns of both.
    uint own_row = team_row + THREAD % 32u / 4u, rows[2];
    place at[2];
    for_unrolled (uint r = 0u; r < 2u; r++) {
        rows[r] = tile[0] + min(own_row + 8u * r, tile[1] - 1u);
        at[r] = place_of(rows[r] / p.n_sharing);
    }
    uint first = place_of(tile[0] / p.n_sharing).first,
         end = place_of((tile[0] + tile[1] - 1u) / p.n_sharing).end;
    vec2 largest = vec2(NO_SCORE), total = vec2(0.f);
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
                    load_short(KEYS_START + 8u * n * BY_DIMENSION + k, BY_DIMENSION), scores[n]);
        }
        bool plain =
            p.cap == 0.f && p.bias == 0u && base >= at[1].first && base + PAGE <= at[0].end;
        if (!plain) {
            for_unrolled (uint i = 0u; i < 16u; i++) {
                uint key = base + i / 4u * 8u + 2u * pair + i % 2u, r = i / 2u % 2u;
                // Twice NO_SCORE has no weight even in a row that has seen no key yet.
                scores[i / 4u][i % 4u] =
                    key >= at[r].first && key < at[r].end
                        ? adjusted(scores[i / 4u][i % 4u], at[r], key, rows[r], head)
                        : 2.f * NO_SCORE;
            }
        }
        vec2 highest = largest;
        for_unrolled (uint i = 0u; i < 16u; i++)
            highest[i / 2u % 2u] = max(highest[i / 2u % 2u], scores[i / 4u][i % 4u]);
        highest = across_four(highest, true);
        vec2 kept =
            vec2(exponential(largest[0] - highest[0]), exponential(largest[1] - highest[1]));
        largest = highest;
        total = total * kept;
        for_unrolled (uint i = 0u; i < 8u; i++) {
            uint n = i / 2u, r = i % 2u;
            vec2 two = vec2(exponential(scores[n][2u * r] - largest[r]),
                            exponential(scores[n][2u * r + 1u] - largest[r]));
            total[r] += two[0] + two[1];
            s.halves[(own_row + 8u * r) * BY_KEY + 2u * n + pair / 2u][pair % 2u] =
                packHalf2x16(two);
        }
        team_barrier();
        for_unrolled (uint n = 0u; n < SIZE / 8u; n++)
            sums[n] = sums[n] * vec4(kept[0], kept[0], kept[1], kept[1]);
        for_unrolled (uint k = 0u; k < PAGE / 4u; k += FRAGMENT_FOURS) {
            tall_fragment weights = load_tall(team_row * BY_KEY + k, BY_KEY);
            for_unrolled (uint n = 0u; n < SIZE / 8u; n++)
                sums[n] = multiply_add(
                    weights, load_short(VALUES_START + 8u * n * BY_KEY + k, BY_KEY), sums[n]);
        }
        barrier();
    }

    total = across_four(total, false);
    for_unrolled (uint r = 0u; r < 2u; r++) {
        if (own_row + 8u * r >= tile[1]) continue;
        address result = element(p.result, query_of(rows[r], head), p.head_size, 0u);
        float inverse = 1.f / total[r];
        for_unrolled (uint i = 0u; i < SIZE / 4u; i++) {
            uint d = i / 2u * 8u + 2u * pair + i % 2u;
            if (d < p.head_size)
                store_float(result + 4u * d, sums[i / 2u][2u * r + i % 2u] * inverse);
        }
    }
}
