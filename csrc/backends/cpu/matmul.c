// Matrix products: first the tokens are normalised and quantised, then workers claim pairs of a
// panel of weights and a panel of tokens.
#include <string.h>

#include "backends/cpu/cpu.h"

// Float weights are taken this many columns at a time, which stay in the L1 cache as the tokens
// pass. The tokens are laid out to match, as [chunk][token][column], and so are read in order.
enum { FLOAT_CHUNK = LC_FLOAT_DEPTH, FLOAT_PREFETCH_DISTANCE = 4096 };

typedef struct {
    const lc_task *task;
    lc_matrix x, norm, weights[LC_MAX_RESULTS];
    const lc_type *types[LC_MAX_RESULTS];
    bool gated, any_codes, any_floats;
    // So few tokens that each worker prepares its own copy, which saves a barrier.
    bool private_input;
    int64_t n_blocks;
    // Scratch
    lc_activations *codes;
    float *floats, *row, *sums[2];
    void *unpacked;
} product;

static size_t set_up(product *p, const lc_task *task) {
    *p = (product){task, lc_task_operand(task, LC_MATMUL_X),
                   .norm = lc_task_operand(task, LC_MATMUL_NORM)};
    for (int i = 0; i < LC_MAX_RESULTS; i++) {
        p->weights[i] = lc_task_operand(task, LC_MATMUL_WEIGHTS + i);
        if (!p->weights[i].packed) break;
        p->types[i] = lc_type_find(p->weights[i].type);
        if (p->types[i]->format.scaling == LC_FLOATS) p->any_floats = true;
        else p->any_codes = true;
    }
    p->gated = task->node->call.params[LC_MATMUL_GATED] != 0;
    p->private_input = p->x.rows <= 2;
    p->n_blocks = p->x.cols / LC_BLOCK;

    lc_carver carver = {task->run->scratch, 0};
    const lc_worker *worker = task->worker;
    size_t row_size = p->x.cols * sizeof(float);
    size_t codes_size = p->any_codes * lc_round_up(p->x.rows, task->kernels->token_tile) *
                        p->n_blocks * sizeof(lc_activations);
    size_t floats_size =
        p->any_floats * p->x.rows * lc_round_up(p->x.cols, FLOAT_CHUNK) * sizeof(float);
    p->codes = p->private_input ? lc_carve_own(&carver, worker, codes_size)
                                : lc_carve(&carver, codes_size);
    p->floats = p->private_input ? lc_carve_own(&carver, worker, floats_size)
                                 : lc_carve(&carver, floats_size);
    p->row = lc_carve_own(&carver, worker, row_size);
    for (int i = 0; i < 2; i++)
        p->sums[i] = lc_carve_own(&carver, worker, LC_TOKEN_PANEL * LC_PANEL * sizeof(float));
    p->unpacked = lc_carve_own(&carver, worker, LC_UNPACK_SCRATCH);
    return carver.used;
}

size_t lc_cpu_matmul_scratch(const lc_task *task) {
    product p;
    return set_up(&p, task);
}

static void prepare_tile(const product *p, int64_t tile) {
    const lc_kernels *kernels = p->task->kernels;
    int64_t first = tile * kernels->token_tile;
    for (int64_t t = first; t < lc_min(first + kernels->token_tile, p->x.rows); t++) {
        const float *row = lc_row(p->x, t);
        if (p->norm.data) {
            kernels->rms_norm(row, p->norm.data, p->x.cols,
                              p->task->node->call.params[LC_MATMUL_EPSILON], p->row);
            row = p->row;
        }
        for (int64_t k = 0; p->any_floats && k < p->x.cols; k += FLOAT_CHUNK)
            memcpy(p->floats + k * p->x.rows + t * FLOAT_CHUNK, row + k,
                   lc_min(FLOAT_CHUNK, p->x.cols - k) * sizeof(float));
        if (p->any_codes)
            kernels->quantize(row, p->n_blocks, p->codes + first * p->n_blocks + (t - first));
    }
}

