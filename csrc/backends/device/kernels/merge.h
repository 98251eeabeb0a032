// Merges the partials of attention's KV splits. A workgroup has one head of one token, and there
// are no more KV splits than threads.
#include "pages.h"

SHARED(float weights[LC_GROUP_SIZE];)

FUNCTION float load_partial(uint kv_split, uint i) {
    return load_float(element(p.partials, GROUP * p.n_kv_splits + kv_split, p.head_size + 2u, i));
}

FUNCTION void run() {
    bool busy = THREAD < p.n_kv_splits;
    float own = busy ? load_partial(THREAD, p.head_size) : NO_SCORE;
    float total = busy ? load_partial(THREAD, p.head_size + 1u) : 0.f;
    float weight = exponential(own - group_max(own)), sum = 0.f;
    s.weights[THREAD] = weight;
    total = group_sum(total * weight);
    if (THREAD >= p.head_size) return;
    for (uint kv_split = 0u; kv_split < p.n_kv_splits; kv_split++)
        sum += s.weights[kv_split] * load_partial(kv_split, THREAD);
    store_float(element(p.result, GROUP, p.head_size, THREAD), sum / total);
}
