// Mixtures of experts in float32, and their gradients. A choice is a token and one of its experts.
#include "backends/cpu/training/operand.h"

// ---- Products ----

// A work item is an expert. It takes so many of its choices at a time, in their order, and
// computes a strip of so many columns at a time.
enum { CHOICES = LC_FLOAT_DEPTH, STRIP = 6 * LC_PANEL };
enum { STRIDE = STRIP + LC_ALIGNMENT / sizeof(float) };

typedef struct {
    int64_t indices[CHOICES], next; // `next` is where the search for more goes on
    int count;
} choices;

// Finds an expert's next choices, and tells whether there were any.
static bool next_choices(const lc_task *task, lc_matrix experts, int expert, int n_experts,
                         choices *c) {
    const int32_t *all = experts.data;
    for (c->count = 0; c->count < CHOICES && c->next < experts.rows * experts.cols; c->next++)
        if (lc_task_index_fits(task, all[c->next], n_experts) && all[c->next] == expert)
            c->indices[c->count++] = c->next;
    return c->count && !lc_task_stopping(task);
}

// Copies each choice's `width` values to a row of `out`, from column `first` on, with zeros before.
// A row of x has those of each of a token's experts, or one part that they share.
static lc_view gather(lc_matrix x, int64_t n_used, const choices *c, int64_t first, int64_t width,
                      float *out) {
    for (int i = 0; i < c->count; i++) {
        int64_t part = x.cols == width ? c->indices[i] / n_used : c->indices[i];
        float *row = memset(out + i * (first + width), 0, first * sizeof(float));
        memcpy(row + first, (float *)x.data + part * width, width * sizeof(float));
    }
    return lc_dense_view(out, c->count, first + width, first + width);
}

static void lay_out(const lc_task *task, lc_view a, float *laid_out) {
    for (int64_t k = 0; k < a.cols; k += LC_FLOAT_DEPTH)
        lc_lay_out_rows(task->kernels, a, 0, a.rows, k, laid_out);
}

typedef struct {
    lc_matrix x, experts, weight;
    int64_t depth; // the length of an expert's input
    float *gathered, *laid_out, *sums;
} product;

static size_t set_up_product(product *p, const lc_task *task) {
    const lc_expert_product_op *op = &task->node->expert_product;
    *p = (product){lc_task_operand(task, op->x), lc_task_operand(task, op->experts),
                   .weight = lc_task_operand(task, op->weight)};
    p->depth = op->backward ? op->width : p->weight.cols;
    lc_bump bump = lc_task_scratch(task);
    size_t size = lc_laid_out_size(CHOICES, p->depth + LC_PANEL);
    p->gathered = lc_bump_per_worker(&bump, task->worker, size);
    p->laid_out = lc_bump_per_worker(&bump, task->worker, size);
    p->sums = lc_bump_per_worker(&bump, task->worker, CHOICES * STRIDE * sizeof(float));
    return bump.used;
}

size_t lc_cpu_expert_product_scratch(const lc_task *task) {
    product p;
    return set_up_product(&p, task);
}

// A packed matrix is read from the start of a panel, so the view of an expert's may begin with rows
// of the one before. `lead` is set to their number.
static lc_view matrix_of(lc_matrix stack, int64_t expert, int64_t width, int64_t *lead) {
    const lc_type *type = stack.packed ? lc_type_find(stack.type) : NULL;
    *lead = type ? expert * width % LC_PANEL : 0;
    size_t row_bytes =
        type ? (size_t)lc_row_bytes(type->format, stack.cols) : stack.cols * sizeof(float);
    return (lc_view){(char *)stack.data + (expert * width - *lead) * row_bytes,
                     type,
                     *lead + width,
                     stack.cols,
                     stack.cols,
                     false};
}

