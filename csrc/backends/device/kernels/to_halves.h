// Converts tokens to float16 for tiled_product, applying any fused norm. A workgroup has one token.
#include "rows.h"

FUNCTION vec4 weighted(vec4 x, uint column) {
    return p.weight == 0u ? x : x * load_four(p.weight, column, p.cols);
}

FUNCTION void run() {
    address row = element(p.x, GROUP, p.cols, 0u);
    float squares = 0.f, largest = 1e-30f;
    for (uint column = 4u * THREAD; column < p.cols; column += 4u * LC_GROUP_SIZE) {
        vec4 x = load_four(row, column, p.cols);
        squares += sum_of(x * x);
        x = weighted(x, column);
        for_unrolled (uint i = 0u; i < 4u; i++) largest = max(largest, max(x[i], -x[i]));
    }
    float factor = group_max(largest) / 16384.f, inverse = 1.f / factor;
    if (p.weight != 0u) factor *= inversesqrt(group_sum(squares) / float(p.cols) + p.epsilon);
    if (THREAD == 0u) store_float(element(p.factors, GROUP, 1u, 0u), factor);
    uint padded = ceil_div(p.cols, LC_TILE_STEP) * LC_TILE_STEP;
    for (uint column = 4u * THREAD; column < padded; column += 4u * LC_GROUP_SIZE)
        store_words2(element(p.result, GROUP, padded / 2u, column / 2u),
                     as_halves(weighted(load_four(row, column, p.cols), column) * inverse));
}
