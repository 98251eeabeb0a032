// What the two product kernels share.
#include "weights.h"

// Which of the weights a workgroup works on, and from which of its rows.
struct weight_rows {
    uint weight, first_row;
};

FUNCTION weight_rows rows_of_group(uint item, uint rows_each) {
    weight_rows own;
    own.weight = 0u;
    for_unrolled (uint w = 0u; w < 2u; w++) {
        uint count = ceil_div(p.rows[w], rows_each);
        if (own.weight == w && p.rows[w + 1u] != 0u && item >= count) {
            item -= count;
            own.weight++;
        }
    }
    own.first_row = item * rows_each;
    return own;
}

FUNCTION float biased(uint weight, uint row, float sum) {
    return p.biases[weight] == 0u ? sum : sum + load_float(p.biases[weight] + 4u * row);
}

// Applies the bias, the activation, and any residual or gate to a sum.
FUNCTION float epilogue(uint weight, uint token, uint row, float sum) {
    return combine(p.mode >> LC_MODE_COMBINATION & 3u,
                   activate(p.mode & 15u, biased(weight, row, sum)),
                   element(p.other, token, p.rows[weight], row));
}