static void multiply_choices(const lc_task *task, const product *p, int expert, const choices *c) {
    const lc_expert_product_op *op = &task->node->expert_product;
    int64_t lead;
    lc_view matrix = matrix_of(p->weight, expert, op->width, &lead);
    lc_view b = op->backward ? matrix : lc_transposed(matrix);
    lay_out(task, gather(p->x, p->experts.cols, c, op->backward ? lead : 0, p->depth, p->gathered),
            p->laid_out);
    int64_t unwanted = op->backward ? 0 : lead, width = b.cols - unwanted;
    float *out = lc_task_result(task, 0).data;
    lc_rows_view sums = {p->sums, STRIDE};
    for (int64_t column = 0; column < b.cols; column += STRIP) {
        int64_t first = lc_max(column, unwanted), end = lc_min(column + STRIP, b.cols);
        lc_multiply_region(task->kernels, p->laid_out, c->count, b,
                           (lc_region){0, column, c->count, end - column},
                           (lc_sums){{NULL, 0}, sums, sums});
        for (int i = 0; i < c->count; i++)
            memcpy(out + c->indices[i] * width + first - unwanted,
                   p->sums + i * STRIDE + first - column, (end - first) * sizeof(float));
    }
}

void lc_cpu_expert_product(const lc_task *task) {
    product p;
    set_up_product(&p, task);
    int n_experts = p.weight.rows / task->node->expert_product.width;
    for (int64_t expert; lc_task_claim(task, n_experts, &expert);)
        for (choices c = {.next = 0}; next_choices(task, p.experts, expert, n_experts, &c);)
            multiply_choices(task, &p, expert, &c);
}

typedef struct {
    lc_matrix x, experts, gradient;
    int64_t width;
    float *inputs, *gradients, *laid_out, *sums;
} outer;

static size_t set_up_outer(outer *o, const lc_task *task) {
    const lc_expert_gradient_op *op = &task->node->expert_gradient;
    *o = (outer){lc_task_operand(task, op->x), lc_task_operand(task, op->experts),
                 .gradient = lc_task_operand(task, op->gradient)};
    o->width = o->gradient.cols / o->experts.cols;
    lc_bump bump = lc_task_scratch(task);
    o->inputs = lc_bump_per_worker(&bump, task->worker, op->n_inputs * sizeof(float) * CHOICES);
    o->gradients = lc_bump_per_worker(&bump, task->worker, o->width * sizeof(float) * CHOICES);
    o->laid_out = lc_bump_per_worker(&bump, task->worker, lc_laid_out_size(o->width, CHOICES));
    o->sums = lc_bump_per_worker(&bump, task->worker, o->width * STRIDE * sizeof(float));
    return bump.used;
}

size_t lc_cpu_expert_gradient_scratch(const lc_task *task) {
    outer o;
    return set_up_outer(&o, task);
}

// Adds outer(gradient, input) of each choice to an expert's matrix.
static void add_outer_products(const lc_task *task, const outer *o, const choices *c, float *out) {
    int64_t n_inputs = task->node->expert_gradient.n_inputs;
    lc_view inputs = gather(o->x, o->experts.cols, c, 0, n_inputs, o->inputs);
    lay_out(task, lc_transposed(gather(o->gradient, o->experts.cols, c, 0, o->width, o->gradients)),
            o->laid_out);
    lc_rows_view sums = {o->sums, STRIDE};
    for (int64_t column = 0; column < n_inputs; column += STRIP) {
        lc_region region = {0, column, o->width, lc_min(STRIP, n_inputs - column)};
        lc_multiply_region(task->kernels, o->laid_out, o->width, inputs, region,
                           (lc_sums){{NULL, 0}, sums, sums});
        lc_rows_view total = {out + column, n_inputs};
        task->kernels->map((lc_mapping){LC_IDENTITY, LC_ADD}, total, total, sums, region.n_rows,
                           region.n_cols);
    }
}

void lc_cpu_expert_gradient(const lc_task *task) {
    outer o;
    set_up_outer(&o, task);
    int n_experts = task->node->expert_gradient.n_experts;
    lc_matrix result = lc_task_result(task, 0);
    for (int64_t expert; lc_task_claim(task, n_experts, &expert);) {
        float *out =
            memset(lc_row(result, expert * o.width), 0, o.width * result.cols * sizeof(float));
        for (choices c = {.next = 0}; next_choices(task, o.experts, expert, n_experts, &c);)
            add_outer_products(task, &o, &c, out);
    }
}

// ---- Biases and scales ----

