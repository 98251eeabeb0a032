// A shape rule for each signature of schema.def. The operands' types have been checked already. A
// rule returns NULL, or an error message.
#include "graph/check.h"

typedef struct {
    const lc_value *values;
    lc_node *node;
    lc_shape *results;
} inference;

// Returns an operand's shape. An absent one has no rows and no columns.
static lc_shape shape(const inference *s, int value) { return s->values[value].shape; }

static bool has_shape(const inference *s, int value, int64_t rows, int64_t cols) {
    return shape(s, value).rows == rows && shape(s, value).cols == cols;
}

static bool same_shape(const inference *s, int a, int b) {
    return has_shape(s, a, shape(s, b).rows, shape(s, b).cols);
}

// Appends a float32 result to the node. It returns what a rule does, so that one can end with it.
static const char *result(inference *s, int64_t rows, int64_t cols) {
    if (rows > LC_MAX_DIMENSION || cols > LC_MAX_DIMENSION) return "the result is too large";
    s->results[s->node->n_results++] = (lc_shape){LC_F32, false, rows, cols};
    return NULL;
}

static const char *result_like(inference *s, int value) {
    return result(s, shape(s, value).rows, shape(s, value).cols);
}

#define REQUIRE(condition, error)                                                                  \
    if (!(condition)) return error
#define CHECK(check)                                                                               \
    for (const char *error = (check); error;) return error

static const char *const BAD_GRADIENT_SHAPE = "the gradient must have the shape of the result";
static const char *const ONLY_BACKWARD = "only the backward op takes a gradient";
static const char *const BAD_RESIDUAL_SHAPE = "the residual must have the shape of the only result";

// Checks the weight, if there is one, and the epsilon of a norm over parts of this width.
static const char *check_norm(const inference *s, int weight, int64_t width, float epsilon) {
    REQUIRE(!weight || has_shape(s, weight, 1, width),
            "the norm's weight must be as long as a row");
    return epsilon >= 0 ? NULL : "epsilon must not be negative";
}

static const char *check_norm_in_parts(const inference *s, int x, int weight, float epsilon) {
    int64_t row = shape(s, x).cols, part = shape(s, weight).cols;
    return check_norm(s, weight, row % part ? row : part, epsilon);
}

static const char *check_heads(const inference *s, int x, int table, int head_size) {
    REQUIRE(head_size > 0 && shape(s, x).cols % head_size == 0,
            "a row must be a whole number of heads");
    lc_shape angles = shape(s, table);
    REQUIRE(!table || (angles.rows == shape(s, x).rows && angles.cols % 2 == 0 &&
                       angles.cols <= head_size),
            "the table must have a row for each token, and be no wider than a head");
    return NULL;
}

static const char *check_scores(const inference *s, int q, int k, float scale, float cap) {
    REQUIRE(!k ||
                (shape(s, k).rows == shape(s, q).rows && shape(s, q).cols % shape(s, k).cols == 0),
            "each key head must serve a whole number of query heads");
    REQUIRE(scale > 0, "the scale must be positive");
    return cap >= 0 ? NULL : "the cap must not be negative";
}

static const char *unary(inference *s, const lc_unary_op *op) { return result_like(s, op->x); }

static const char *binary(inference *s, const lc_binary_op *op) {
    REQUIRE(same_shape(s, op->a, op->b) || has_shape(s, op->b, 1, shape(s, op->a).cols),
            "the second operand must have the first one's shape, or be one row of it");
    return result_like(s, op->a);
}

static const char *scale(inference *s, const lc_scale_op *op) { return result_like(s, op->x); }

static const char *scale_parts(inference *s, const lc_scale_parts_op *op) {
    lc_shape x = shape(s, op->x), factors = shape(s, op->factors);
    REQUIRE(x.cols % factors.cols == 0 && (factors.rows == x.rows || factors.rows == 1),
            "each row must be a whole number of parts, with a factor for each");
    return result_like(s, op->x);
}

static const char *clamped_swiglu(inference *s, const lc_clamped_swiglu_op *op) {
    REQUIRE(same_shape(s, op->gate, op->up), "the two operands must have one shape");
    return result_like(s, op->gate);
}

