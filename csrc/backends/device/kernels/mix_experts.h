// Sums the outputs of each token's experts, weighted by their shares.
FUNCTION void run() {
    uint token = thread_row(p.cols), column = thread_column(p.cols);
    if (column >= p.cols) return;
    float sum = 0.f;
    for (uint choice = token * p.n_used; choice < (token + 1u) * p.n_used; choice++)
        sum += load_float(element(p.shares, choice, 1u, 0u)) *
               load_float(element(p.x, choice, p.cols, column));
    store_float(element(p.result, token, p.cols, column), sum);
}