void lc_cpu_take_by_expert(const lc_task *task) {
    const lc_by_expert_op *op = &task->node->by_expert;
    lc_matrix table = lc_task_operand(task, op->table),
              experts = lc_task_operand(task, op->experts);
    for_claimed_rows (row)
        for (int64_t rank = 0; rank < experts.cols; rank++) {
            int64_t expert = ((int32_t *)experts.data)[row * experts.cols + rank];
            if (lc_task_index_fits(task, expert, table.cols / op->width))
                memcpy(lc_row(lc_task_result(task, 0), row) + rank * op->width,
                       lc_row(table, 0) + expert * op->width, op->width * sizeof(float));
        }
}

void lc_cpu_add_by_expert(const lc_task *task) {
    const lc_by_expert_op *op = &task->node->by_expert;
    lc_matrix experts = lc_task_operand(task, op->experts), result = lc_task_result(task, 0);
    const float *gradients = lc_task_operand(task, op->gradient).data;
    int n_experts = result.cols / op->width;
    for (int64_t expert; lc_task_claim(task, n_experts, &expert);) {
        float *sum = memset(lc_row(result, 0) + expert * op->width, 0, op->width * sizeof(float));
        for (choices c = {.next = 0}; next_choices(task, experts, expert, n_experts, &c);)
            for (int i = 0; i < c.count; i++)
                task->kernels->axpby(sum, 1, gradients + c.indices[i] * op->width, 1, op->width);
    }
}

// ---- Routing and mixing ----

static float sigmoid(const lc_task *task, float x) {
    return 1 / (1 + task->kernels->exponential(-x));
}

// Computes one token's gradient of the scores.
static void route_back(const lc_task *task, int64_t row) {
    const lc_route_backward_op *op = &task->node->route_backward;
    lc_matrix result = lc_task_result(task, 0);
    int n_used = lc_task_operand(task, op->shares).cols;
    const int32_t *experts = (int32_t *)lc_task_operand(task, op->experts).data + row * n_used;
    const float *scores = lc_row(lc_task_operand(task, op->scores), row);
    const float *shares = lc_row(lc_task_operand(task, op->shares), row);
    const float *gradient = lc_row(lc_task_operand(task, op->gradient), row);
    float mean = task->kernels->dot(shares, gradient, n_used), total = op->epsilon;
    for (int rank = 0; rank < n_used; rank++) {
        if (!lc_task_index_fits(task, experts[rank], result.cols)) return;
        total += sigmoid(task, scores[experts[rank]]);
    }
    float *out = memset(lc_row(result, row), 0, result.cols * sizeof(float));
    if (!op->by_sigmoid && !op->normalize) {
        // The softmax is over every expert, so those that were not chosen have a gradient too.
        float largest = task->kernels->maximum(scores, result.cols);
        float factor = -mean / task->kernels->exponentials(scores, result.cols, largest, 1, out);
        for (int64_t i = 0; i < result.cols; i++) out[i] *= factor;
    }
    for (int rank = 0; rank < n_used; rank++) {
        float weight = sigmoid(task, scores[experts[rank]]);
        float slope =
            op->by_sigmoid ? weight * (1 - weight) / (op->normalize ? total : 1) : shares[rank];
        out[experts[rank]] += slope * (gradient[rank] - (op->normalize ? mean : 0));
    }
}

void lc_cpu_route_backward(const lc_task *task) {
    for_claimed_rows (row) route_back(task, row);
}

void lc_cpu_mix_experts_backward(const lc_task *task) {
    const lc_mix_experts_backward_op *op = &task->node->mix_experts_backward;
    lc_matrix x = lc_task_operand(task, op->x), shares = lc_task_operand(task, op->shares);
    int64_t width = x.cols / shares.cols;
    for_claimed_rows (row)
        for (int64_t rank = 0; rank < shares.cols; rank++) {
            const float *gradient = lc_row(lc_task_operand(task, op->gradient), row);
            float *out = lc_row(lc_task_result(task, 0), row) + rank * width;
            float share = lc_row(shares, row)[rank];
            for (int64_t i = 0; i < width; i++) out[i] = gradient[i] * share;
            lc_row(lc_task_result(task, 1), row)[rank] =
                task->kernels->dot(lc_row(x, row) + rank * width, gradient, width);
        }
}
