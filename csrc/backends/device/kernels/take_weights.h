// Gathers and dequantises rows of a packed weight, as an embedding lookup does.
#include "weights.h"

FUNCTION void run() {
    uint row = thread_row(p.cols), column = thread_column(p.cols);
    if (column >= p.cols) return;
    uint index = load_word(element(p.indices, row, 1u, 0u));
    if (index >= p.n_table_rows) {
        store_word(p.fault, 1u);
        return;
    }
    four_rows rows = rows_at(p.x, index & ~3u, p.cols);
    uint block = column / BLOCK, q = column % BLOCK / 4u, j = column % 4u;
    scaling f = scaling_of(fetch_header(rows, block), block, q * SCALE_GROUPS / 8u);
    vec4 codes = column_codes(fetch_plane(rows, block, low_plane(q, j)),
                              fetch_plane(rows, block, high_plane(q, j)), q, j);
    store_float(element(p.result, row, p.cols, column),
                pick(f.scale * codes - f.offset, index % 4u));
}
