// A group joins the summaries of one token's head. There are no more splits than threads.
#include "pages.h"

SHARED(float weights[LC_GROUP_SIZE];)

FUNCTION float summary(uint split, uint i) {
    return load_float(element(p.summaries, GROUP * p.n_splits + split, p.head_size + 2u, i));
}

FUNCTION void run() {
    bool busy = THREAD < p.n_splits;
    float own = busy ? summary(THREAD, p.head_size) : NO_SCORE;
    float total = busy ? summary(THREAD, p.head_size + 1u) : 0.f;
    float weight = exponential(own - group_max(own)), sum = 0.f;
    s.weights[THREAD] = weight;
    total = group_sum(total * weight);
    if (THREAD >= p.head_size) return;
    for (uint split = 0u; split < p.n_splits; split++)
        sum += s.weights[split] * summary(split, THREAD);
    store_float(element(p.result, GROUP, p.head_size, THREAD), sum / total);
}
