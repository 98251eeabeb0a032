// The elementwise ops, and gathering or replacing rows. A thread has one element of the result.
FUNCTION void run() {
    uint row = thread_row(p.cols), column = thread_column(p.cols);
    if (column >= p.cols) return;
    uint index = p.indices == 0u ? row : load_word(element(p.indices, row, 1u, 0u));
    address other = element(p.other, row, p.other_stride, column);
    address from = element(p.x, index, p.x_stride, column);
    if (p.combination == LC_WITH_REPLACEMENT) {
        from = index == 0u ? element(p.x, row, p.x_stride, column) : other;
    } else if (index >= p.n_table_rows) {
        store_word(p.fault, 1u);
        return;
    }
    store_float(element(p.result, row, p.cols, column),
                combine(p.combination, activate(p.activation, load_float(from) * p.factor), other));
}