static const char *patch(inference *s, const lc_patch_op *op) { return result_like(s, op->x); }

static const char *columns(inference *s, const lc_columns_op *op) {
    lc_shape x = shape(s, op->x);
    bool takes = s->node->op == LC_OP_take_columns;
    int64_t from = takes ? op->period : op->width, to = takes ? op->width : op->period;
    REQUIRE(op->width > 0 && (int64_t)op->first + op->width <= op->period && x.cols % from == 0,
            "the columns must lie within a period, and a row be a whole number of those");
    return result(s, x.rows, x.cols / from * to);
}

static const char *take_rows(inference *s, const lc_take_rows_op *op) {
    REQUIRE(shape(s, op->indices).cols == 1, "the indices must be a vector of int32");
    return result(s, shape(s, op->indices).rows, shape(s, op->table).cols);
}

static const char *replace_rows(inference *s, const lc_replace_rows_op *op) {
    REQUIRE(same_shape(s, op->x, op->replacement) &&
                has_shape(s, op->flags, shape(s, op->x).rows, 1),
            "each row needs a replacement and a flag");
    return result_like(s, op->x);
}

static const char *split(inference *s, const lc_split_op *op) {
    int64_t left = shape(s, op->x).cols;
    for (int i = 0; i < LC_MAX_RESULTS && op->width[i]; i++) {
        left -= op->width[i];
        result(s, shape(s, op->x).rows, op->width[i]);
    }
    return left ? "the widths must add up to a row" : NULL;
}

static const char *norm(inference *s, const lc_norm_op *op) {
    CHECK(s->node->op == LC_OP_rms_norm
              ? check_norm_in_parts(s, op->x, op->weight, op->epsilon)
              : check_norm(s, op->weight, shape(s, op->x).cols, op->epsilon));
    REQUIRE(!op->bias || same_shape(s, op->bias, op->weight), "the bias must be as long as a row");
    REQUIRE(!op->residual || same_shape(s, op->residual, op->x), BAD_RESIDUAL_SHAPE);
    return result_like(s, op->x);
}

static const char *matmul(inference *s, const lc_matmul_op *op) {
    lc_shape x = shape(s, op->x);
    int *n_results = &s->node->n_results;
    for (int i = 0; i < LC_MAX_RESULTS; i++) {
        if (i > 0 && !op->weight[i] && !op->bias[i]) continue;
        REQUIRE(op->weight[i] && i == *n_results, "a weight is missing");
        lc_shape weight = shape(s, op->weight[i]);
        REQUIRE(weight.cols == x.cols, "the rows of x and of the weight differ in length");
        REQUIRE(!op->bias[i] || has_shape(s, op->bias[i], 1, weight.rows),
                "a bias must fit its weight");
        result(s, x.rows, weight.rows);
    }
    if (op->gated) {
        REQUIRE(*n_results == 2 && same_shape(s, op->weight[0], op->weight[1]) && !op->residual,
                "gating takes two weights of one shape and no residual");
        *n_results = 1;
    }
    REQUIRE(!op->residual ||
                (*n_results == 1 && has_shape(s, op->residual, x.rows, s->results[0].cols)),
            BAD_RESIDUAL_SHAPE);
    return check_norm(s, op->norm, x.cols, op->epsilon);
}

static const char *route(inference *s, const lc_route_op *op) {
    lc_shape scores = shape(s, op->scores);
    REQUIRE(scores.cols <= LC_MAX_EXPERTS && op->n_used >= 1 && op->n_used <= scores.cols,
            "the number of experts, or of those used, is out of range");
    REQUIRE(!op->bias ||
                (s->node->op == LC_OP_sigmoid_route && has_shape(s, op->bias, 1, scores.cols)),
            "only sigmoid_route takes a bias, which has an element for each expert");
    result(s, scores.rows, op->n_used);
    s->results[0].type = LC_I32;
    return result(s, scores.rows, op->n_used);
}

