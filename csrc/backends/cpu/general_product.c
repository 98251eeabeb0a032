// The op "product": the first operand is laid out, and then workers claim regions of the result.
#include "backends/cpu/operand.h"

// A region's sums and a chunk of its rows stay in the L2 cache while the tiles pass.
enum { MOST_ROWS = 528, MOST_PANELS = 6, ROW_TILE = 12, LAID_OUT_ROWS = 32, REGIONS_EACH = 3 };

typedef struct {
    lc_view a, b;
    lc_matrix addend, out;
    bool flipped; // it computes the result's transpose, so as not to pad a few columns to a panel
    int64_t region_rows, region_cols;
    float *laid_out;
    lc_rows_view sums;
} product;

static lc_view view_of(const lc_task *task, int index) {
    lc_matrix m = lc_task_operand(task, index);
    lc_view v = {m.data, m.packed ? lc_type_find(m.type) : NULL, m.rows, m.cols, m.cols, false};
    return task->node->call.params[index] ? lc_transposed(v) : v;
}

static size_t set_up(product *p, const lc_task *task) {
    lc_view a = view_of(task, 0), b = view_of(task, 1);
    bool flipped = !b.type && b.cols < LC_PANEL && a.rows > b.cols;
    *p = (product){flipped ? lc_transposed(b) : a, flipped ? lc_transposed(a) : b,
                   lc_task_operand(task, 2), lc_task_result(task, 0), .flipped = flipped};
    int64_t n_ranges = lc_ceil_div(p->a.rows, MOST_ROWS),
            n_panels = lc_ceil_div(p->b.cols, LC_PANEL);
    int64_t wanted = REGIONS_EACH * task->worker->count;
    int64_t n_strips = lc_max(lc_ceil_div(n_panels, MOST_PANELS), lc_ceil_div(wanted, n_ranges));
    p->region_rows = lc_round_up(lc_ceil_div(p->a.rows, n_ranges), ROW_TILE);
    p->region_cols = lc_ceil_div(n_panels, n_strips) * LC_PANEL;

    lc_carver carver = {task->run->scratch, 0};
    p->laid_out = lc_carve(&carver, lc_laid_out_size(p->a.rows, p->a.cols));
    // An odd number of lines, so that rows do not compete for sets of the cache.
    p->sums.stride = p->region_cols + LC_ALIGNMENT / sizeof(float);
    p->sums.data =
        lc_carve_own(&carver, task->worker, p->region_rows * p->sums.stride * sizeof(float));
    return carver.used;
}

size_t lc_cpu_product_scratch(const lc_task *task) {
    product p;
    return set_up(&p, task);
}

static void deliver(const lc_kernels *kernels, const product *p, lc_region r) {
    lc_region to = p->flipped ? (lc_region){r.col, r.row, r.n_cols, r.n_rows} : r;
    lc_rows_view out = {lc_row(p->out, to.row) + to.col, p->out.cols}, sums = p->sums;
    if (p->flipped) kernels->transpose(sums = out, p->sums, r.n_rows, r.n_cols);
    lc_rows_view addend =
        p->addend.data ? (lc_rows_view){lc_row(p->addend, to.row) + to.col, p->out.cols} : sums;
    kernels->map((lc_mapping){LC_IDENTITY, p->addend.data ? LC_ADD : LC_ALONE}, out, sums, addend,
                 to.n_rows, to.n_cols);
}

void lc_cpu_product(const lc_task *task) {
    product p;
    set_up(&p, task);
    // Both ways, each worker reads forward through the stored rows.
    int64_t n_chunks = lc_ceil_div(p.a.cols, LC_FLOAT_DEPTH),
            n_pieces = lc_ceil_div(p.a.rows, LAID_OUT_ROWS);
    for (int64_t item; lc_task_claim(task, n_chunks * n_pieces, &item);) {
        int64_t row = (p.a.transposed ? item % n_pieces : item / n_chunks) * LAID_OUT_ROWS;
        int64_t chunk = p.a.transposed ? item / n_pieces : item % n_chunks;
        lc_lay_out_rows(task->kernels, p.a, row, lc_min(LAID_OUT_ROWS, p.a.rows - row),
                        chunk * LC_FLOAT_DEPTH, p.laid_out);
    }
    lc_barrier(task->worker);

    int64_t n_strips = lc_ceil_div(p.b.cols, p.region_cols);
    for (int64_t item;
         lc_task_claim(task, n_strips * lc_ceil_div(p.a.rows, p.region_rows), &item);) {
        int64_t row = item / n_strips * p.region_rows, column = item % n_strips * p.region_cols;
        lc_region r = {row, column, lc_min(p.region_rows, p.a.rows - row),
                       lc_min(p.region_cols, p.b.cols - column)};
        lc_multiply_region(task->kernels, p.laid_out, p.a.rows, p.b, r, p.sums, false);
        deliver(task->kernels, &p, r);
    }
}
