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

// Appends a float32 result to the node. It returns NULL, so that a rule can end with it.
static const char *result(inference *s, int64_t rows, int64_t cols) {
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

static const char *take_columns(inference *s, const lc_take_columns_op *op) {
    lc_shape x = shape(s, op->x);
    REQUIRE(op->width > 0 && (int64_t)op->first + op->width <= op->period &&
                x.cols % op->period == 0,
            "the columns must lie within a period, and a row be a whole number of those");
    return result(s, x.rows, x.cols / op->period * op->width);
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

static const char *expert_matmul(inference *s, const lc_expert_matmul_op *op) {
    lc_shape x = shape(s, op->x), weight = shape(s, op->weight), chosen = shape(s, op->experts);
    REQUIRE(op->width > 0 && weight.rows > 0 && weight.rows % op->width == 0 &&
                weight.rows / op->width <= LC_MAX_EXPERTS,
            "the weight must be a stack of matrices, with one for each expert");
    REQUIRE(chosen.rows == x.rows && chosen.cols <= weight.rows / op->width,
            "each row of x needs a row of experts");
    REQUIRE(x.cols == weight.cols || x.cols == chosen.cols * weight.cols,
            "a row of x must be one input, or one for each of its experts");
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
    bool attends = s->node->op == LC_OP_attention;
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
    return result_like(s, op->q);
}

static const char *causal_conv(inference *s, const lc_causal_conv_op *op) {
    lc_shape x = shape(s, op->x), weight = shape(s, op->weight);
    REQUIRE(weight.type == LC_F32 || weight.type == LC_F16 || weight.type == LC_BF16,
            "the weight must not be quantised");
    REQUIRE(weight.rows == x.cols && weight.cols >= 2 && weight.cols <= LC_MAX_TAPS,
            "the weight needs a row of a few taps for each column of x");
    REQUIRE(!op->bias || has_shape(s, op->bias, 1, x.cols), "a bias must fit its weight");
    return result_like(s, op->x);
}

static const char *recurrence(inference *s, const lc_recurrence_op *op) {
    lc_shape x = shape(s, op->x), steps = shape(s, op->steps);
    int64_t n_heads = steps.cols, width = x.cols - 2 * (int64_t)op->n_key_heads * op->key_size;
    REQUIRE(op->n_key_heads > 0 && n_heads % op->n_key_heads == 0 && op->key_size > 0 &&
                op->key_size <= LC_MAX_HEAD_SIZE,
            "each key head must serve a whole number of heads");
    REQUIRE(width > 0 && width % n_heads == 0 && width / n_heads <= LC_MAX_HEAD_SIZE,
            "a row must be the queries, the keys, and the values of a whole number of heads");
    REQUIRE(steps.rows == x.rows && has_shape(s, op->step_bias, 1, n_heads) &&
                same_shape(s, op->log_decay, op->step_bias),
            "each head needs a step for each token, a bias and a decay");
    REQUIRE(s->node->op == LC_OP_delta_rule ? same_shape(s, op->rates, op->steps) && !op->skip
                                            : same_shape(s, op->skip, op->step_bias) && !op->rates,
            "delta_rule takes a rate for each step, and selective_scan a skip for each head");
    return result(s, x.rows, width);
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

static const char *cross_entropy(inference *s, const lc_cross_entropy_op *op) {
    int64_t rows = shape(s, op->logits).rows;
    REQUIRE(has_shape(s, op->labels, rows, 1), "each row of logits needs an int32 label");
    if (s->node->op == LC_OP_cross_entropy)
        return op->gradient ? "only the backward op takes a gradient" : result(s, rows, 1);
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

static const char *attention_backward(inference *s, const lc_attention_backward_op *op) {
    REQUIRE(same_shape(s, op->gradient, op->q), BAD_GRADIENT_SHAPE);
    REQUIRE(same_shape(s, op->k, op->v), "keys and values must have one shape");
    CHECK(check_heads(s, op->k, LC_ABSENT, op->head_size));
    CHECK(check_scores(s, op->q, op->k, op->scale, op->cap));
    result_like(s, op->q);
    result_like(s, op->k);
    return result_like(s, op->v);
}

static const char *sum_rows(inference *s, const lc_sum_rows_op *op) {
    REQUIRE(op->width > 0 && shape(s, op->x).cols % op->width == 0,
            "a row must be a whole number of parts");
    return result(s, 1, op->width);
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