// Checks a row of x, which has `n_inputs` values for all of a token's experts or for each.
static const char *check_expert_inputs(const inference *s, int x, int experts, int64_t n_experts,
                                       int64_t n_inputs) {
    lc_shape rows = shape(s, x), chosen = shape(s, experts);
    REQUIRE(n_experts <= LC_MAX_EXPERTS && chosen.rows == rows.rows && chosen.cols <= n_experts,
            "each row of x needs a row of experts");
    REQUIRE(rows.cols == n_inputs || rows.cols == chosen.cols * n_inputs,
            "a row of x must be one input, or one for each of its experts");
    return NULL;
}

static const char *check_stack(const inference *s, int weight, int width) {
    REQUIRE(width > 0 && shape(s, weight).rows > 0 && shape(s, weight).rows % width == 0,
            "the weight must be a stack of matrices, with one for each expert");
    return NULL;
}

static const char *expert_matmul(inference *s, const lc_expert_matmul_op *op) {
    lc_shape x = shape(s, op->x), weight = shape(s, op->weight), chosen = shape(s, op->experts);
    CHECK(check_stack(s, op->weight, op->width));
    CHECK(check_expert_inputs(s, op->x, op->experts, weight.rows / op->width, weight.cols));
    REQUIRE(!op->bias || has_shape(s, op->bias, 1, weight.rows), "a bias must fit its weight");
    REQUIRE(!op->scales || has_shape(s, op->scales, 1, weight.rows / op->width),
            "each expert needs a scale");
    return result(s, x.rows, chosen.cols * op->width);
}

static const char *mix_experts(inference *s, const lc_mix_experts_op *op) {
    lc_shape x = shape(s, op->x), shares = shape(s, op->shares);
    REQUIRE(same_shape(s, op->shares, op->experts) && shares.rows == x.rows &&
                x.cols % shares.cols == 0,
            "each row of x needs a row of experts, with a part and a share for each");
    REQUIRE(!op->scales || shape(s, op->scales).rows == 1, "the scales must be one row");
    return result(s, x.rows, x.cols / shares.cols);
}

static const char *expert_ffn(inference *s, const lc_expert_ffn_op *op) {
    lc_shape x = shape(s, op->x), down = shape(s, op->down), chosen = shape(s, op->experts);
    int64_t n_experts = down.rows / x.cols;
    REQUIRE(down.rows % x.cols == 0 && n_experts <= LC_MAX_EXPERTS &&
                has_shape(s, op->gate, n_experts * down.cols, x.cols) &&
                same_shape(s, op->up, op->gate),
            "the weights must be stacks of matrices, with one for each expert");
    REQUIRE(chosen.rows == x.rows && chosen.cols <= n_experts &&
                same_shape(s, op->shares, op->experts),
            "each row of x needs a row of experts, with a share for each");
    REQUIRE(!op->residual || same_shape(s, op->residual, op->x), BAD_RESIDUAL_SHAPE);
    CHECK(check_norm(s, op->norm, x.cols, op->epsilon));
    return result_like(s, op->x);
}

static const char *rope_table(inference *s, const lc_rope_table_op *op) {
    REQUIRE(shape(s, op->positions).cols == 1, "the positions must be a vector of int32");
    REQUIRE(shape(s, op->frequencies).rows == 1, "the frequencies must be a vector");
    REQUIRE(!op->divisors || same_shape(s, op->divisors, op->frequencies),
            "each frequency needs a divisor");
    return result(s, shape(s, op->positions).rows, 2 * shape(s, op->frequencies).cols);
}

static const char *rope(inference *s, const lc_rope_op *op) {
    CHECK(check_heads(s, op->x, op->table, op->head_size));
    return result_like(s, op->x);
}

static const char *position_scale(inference *s, const lc_position_scale_op *op) {
    REQUIRE(shape(s, op->positions).cols == 1, "the positions must be a vector of int32");
    REQUIRE(op->period > 0, "the period must be positive");
    return result_like(s, op->positions);
}

