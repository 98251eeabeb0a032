// The op "product": workers first lay out each term's first operand, and then claim regions of the
// result.
#include "backends/cpu/training/operand.h"

// A region's sums and a chunk of its rows stay in the L2 cache while the tiles pass.
enum { MAX_ROWS = 528, MAX_PANELS = 6, ROW_TILE = 12, LAID_OUT_ROWS = 32, REGIONS_PER_WORKER = 3 };

typedef struct {
    lc_view a, b;
    float *laid_out;
} term;

typedef struct {
    term terms[LC_PRODUCT_TERMS];
    int n_terms;
    lc_matrix addend, out;
    bool flipped; // it computes the result's transpose, so as not to pad a few columns to a panel
    int64_t rows, cols, region_rows, n_strips;
    lc_rows_view sums;
} product;

static lc_view view_of(const lc_task *task, int value, bool transposed) {
    lc_matrix m = lc_task_operand(task, value);
    lc_view v = {m.data, m.packed ? lc_type_find(m.type) : NULL, m.rows, m.cols, m.cols, false};
    return transposed ? lc_transposed(v) : v;
}

static size_t set_up(product *p, const lc_task *task) {
    const lc_product_op *op = &task->node->product;
    *p = (product){.addend = lc_task_operand(task, op->addend), .out = lc_task_result(task, 0)};
    p->flipped = p->out.cols < LC_PANEL && p->out.rows > p->out.cols;
    for (int i = 0; i < LC_PRODUCT_TERMS && op->a[i]; i++) {
        p->terms[p->n_terms++] = (term){view_of(task, op->a[i], op->transpose_a[i]),
                                        view_of(task, op->b[i], op->transpose_b[i]), NULL};
        p->flipped &= !p->terms[i].b.type;
    }
    lc_bump bump = lc_task_scratch(task);
    for (term *t = p->terms; t < p->terms + p->n_terms; t++) {
        if (p->flipped) *t = (term){lc_transposed(t->b), lc_transposed(t->a), NULL};
        t->laid_out = lc_bump_alloc(&bump, lc_laid_out_size(t->a.rows, t->a.cols));
    }
    p->rows = p->terms[0].a.rows;
    p->cols = p->terms[0].b.cols;
    int64_t n_ranges = lc_ceil_div(p->rows, MAX_ROWS), n_panels = lc_ceil_div(p->cols, LC_PANEL),
            n_workers = task->worker->count;
    p->region_rows = lc_round_up(lc_ceil_div(p->rows, n_ranges), ROW_TILE);
    p->n_strips = lc_max(lc_ceil_div(n_panels, MAX_PANELS),
                         lc_ceil_div(REGIONS_PER_WORKER * n_workers, n_ranges));
    p->n_strips = lc_min(lc_round_up(p->n_strips, n_workers), n_panels);
    // The stride is an odd number of cache lines, so that rows do not compete for sets of the
    // cache.
    p->sums.stride = lc_ceil_div(n_panels, p->n_strips) * LC_PANEL + LC_ALIGNMENT / sizeof(float);
    p->sums.data =
        lc_bump_per_worker(&bump, task->worker, p->region_rows * p->sums.stride * sizeof(float));
    return bump.used;
}

size_t lc_cpu_product_scratch(const lc_task *task) {
    product p;
    return set_up(&p, task);
}

static int64_t pieces_of(lc_view a) {
    return lc_ceil_div(a.rows, LAID_OUT_ROWS) * lc_ceil_div(a.cols, LC_FLOAT_DEPTH);
}

// Lays out one piece of a term's first operand. Transposed or not, successive pieces go forward
// through the stored rows.
static void lay_out_piece(const lc_kernels *kernels, const term *t, int64_t piece) {
    int64_t n_chunks = lc_ceil_div(t->a.cols, LC_FLOAT_DEPTH),
            n_bands = lc_ceil_div(t->a.rows, LAID_OUT_ROWS);
    int64_t row = (t->a.transposed ? piece % n_bands : piece / n_chunks) * LAID_OUT_ROWS;
    int64_t chunk = t->a.transposed ? piece / n_bands : piece % n_chunks;
    lc_lay_out_rows(kernels, t->a, row, lc_min(LAID_OUT_ROWS, t->a.rows - row),
                    chunk * LC_FLOAT_DEPTH, t->laid_out);
}

// Returns a view of `m` from the region's first element.
static lc_rows_view corner(const product *p, lc_matrix m, lc_region r) {
    return (lc_rows_view){
        m.data ? lc_row(m, p->flipped ? r.col : r.row) + (p->flipped ? r.row : r.col) : NULL,
        m.cols};
}

// Computes one region. Whole panels go straight from the addend and to the result, whose traffic
// the arithmetic hides.
static void compute(const lc_kernels *kernels, const product *p, lc_region r) {
    bool whole = !p->flipped && r.n_cols % LC_PANEL == 0;
    lc_rows_view start = corner(p, p->addend, r), out = corner(p, p->out, r);
    lc_region all = {0, 0, r.n_rows, r.n_cols};
    if (start.data && !whole) {
        lc_read_region(kernels,
                       (lc_view){start.data, .stride = start.stride, .transposed = p->flipped}, all,
                       p->sums);
        start = p->sums;
    }
    for (int i = 0; i < p->n_terms; i++, start = p->sums)
        lc_multiply_region(kernels, p->terms[i].laid_out, p->rows, p->terms[i].b, r,
                           (lc_sums){start, p->sums, whole && i == p->n_terms - 1 ? out : p->sums});
    if (!whole)
        lc_read_region(kernels,
                       (lc_view){p->sums.data, .stride = p->sums.stride, .transposed = p->flipped},
                       p->flipped ? (lc_region){0, 0, r.n_cols, r.n_rows} : all, out);
}

void lc_cpu_product(const lc_task *task) {
    product p;
    set_up(&p, task);
    int64_t n_pieces = 0;
    for (int i = 0; i < p.n_terms; i++) n_pieces += pieces_of(p.terms[i].a);
    for (int64_t piece; lc_task_claim(task, n_pieces, &piece);) {
        const term *t = p.terms;
        for (; piece >= pieces_of(t->a); t++) piece -= pieces_of(t->a);
        lay_out_piece(task->kernels, t, piece);
    }
    lc_barrier(task->worker);

    int64_t n_panels = lc_ceil_div(p.cols, LC_PANEL);
    for (int64_t item;
         lc_task_claim(task, p.n_strips * lc_ceil_div(p.rows, p.region_rows), &item);) {
        int64_t row = item / p.n_strips * p.region_rows, strip = item % p.n_strips;
        int64_t first = n_panels * strip / p.n_strips * LC_PANEL,
                end = n_panels * (strip + 1) / p.n_strips * LC_PANEL;
        compute(task->kernels, &p,
                (lc_region){row, first, lc_min(p.region_rows, p.rows - row),
                            lc_min(end, p.cols) - first});
    }
}
