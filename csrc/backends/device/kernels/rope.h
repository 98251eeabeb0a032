// Applies RoPE. A thread has one element of the result.
FUNCTION void run() {
    uint row = thread_row(p.cols), column = thread_column(p.cols), d = column % p.head_size;
    if (column >= p.cols) return;
    store_float(element(p.result, row, p.cols, column),
                rotated(element(p.x, row, p.cols, column - d), d,
                        element(p.table, row, p.table_cols, 0u), p.table_cols,
                        p.interleaved != 0u));
}
