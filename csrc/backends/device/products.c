// Matrix products, and mixtures of experts.
#include "backends/device/translation.h"

enum {
    // With more tokens, tiles are faster than passing over the weights again for every few.
    MAX_FEW_TOKENS = 24,
    // With fewer rows, workgroups of 32 rows would leave some of a large device idle.
    WIDE_ROWS = 6144,
};

// One weight, with the addresses of its bias and its result.
typedef struct {
    lc_matrix weight;
    uint64_t bias, result;
} projection;

// What the launches of one node share.
typedef struct {
    lc_translation *t;
    struct lc_product_arguments common;
    uint64_t halves, factors; // the results of to_halves, or 0 until it has been launched
} product;

static bool is_tiled(const product *p, projection f) {
    return p->common.n_tokens > MAX_FEW_TOKENS && f.weight.type != LC_F32 &&
           !(p->common.mode >> LC_MODE_CHOICES);
}

static lc_status launch_tiled(product *p, int type, struct lc_product_arguments a) {
    if (!p->halves) {
        p->halves = lc_take_scratch(p->t, a.n_tokens * lc_round_up(a.depth, LC_TILE_STEP) * 2);
        p->factors = lc_take_scratch(p->t, a.n_tokens * sizeof(float));
        struct lc_norm_arguments n = {0, a.depth,    p->halves, a.x,      a.norm,
                                      0, p->factors, 0,         a.epsilon};
        LC_TRY(LC_LAUNCH(p->t, to_halves, 0, 0, a.n_tokens, n));
    }
    a.x = p->halves;
    a.norm = p->factors;
    int64_t n_items = 0;
    for (int i = 0; i < LC_MAX_RESULTS; i++) n_items += lc_ceil_div(a.rows[i], LC_TILE_ROWS);
    return LC_LAUNCH(p->t, tiled_product, type, 0,
                     n_items * lc_ceil_div(a.n_tokens, LC_TILE_TOKENS), a);
}

static lc_status launch_few(product *p, int type, struct lc_product_arguments a) {
    bool gated = a.mode & LC_MODE_GATED, of_experts = a.mode >> LC_MODE_CHOICES;
    uint32_t size = a.n_tokens == 1 || of_experts ? 1 : LC_FEW_TOKENS;
    bool wide = size > 1 || gated || a.rows[0] + a.rows[1] + a.rows[2] >= WIDE_ROWS;
    if (wide) a.mode |= LC_MODE_WIDE;
    int64_t before_start = of_experts && a.rows[0] % 4 ? 3 : 0;
    int64_t n_items = lc_ceil_div(a.rows[0] + before_start, wide && !gated ? 32 : 16);
    for (int i = 1; i < LC_MAX_RESULTS; i++) n_items += lc_ceil_div(a.rows[i], wide ? 32 : 16);
    return LC_LAUNCH(p->t, few_product, type, size, n_items * lc_ceil_div(a.n_tokens, size), a);
}

// Launches one product for `count` projections, whose weights have one type. Each result has `rows`
// columns or, if that is 0, one for each row of its weight.
static lc_status launch(product *p, const projection *projections, int count, int64_t rows,
                        uint32_t mode, uint64_t other) {
    struct lc_product_arguments a = p->common;
    a.mode |= mode;
    if (other) a.other = other;
    for (int i = 0; i < count; i++) {
        a.weights[i] = lc_address(projections[i].weight);
        a.biases[i] = projections[i].bias;
        if (i && mode & LC_MODE_GATED) continue;
        a.results[i] = projections[i].result;
        a.rows[i] = rows ? rows : projections[i].weight.rows;
    }
    return (is_tiled(p, projections[0]) ? launch_tiled : launch_few)(p, projections[0].weight.type,
                                                                     a);
}

static lc_status launch_gated(product *p, const projection *projections, lc_activation activation) {
    if (projections[0].weight.type == projections[1].weight.type && !is_tiled(p, projections[0]))
        return launch(p, projections, 2, 0, activation | LC_MODE_GATED, 0);
    LC_TRY(launch(p, projections, 1, 0, activation, 0));
    return launch(p, projections + 1, 1, 0, LC_WITH_FACTOR << LC_MODE_COMBINATION,
                  projections[0].result);
}