static const char *attention(inference *s, const lc_attention_op *op) {
    bool attends = s->node->op != LC_OP_store_kv,
         is_pattern = s->node->op == LC_OP_attention_pattern;
    REQUIRE(is_pattern ? op->n_keys && !op->k : !op->n_keys,
            "only attention_pattern has n_keys, and it writes no keys");
    REQUIRE(attends ? op->q : op->k && !op->q, "attention needs queries, and store_kv only keys");
    REQUIRE(same_shape(s, op->k, op->v), "keys and values must have one shape");
    REQUIRE(!op->wanted || !op->k, "the keys of all tokens are needed, and not only the wanted");
    if (op->k) CHECK(check_heads(s, op->k, op->table, op->head_size));
    CHECK(check_norm(s, op->k_norm, op->head_size, op->epsilon));
    if (!attends) return NULL;
    CHECK(check_heads(s, op->q, op->table, op->head_size));
    CHECK(check_norm(s, op->q_norm, op->head_size, op->epsilon));
    CHECK(check_scores(s, op->q, op->k, op->scale, op->cap));
    lc_shape bias = shape(s, op->bias);
    REQUIRE(!op->bias || (bias.rows % 2 == 1 && bias.cols * op->head_size == shape(s, op->q).cols),
            "the bias must have an odd number of rows, and a column for each head");
    REQUIRE(!op->sinks || has_shape(s, op->sinks, 1, shape(s, op->q).cols / op->head_size),
            "each head needs one sink");
    lc_shape q = shape(s, op->q);
    if (is_pattern) return result(s, q.rows, q.cols / op->head_size * op->n_keys);
    return result_like(s, op->q);
}

static const char *check_taps(const inference *s, int x, int weight) {
    lc_shape taps = shape(s, weight);
    REQUIRE(taps.type == LC_F32 || taps.type == LC_F16 || taps.type == LC_BF16,
            "the weight must not be quantised");
    REQUIRE(taps.rows == shape(s, x).cols && taps.cols >= 2 && taps.cols <= LC_MAX_TAPS,
            "the weight needs a row of a few taps for each column of x");
    return NULL;
}

static const char *causal_conv(inference *s, const lc_causal_conv_op *op) {
    CHECK(check_taps(s, op->x, op->weight));
    REQUIRE(!op->bias || has_shape(s, op->bias, 1, shape(s, op->x).cols),
            "a bias must fit its weight");
    return result_like(s, op->x);
}

// Checks a recurrence, and sets `width` to that of its result.
static const char *check_recurrence(const inference *s, const lc_recurrence_op *op,
                                    bool is_delta_rule, int64_t *width) {
    lc_shape x = shape(s, op->x), steps = shape(s, op->steps);
    int64_t n_heads = steps.cols;
    REQUIRE(op->n_key_heads > 0 && n_heads % op->n_key_heads == 0 && op->key_size > 0 &&
                op->key_size <= LC_MAX_HEAD_SIZE,
            "each key head must serve a whole number of heads");
    *width = x.cols - 2 * (int64_t)op->n_key_heads * op->key_size;
    REQUIRE(*width > 0 && *width % n_heads == 0 && *width / n_heads <= LC_MAX_HEAD_SIZE,
            "a row must be the queries, the keys, and the values of a whole number of heads");
    REQUIRE(steps.rows == x.rows && has_shape(s, op->step_bias, 1, n_heads) &&
                same_shape(s, op->log_decay, op->step_bias),
            "each head needs a step for each token, a bias and a decay");
    REQUIRE(is_delta_rule ? same_shape(s, op->rates, op->steps) && !op->skip
                          : same_shape(s, op->skip, op->step_bias) && !op->rates,
            "delta_rule takes a rate for each step, and selective_scan a skip for each head");
    return NULL;
}

static const char *recurrence(inference *s, const lc_recurrence_op *op) {
    int64_t width;
    CHECK(check_recurrence(s, op, s->node->op == LC_OP_delta_rule, &width));
    return result(s, shape(s, op->x).rows, width);
}

static lc_shape transposed_if(bool transpose, lc_shape x) {
    return transpose ? (lc_shape){x.type, x.packed, x.cols, x.rows} : x;
}

