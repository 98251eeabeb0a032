// Attention for up to four query rows, as in decode, which is bound by reading the KV cache. It
// takes an online softmax over chunks of keys, all in float32. A vec4 here has a component for each
// row.
#include "pages.h"

CONSTANT uint BATCH = 8u; // loads that a thread has in flight

SHARED(vec4 queries[LC_DEVICE_MAX_HEAD]; vec4 weights[LC_KEY_CHUNK]; vec4 parts[4u * LC_GROUP_SIZE];
       address heads[LC_KEY_CHUNK / PAGE];)

// Leaves partial scores for a chunk of keys in s.parts. A thread has four keys, and every eighth
// dimension.
FUNCTION void score_chunk() {
    address head = s.heads[THREAD % 32u / 8u];
    vec4 scores[4];
    for_unrolled (uint i = 0u; i < 4u; i++) scores[i] = vec4(0.f);
    for (uint first = THREAD / 32u; first < p.head_size; first += 8u * BATCH) {
        vec4 keys[BATCH];
        for_unrolled (uint b = 0u; b < BATCH; b++)
            keys[b] = load_keys(head, THREAD % 8u * 4u, min(first + 8u * b, p.head_size - 1u));
        for_unrolled (uint b = 0u; b < BATCH; b++)
            for_unrolled (uint i = 0u; i < 4u; i++)
                scores[i] += s.queries[first + 8u * b] * keys[b][i];
    }
    for_unrolled (uint i = 0u; i < 4u; i++) s.parts[i * LC_GROUP_SIZE + THREAD] = scores[i];
}

vec4 sums[4];

// Rescales the sums by `correction`, and adds the weighted values of the chunk's keys [first, end).
// A thread has four dimensions, and every n_key_threads-th key.
FUNCTION void add_values(uint first, uint end, vec4 correction) {
    uint n_fours = value_width() / 4u, n_key_threads = LC_GROUP_SIZE / n_fours,
         key_thread = THREAD / n_fours;
    for_unrolled (uint i = 0u; i < 4u; i++) sums[i] = sums[i] * correction;
    for (first += key_thread; first < end && key_thread < n_key_threads;
         first += n_key_threads * BATCH) {
        vec4 values[BATCH];
        for_unrolled (uint b = 0u; b < BATCH; b++) {
            uint key = min(first + n_key_threads * b, end - 1u);
            values[b] = load_values(s.heads[key / PAGE], key % PAGE, THREAD % n_fours * 4u);
        }
        for_unrolled (uint b = 0u; b < BATCH; b++) {
            vec4 weight =
                first + n_key_threads * b < end ? s.weights[first + n_key_threads * b] : vec4(0.f);
            for_unrolled (uint i = 0u; i < 4u; i++) sums[i] += weight * values[b][i];
        }
    }
}

FUNCTION void run() {
    uint kv_split = GROUP % p.n_kv_splits, head = GROUP / p.n_kv_splits / p.n_tiles;
    uvec2 tile = load_words2(p.tiles + GROUP / p.n_kv_splits % p.n_tiles * 8u);
    // A tile with fewer rows repeats its last.
    uint rows[4];
    token_info at[4];
    vec4 query = vec4(0.f);
    for_unrolled (uint r = 0u; r < 4u; r++) {
        rows[r] = tile[0] + min(r, tile[1] - 1u);
        at[r] = token_info_of(rows[r] / p.gqa_ratio);
        if (THREAD < p.head_size) query[r] = load_query(rows[r], head, THREAD);
        sums[r] = vec4(0.f);
    }
    s.queries[THREAD] = query;

    uint first = at[0].first, end = at[3].end, own_key = THREAD % 32u * 4u + THREAD / 32u;
    vec4 max_score = vec4(NO_SCORE), total = vec4(0.f);
    for (uint base = (first / LC_KEY_CHUNK + kv_split) * LC_KEY_CHUNK; base < end;
         base += p.n_kv_splits * LC_KEY_CHUNK) {
        if (THREAD < LC_KEY_CHUNK / PAGE)
            s.heads[THREAD] = head_at(at[0], min(base + THREAD * PAGE, end - 1u), head);
        barrier();
        score_chunk();
        barrier();
        vec4 scores = vec4(0.f), correction, weight;
        for_unrolled (uint i = 0u; i < 8u; i++)
            scores += s.parts[THREAD / 32u % 4u * LC_GROUP_SIZE + 32u * i + THREAD % 32u];
        bool seen[4];
        for_unrolled (uint r = 0u; r < 4u; r++) {
            uint key = base + own_key;
            seen[r] = THREAD < LC_KEY_CHUNK && key >= at[r].first && key < at[r].end;
            scores[r] = seen[r] ? cap_and_bias(scores[r], at[r], key, rows[r], head) : NO_SCORE;
        }
        vec4 new_max = group_max4(scores);
        for_unrolled (uint r = 0u; r < 4u; r++) {
            new_max[r] = max(new_max[r], max_score[r]);
            correction[r] = exponential(max_score[r] - new_max[r]);
            weight[r] = seen[r] ? exponential(scores[r] - new_max[r]) : 0.f;
        }
        max_score = new_max;
        total = total * correction + weight;
        if (THREAD < LC_KEY_CHUNK) s.weights[own_key] = weight;
        barrier();
        add_values(max(first, base) - base, min(end - base, LC_KEY_CHUNK), correction);
        barrier();
    }

    for_unrolled (uint i = 0u; i < 4u; i++) s.parts[4u * THREAD + i] = sums[i];
    total = group_sum4(total);
    if (THREAD >= p.head_size) return;
    vec4 sum = vec4(0.f);
    for (uint start = 0u; start + value_width() <= 4u * LC_GROUP_SIZE; start += value_width())
        sum += s.parts[start + THREAD];
    for_unrolled (uint r = 0u; r < 4u; r++) {
        if (r >= tile[1]) continue;
        uint number = query_of(rows[r], head);
        if (p.n_kv_splits == 1u) {
            store_float(element(p.result, number, p.head_size, THREAD), sum[r] / total[r]);
            continue;
        }
        address partial =
            element(p.partials, number * p.n_kv_splits + kv_split, p.head_size + 2u, 0u);
        store_float(partial + 4u * THREAD, sum[r]);
        if (THREAD != 0u) continue;
        store_float(partial + 4u * p.head_size, max_score[r]);
        store_float(partial + 4u * p.head_size + 4u, total[r]);
    }
}