lc_status lc_translate_matmul(lc_translation *t) {
    const lc_matmul_op *op = &t->node->matmul;
    lc_matrix x = lc_device_operand(t, op->x);
    product p = {t, .common = {.x = lc_address(x),
                               .norm = lc_address(lc_device_operand(t, op->norm)),
                               .depth = x.cols,
                               .n_tokens = x.rows,
                               .epsilon = op->epsilon}};
    bool gated = op->gated;
    int count = t->node->n_results + gated;
    projection projections[LC_MAX_RESULTS];
    for (int i = 0; i < count; i++)
        projections[i] = (projection){lc_device_operand(t, op->weight[i]),
                                      lc_address(lc_device_operand(t, op->bias[i])),
                                      lc_address(lc_device_result(t, gated ? 0 : i))};
    uint32_t mode = op->activation;
    if (gated) return launch_gated(&p, projections, mode);
    uint64_t residual = lc_address(lc_device_operand(t, op->residual));
    if (residual) mode |= LC_WITH_ADDEND << LC_MODE_COMBINATION;
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && projections[end].weight.type == projections[first].weight.type) end++;
        LC_TRY(launch(&p, projections + first, end - first, 0, mode, residual));
    }
    return LC_OK;
}

lc_status lc_translate_route(lc_translation *t) {
    const lc_route_op *op = &t->node->route;
    lc_matrix scores = lc_device_operand(t, op->scores);
    struct lc_experts_arguments a = {
        .cols = scores.cols,
        .x = lc_address(scores),
        .experts = lc_address(lc_device_result(t, 0)),
        .shares = lc_address(lc_device_result(t, 1)),
        .n_used = op->n_used,
        .normalize = op->normalize,
    };
    return LC_LAUNCH(t, route, 0, 0, scores.rows, a);
}

// Each of a token's choices is a product of its own with one expert.
lc_status lc_translate_expert_ffn(lc_translation *t) {
    const lc_expert_ffn_op *op = &t->node->expert_ffn;
    lc_matrix x = lc_device_operand(t, op->x), down = lc_device_operand(t, op->down);
    lc_matrix experts = lc_device_operand(t, op->experts);
    uint32_t n_used = experts.cols;
    int64_t n_choices = x.rows * n_used;
    uint64_t hidden = lc_take_scratch(t, n_choices * down.cols * sizeof(float));
    uint64_t outputs = lc_take_scratch(t, n_choices * lc_max(x.cols, down.cols) * sizeof(float));
    LC_TRY(lc_launch_rms_norm(t, &x, op->norm, op->epsilon));

    product p = {t, .common = {.mode = n_used << LC_MODE_CHOICES,
                               .x = lc_address(x),
                               .other = lc_address(experts),
                               .depth = x.cols,
                               .n_tokens = n_choices}};
    projection pair[] = {{lc_device_operand(t, op->gate), 0, hidden},
                         {lc_device_operand(t, op->up), 0, outputs}};
    if (pair[0].weight.type == pair[1].weight.type) {
        LC_TRY(launch(&p, pair, 2, down.cols, op->activation | LC_MODE_GATED, 0));
    } else {
        for (int i = 0; i < 2; i++) LC_TRY(launch(&p, pair + i, 1, down.cols, LC_IDENTITY, 0));
        struct lc_map_arguments gating = {
            0,         down.cols, hidden,    hidden,         outputs,        0, 0,
            down.cols, down.cols, n_choices, op->activation, LC_WITH_FACTOR, 1};
        LC_TRY(LC_LAUNCH(t, map, 0, 0, lc_row_groups(n_choices, down.cols), gating));
    }
    p.common.mode = 1 << LC_MODE_CHOICES;
    p.common.x = hidden;
    p.common.depth = down.cols;
    LC_TRY(launch(&p, &(projection){down, 0, outputs}, 1, x.cols, LC_IDENTITY, 0));
    struct lc_experts_arguments mixing = {
        .cols = x.cols,
        .result = lc_address(lc_device_result(t, 0)),
        .x = outputs,
        .shares = lc_address(lc_device_operand(t, op->shares)),
        .n_used = n_used,
    };
    LC_TRY(LC_LAUNCH(t, mix_experts, 0, 0, lc_row_groups(x.rows, x.cols), mixing));
    return lc_launch_residual(t, op->residual);
}