static const char *product(inference *s, const lc_product_op *op) {
    for (int i = 0; i < LC_PRODUCT_TERMS && (i == 0 || op->a[i]); i++) {
        REQUIRE(op->a[i] && op->b[i], "a term needs two factors");
        lc_shape a = transposed_if(op->transpose_a[i], shape(s, op->a[i]));
        lc_shape b = transposed_if(op->transpose_b[i], shape(s, op->b[i]));
        REQUIRE(a.cols == b.rows, "the inner sizes differ");
        REQUIRE(b.cols >= 1, "the weight must have a fixed number of rows");
        if (i == 0) result(s, a.rows, b.cols);
        REQUIRE(s->results[0].rows == a.rows && s->results[0].cols == b.cols &&
                    (!op->addend || has_shape(s, op->addend, a.rows, b.cols)),
                "the terms must have one shape");
    }
    return NULL;
}

static const char *expert_product(inference *s, const lc_expert_product_op *op) {
    lc_shape weight = shape(s, op->weight), chosen = shape(s, op->experts);
    CHECK(check_stack(s, op->weight, op->width));
    CHECK(check_expert_inputs(s, op->x, op->experts, weight.rows / op->width,
                              op->backward ? op->width : weight.cols));
    return result(s, chosen.rows, chosen.cols * (op->backward ? weight.cols : op->width));
}

static const char *by_expert(inference *s, const lc_by_expert_op *op) {
    lc_shape table = shape(s, op->table), chosen = shape(s, op->experts);
    REQUIRE(op->width > 0 && table.rows == 1 && table.cols % op->width == 0,
            "the table must be one row, with a part for each expert");
    if (s->node->op == LC_OP_take_by_expert)
        return op->gradient ? ONLY_BACKWARD : result(s, chosen.rows, chosen.cols * op->width);
    REQUIRE(has_shape(s, op->gradient, chosen.rows, chosen.cols * op->width), BAD_GRADIENT_SHAPE);
    return result_like(s, op->table);
}

static const char *cross_entropy(inference *s, const lc_cross_entropy_op *op) {
    int64_t rows = shape(s, op->logits).rows;
    REQUIRE(has_shape(s, op->labels, rows, 1), "each row of logits needs an int32 label");
    if (s->node->op != LC_OP_cross_entropy_backward)
        return op->gradient ? ONLY_BACKWARD
                            : result(s, rows, s->node->op == LC_OP_token_scores ? 2 : 1);
    return same_shape(s, op->gradient, op->labels) ? result_like(s, op->logits)
                                                   : BAD_GRADIENT_SHAPE;
}

static const char *activation_backward(inference *s, const lc_activation_backward_op *op) {
    REQUIRE(op->activation != LC_IDENTITY, "the activation is missing");
    REQUIRE(same_shape(s, op->gradient, op->x) && (!op->factor || same_shape(s, op->factor, op->x)),
            BAD_GRADIENT_SHAPE);
    return result_like(s, op->x);
}

static const char *norm_backward(inference *s, const lc_norm_backward_op *op) {
    REQUIRE(same_shape(s, op->gradient, op->x), BAD_GRADIENT_SHAPE);
    CHECK(check_norm_in_parts(s, op->x, op->weight, op->epsilon));
    return result_like(s, op->x);
}

static const char *clamped_swiglu_backward(inference *s, const lc_clamped_swiglu_backward_op *op) {
    REQUIRE(same_shape(s, op->gate, op->up) && same_shape(s, op->gradient, op->up),
            BAD_GRADIENT_SHAPE);
    result_like(s, op->gate);
    return result_like(s, op->up);
}

static const char *route_backward(inference *s, const lc_route_backward_op *op) {
    REQUIRE(same_shape(s, op->shares, op->experts) && same_shape(s, op->gradient, op->shares) &&
                shape(s, op->shares).rows == shape(s, op->scores).rows,
            BAD_GRADIENT_SHAPE);
    return result_like(s, op->scores);
}

static const char *expert_gradient(inference *s, const lc_expert_gradient_op *op) {
    lc_shape gradient = shape(s, op->gradient), chosen = shape(s, op->experts);
    CHECK(check_expert_inputs(s, op->x, op->experts, op->n_experts, op->n_inputs));
    REQUIRE(gradient.rows == chosen.rows && gradient.cols % chosen.cols == 0, BAD_GRADIENT_SHAPE);
    return result(s, gradient.cols / chosen.cols * op->n_experts, op->n_inputs);
}