static void prepare_input(const product *p) {
    int64_t n_tiles = lc_ceil_div(p->x.rows, p->task->kernels->token_tile), tile;
    if (p->private_input) {
        for (tile = 0; tile < n_tiles; tile++) prepare_tile(p, tile);
    } else {
        while (lc_task_claim(p->task, n_tiles, &tile)) prepare_tile(p, tile);
        lc_barrier(p->task->worker);
    }
}

static void multiply(const product *p, int weight, int64_t panel_index, int64_t first_token,
                     int n_tokens, float *sums) {
    const lc_type *type = p->types[weight];
    int64_t depth = p->x.cols;
    const uint8_t *panel = (const uint8_t *)p->weights[weight].data +
                           panel_index * LC_PANEL * lc_row_bytes(type->format, depth);
    if (type->format.scaling != LC_FLOATS) {
        p->task->kernels->multiply_codes(&(lc_code_product){type->id, panel, p->n_blocks,
                                                            p->codes + first_token * p->n_blocks,
                                                            n_tokens, sums, p->unpacked});
        return;
    }
    int64_t column_bytes = LC_PANEL * type->format.bits / 8;
    for (int64_t k = 0; k < depth; k += FLOAT_CHUNK) {
        const uint8_t *at = panel + k * column_bytes;
        p->task->kernels->multiply_floats(&(lc_float_product){
            .type = type->id,
            .panel = at,
            .upcoming = (const void *)((uintptr_t)at + FLOAT_PREFETCH_DISTANCE),
            .depth = lc_min(FLOAT_CHUNK, depth - k),
            .x = p->floats + k * p->x.rows + first_token * FLOAT_CHUNK,
            .n_rows = n_tokens,
            .sums = sums,
            .sums_stride = LC_PANEL,
            .accumulate = k > 0,
        });
    }
}

static void compute_item(const product *p, int result, int64_t panel, int64_t first_token,
                         int n_tokens) {
    lc_matrix out = lc_task_result(p->task, result),
              residual = lc_task_operand(p->task, LC_MATMUL_RESIDUAL);
    int64_t column = panel * LC_PANEL;
    lc_rows_view sums = {p->sums[0], LC_PANEL}, second = sums;
    lc_mapping finish = LC_COPY;
    multiply(p, result, panel, first_token, n_tokens, sums.data);
    if (p->gated) {
        finish = LC_SILU_MUL;
        second.data = p->sums[1];
        multiply(p, 1, panel, first_token, n_tokens, second.data);
    } else if (residual.data) {
        finish = LC_ADD;
        second = (lc_rows_view){lc_row(residual, first_token) + column, residual.cols};
    }
    p->task->kernels->map(finish, (lc_rows_view){lc_row(out, first_token) + column, out.cols}, sums,
                          second, n_tokens, lc_min(LC_PANEL, out.cols - column));
}

void lc_cpu_matmul(const lc_task *task) {
    product p;
    set_up(&p, task);
    prepare_input(&p);

    int64_t panels[LC_MAX_RESULTS], n_panels = 0;
    for (int i = 0; i < task->node->call.n_results; i++)
        n_panels += panels[i] = lc_ceil_div(p.weights[i].rows, LC_PANEL);
    // Tokens are cut into equal panels of whole tiles.
    int64_t n_tokens = p.x.rows, tile = task->kernels->token_tile;
    int64_t per_item =
        lc_round_up(lc_ceil_div(n_tokens, lc_ceil_div(n_tokens, LC_TOKEN_PANEL)), tile);
    for (int64_t item; lc_task_claim(task, lc_ceil_div(n_tokens, per_item) * n_panels, &item);) {
        int64_t first_token = item / n_panels * per_item, panel = item % n_panels;
        int result = 0;
        while (panel >= panels[result]) panel -= panels[result++];
        compute_item(&p, result, panel, first_token, lc_min(per_item, n_tokens - first_token));
    }
}
