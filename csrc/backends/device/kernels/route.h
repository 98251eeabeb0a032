// Routes tokens to experts. A workgroup picks one token's top experts from its row of scores.

// Returns a sort key for an expert's score. It orders every float, NaN too, so that each rank is
// taken exactly once.
FUNCTION uint order_of(uint expert) {
    uint bits = load_word(element(p.x, GROUP, p.cols, expert));
    return bits >> 31 == 0u ? bits | 0x80000000u : ~bits;
}

FUNCTION float score_of(uint expert) { return load_float(element(p.x, GROUP, p.cols, expert)); }

FUNCTION uint rank_of(uint expert) {
    uint own = order_of(expert), rank = 0u;
    for (uint e = 0u; e < p.cols; e++)
        rank += uint(order_of(e) > own || (order_of(e) == own && e < expert));
    return rank;
}

FUNCTION void run() {
    float largest = -3e38f, total = 0.f;
    for (uint e = THREAD; e < p.cols; e += LC_GROUP_SIZE) largest = max(largest, score_of(e));
    largest = group_max(largest);
    for (uint e = THREAD; e < p.cols; e += LC_GROUP_SIZE)
        total +=
            exponential(score_of(e) - largest) * float(p.normalize == 0u || rank_of(e) < p.n_used);
    total = group_sum(total);
    for (uint e = THREAD; e < p.cols; e += LC_GROUP_SIZE) {
        uint rank = rank_of(e);
        if (rank >= p.n_used) continue;
        store_word(element(p.experts, GROUP, p.n_used, rank), e);
        store_float(element(p.shares, GROUP, p.n_used, rank),
                    exponential(score_of(e) - largest) / total);
    }
}