static const char *mix_experts_backward(inference *s, const lc_mix_experts_backward_op *op) {
    lc_shape gradient = shape(s, op->gradient), shares = shape(s, op->shares);
    REQUIRE(shares.rows == gradient.rows &&
                has_shape(s, op->x, gradient.rows, gradient.cols * shares.cols),
            BAD_GRADIENT_SHAPE);
    result_like(s, op->x);
    return result_like(s, op->shares);
}

static const char *attention_backward(inference *s, const lc_attention_backward_op *op) {
    lc_shape q = shape(s, op->q);
    REQUIRE(same_shape(s, op->gradient, op->q), BAD_GRADIENT_SHAPE);
    REQUIRE(same_shape(s, op->k, op->v), "keys and values must have one shape");
    CHECK(check_heads(s, op->k, LC_ABSENT, op->head_size));
    CHECK(check_scores(s, op->q, op->k, op->scale, op->cap));
    REQUIRE(!op->sinks || has_shape(s, op->sinks, 1, q.cols / op->head_size),
            "each head needs one sink");
    CHECK(result(s, q.rows, q.cols + shape(s, op->sinks).cols));
    result_like(s, op->k);
    return result_like(s, op->v);
}

static const char *causal_conv_backward(inference *s, const lc_causal_conv_backward_op *op) {
    CHECK(check_taps(s, op->x, op->weight));
    REQUIRE(same_shape(s, op->gradient, op->x), BAD_GRADIENT_SHAPE);
    result_like(s, op->x);
    return result_like(s, op->weight);
}

static const char *recurrence_backward(inference *s, const lc_recurrence_backward_op *op) {
    lc_recurrence_op forward = lc_forward_recurrence(op);
    lc_shape steps = shape(s, op->steps);
    int64_t width;
    CHECK(check_recurrence(s, &forward, s->node->op == LC_OP_delta_rule_backward, &width));
    REQUIRE(has_shape(s, op->out, steps.rows, width) && same_shape(s, op->gradient, op->out),
            BAD_GRADIENT_SHAPE);
    result_like(s, op->x);
    return result(s, steps.rows, 3 * steps.cols);
}

static const char *const BAD_PARTS = "a row must be a whole number of parts";

static const char *sum(inference *s, const lc_sum_op *op) {
    REQUIRE(op->width > 0 && shape(s, op->x).cols % op->width == 0, BAD_PARTS);
    return result(s, s->node->op == LC_OP_sum_rows ? 1 : shape(s, op->x).rows, op->width);
}

static const char *dot_parts(inference *s, const lc_dot_parts_op *op) {
    lc_shape a = shape(s, op->a);
    REQUIRE(same_shape(s, op->a, op->b), "the two operands must have one shape");
    REQUIRE(op->width > 0 && a.cols % op->width == 0, BAD_PARTS);
    return result(s, a.rows, a.cols / op->width);
}

static const char *join(inference *s, const lc_join_op *op) {
    int64_t rows = shape(s, op->part[0]).rows, cols = 0;
    for (int i = 0; i < LC_MAX_RESULTS && op->part[i]; i++) {
        REQUIRE(shape(s, op->part[i]).rows == rows, "the parts must have the same rows");
        cols += shape(s, op->part[i]).cols;
    }
    REQUIRE(cols >= 1 && cols <= LC_MAX_DIMENSION, "the rows are empty or too long");
    return result(s, rows, cols);
}

static const char *add_rows(inference *s, const lc_add_rows_op *op) {
    lc_shape indices = shape(s, op->indices);
    REQUIRE(indices.cols == 1 && has_shape(s, op->x, indices.rows, shape(s, op->table).cols),
            BAD_GRADIENT_SHAPE);
    return result_like(s, op->table);
}

const char *lc_infer_shapes(const lc_graph *graph, lc_node *node,
                            lc_shape results[LC_MAX_RESULTS]) {
    inference s = {graph->values, node, results};
    switch (node->op) {
#define SIGNATURE(name, operands, attributes)
#define OP(name, signature)                                                                        \
    case LC_OP_##name: return signature(&s, &node->signature);
#include "graph/schema.def"
    default: return "there is no such op";
    }
}
