// The op table and its shape rules.
#include "graph/ops.h"

#include <string.h>

// A rule returns NULL, or what is wrong.
typedef const char *shape_rule(lc_signature *s);

static bool is_floats(const lc_shape *x) { return x && !x->packed && x->type == LC_F32; }

static bool is_indices(const lc_shape *x) { return x && x->type == LC_I32 && x->cols == 1; }

static bool has_shape(const lc_shape *x, int64_t rows, int64_t cols) {
    return is_floats(x) && x->rows == rows && x->cols == cols;
}

static bool is_whole(double param, int64_t least) {
    return param >= least && param <= INT32_MAX && param == (int64_t)param;
}

static const char *result(lc_signature *s, int64_t rows, int64_t cols) {
    s->results[s->n_results++] = (lc_shape){LC_F32, false, rows, cols};
    return NULL;
}

static const char *like_first(lc_signature *s) {
    const lc_shape *x = s->operands[0];
    return is_floats(x) ? result(s, x->rows, x->cols) : "the first operand must be float32";
}

static const char *take_rows(lc_signature *s) {
    const lc_shape *table = s->operands[0], *indices = s->operands[1];
    if (!table || table->type == LC_I32) return "the table must be float32 or a weight";
    if (!is_indices(indices)) return "the indices must be a vector of int32";
    return result(s, indices->rows, table->cols);
}

static const char *replace_rows(lc_signature *s) {
    const lc_shape *x = s->operands[0], *flags = s->operands[2];
    if (x && (!has_shape(s->operands[1], x->rows, x->cols) || !is_indices(flags) ||
              flags->rows != x->rows))
        return "each row needs a replacement and a flag";
    return like_first(s);
}

static bool is_activation(double param, lc_activation least) {
    return is_whole(param, least) && param <= LC_TANH;
}

static const char *binary(lc_signature *s) {
    if (!is_activation(s->params[0], LC_IDENTITY)) return "there is no such activation";
    const lc_shape *a = s->operands[0], *b = s->operands[1];
    if (a && !has_shape(b, a->rows, a->cols) && !has_shape(b, 1, a->cols))
        return "the second operand must be float32, of the first one's shape or one row of it";
    return like_first(s);
}

static const char *check_norm(const lc_shape *x, const lc_shape *weight, double epsilon) {
    if (!x || !has_shape(weight, 1, x->cols)) return "the norm's weight must be as long as a row";
    return epsilon >= 0 ? NULL : "epsilon must not be negative";
}

static const char *rms_norm(lc_signature *s) {
    const lc_shape *x = s->operands[0], *weight = s->operands[1];
    bool in_parts = x && weight && x->cols % weight->cols == 0;
    const char *fault = check_norm(in_parts ? weight : x, weight, s->params[0]);
    return fault ? fault : like_first(s);
}

static const char *layer_norm(lc_signature *s) {
    const lc_shape *x = s->operands[0], *bias = s->operands[2];
    const char *fault = check_norm(x, s->operands[1], s->params[0]);
    if (!fault && bias && !has_shape(bias, 1, x->cols)) return "the bias must be as long as a row";
    return fault ? fault : like_first(s);
}

static const char *split(lc_signature *s) {
    const lc_shape *x = s->operands[0];
    if (!is_floats(x)) return "x must be float32";
    int64_t left = x->cols;
    for (int i = 0; i < LC_MAX_RESULTS && is_whole(s->params[i], 1); i++) {
        left -= s->params[i];
        result(s, x->rows, s->params[i]);
    }
    return left ? "the widths must add up to a row" : NULL;
}

static const char *matmul(lc_signature *s) {
    const lc_shape *x = s->operands[LC_MATMUL_X], *norm = s->operands[LC_MATMUL_NORM];
    const lc_shape *residual = s->operands[LC_MATMUL_RESIDUAL];
    if (!is_floats(x)) return "x must be float32";
    for (int i = 0; i < LC_MAX_RESULTS; i++) {
        const lc_shape *weight = s->operands[LC_MATMUL_WEIGHTS + i];
        const lc_shape *bias = s->operands[LC_MATMUL_BIASES + i];
        if (!weight && !bias) continue;
        if (!weight || i != s->n_results) return "a weight is missing";
        if (!weight->packed) return "a weight must be a constant matrix";
        if (weight->cols != x->cols) return "the rows of x and of the weight differ in length";
        if (bias && !has_shape(bias, 1, weight->rows)) return "a bias must fit its weight";
        result(s, x->rows, weight->rows);
    }
    if (s->n_results == 0) return "a weight is missing";
    if (!is_activation(s->params[LC_MATMUL_ACTIVATION], LC_IDENTITY))
        return "there is no such activation";
    if (s->params[LC_MATMUL_GATED] != 0) {
        if (s->n_results != 2 || s->results[0].cols != s->results[1].cols || residual)
            return "gating takes two weights of one shape and no residual";
        s->n_results = 1;
    }
    if (residual && (s->n_results != 1 || !has_shape(residual, x->rows, s->results[0].cols)))
        return "the residual must have the shape of the only result";
    return norm ? check_norm(x, norm, s->params[LC_MATMUL_EPSILON]) : NULL;
}

static bool is_weight(const lc_shape *w, int64_t rows, int64_t cols) {
    return w && w->packed && w->rows == rows && w->cols == cols;
}

static const char *experts(lc_signature *s) {
    const lc_shape *x = s->operands[LC_EXPERTS_X], *scores = s->operands[LC_EXPERTS_SCORES];
    const lc_shape *down = s->operands[LC_EXPERTS_DOWN];
    if (!is_floats(x) || !is_floats(scores) || scores->rows != x->rows)
        return "each row of x needs a row of scores";
    int64_t count = scores->cols;
    if (count > LC_MAX_EXPERTS || !is_whole(s->params[LC_EXPERTS_USED], 1) ||
        s->params[LC_EXPERTS_USED] > count)
        return "the number of experts, or of those used, is out of range";
    if (!down || !is_weight(down, count * x->cols, down->cols) ||
        !is_weight(s->operands[LC_EXPERTS_GATE], count * down->cols, x->cols) ||
        !is_weight(s->operands[LC_EXPERTS_UP], count * down->cols, x->cols))
        return "the weights must be a stack of matrices, one for each score";
    return like_first(s);
}

static const char *rope_table(lc_signature *s) {
    const lc_shape *positions = s->operands[0], *frequencies = s->operands[1];
    if (!is_indices(positions)) return "the positions must be a vector of int32";
    if (!is_floats(frequencies) || frequencies->rows != 1)
        return "the frequencies must be a vector of float32";
    if (s->operands[2] && !has_shape(s->operands[2], 1, frequencies->cols))
        return "each frequency needs a divisor";
    return result(s, positions->rows, 2 * frequencies->cols);
}

static const char *check_heads(const lc_shape *x, const lc_shape *table, double head_size) {
    if (!is_floats(x)) return "heads must be float32";
    if (!is_whole(head_size, 1) || x->cols % (int64_t)head_size)
        return "a row must be a whole number of heads";
    if (table &&
        (!is_floats(table) || table->rows != x->rows || table->cols % 2 || table->cols > head_size))
        return "the table must have a row for each token, and be no wider than a head";
    return NULL;
}

static const char *rope(lc_signature *s) {
    if (!s->operands[1]) return "the table is missing";
    const char *fault = check_heads(s->operands[0], s->operands[1], s->params[LC_ROPE_HEAD_SIZE]);
    return fault ? fault : like_first(s);
}

// For the operands from `first` to `last`, of queries, keys and values.
static const char *check_attention(const lc_signature *s, int first, int last) {
    const lc_shape *k = s->operands[LC_ATTENTION_K];
    for (int i = LC_ATTENTION_Q; i <= LC_ATTENTION_V; i++) {
        if (i < first || i > last) {
            if (s->operands[i]) return "too many operands";
            continue;
        }
        const char *fault = check_heads(s->operands[i], s->operands[LC_ATTENTION_TABLE],
                                        s->params[LC_ATTENTION_HEAD_SIZE]);
        if (fault) return fault;
    }
    if (k && !has_shape(s->operands[LC_ATTENTION_V], k->rows, k->cols))
        return "keys and values must have one shape";
    if (!is_whole(s->params[LC_ATTENTION_LAYER], 0) || !is_whole(s->params[LC_ATTENTION_WINDOW], 0))
        return "the layer and the window must be whole numbers";
    if (first == LC_ATTENTION_Q && !(s->params[LC_ATTENTION_SCALE] > 0))
        return "the scale must be positive";
    return s->params[LC_ATTENTION_CAP] >= 0 ? NULL : "the cap must not be negative";
}

static const char *attention(lc_signature *s) {
    const lc_shape *q = s->operands[LC_ATTENTION_Q], *k = s->operands[LC_ATTENTION_K];
    const lc_shape *bias = s->operands[LC_ATTENTION_BIAS];
    const char *fault = check_attention(s, LC_ATTENTION_Q, LC_ATTENTION_V);
    if (fault) return fault;
    if (k->rows != q->rows || q->cols % k->cols)
        return "each key head must serve a whole number of query heads";
    if (bias && (!is_floats(bias) || bias->rows % 2 != 1 ||
                 bias->cols * s->params[LC_ATTENTION_HEAD_SIZE] != q->cols))
        return "the bias must have an odd number of rows, and a column for each head";
    return like_first(s);
}

static const char *store_source(lc_signature *s) {
    return check_attention(s, LC_ATTENTION_K, LC_ATTENTION_V);
}

static const char *cross_attention(lc_signature *s) {
    const char *fault = check_attention(s, LC_ATTENTION_Q, LC_ATTENTION_Q);
    return fault ? fault : like_first(s);
}

static const char *product(lc_signature *s) {
    const lc_shape *const *factors = s->operands + LC_PRODUCT_FACTORS,
                          *sum = s->operands[LC_PRODUCT_ADDEND];
    for (int i = 0; i < 2 * LC_PRODUCT_TERMS && (i == 0 || factors[i]); i += 2) {
        const lc_shape *a = factors[i], *b = factors[i + 1];
        if (!is_floats(a) || !b || b->type == LC_I32)
            return "the operands must be float32, or the second a weight";
        bool turn_a = s->params[i] != 0, turn_b = s->params[i + 1] != 0;
        int64_t rows = turn_a ? a->cols : a->rows, cols = turn_b ? b->rows : b->cols;
        if ((turn_a ? a->rows : a->cols) != (turn_b ? b->cols : b->rows))
            return "the inner sizes differ";
        if (cols < 1) return "the weight must have a fixed number of rows";
        if (sum && !has_shape(sum, rows, cols)) return "the terms must have one shape";
        if (i == 0) result(s, rows, cols);
        sum = s->results;
    }
    return NULL;
}

static const char *cross_entropy(lc_signature *s) {
    const lc_shape *logits = s->operands[0], *labels = s->operands[1];
    if (!is_floats(logits) || !is_indices(labels) || labels->rows != logits->rows)
        return "each row of logits needs an int32 label";
    return result(s, logits->rows, 1);
}

static const char *const UNLIKE = "the gradient must have the shape of the result";

static bool is_like(const lc_shape *x, const lc_shape *y) {
    return y && has_shape(x, y->rows, y->cols);
}

static const char *cross_entropy_backward(lc_signature *s) {
    const char *fault = cross_entropy(s);
    s->n_results = 0;
    return fault ? fault : is_like(s->operands[2], s->results) ? like_first(s) : UNLIKE;
}

static const char *activation_backward(lc_signature *s) {
    const lc_shape *x = s->operands[0], *factor = s->operands[2];
    if (!is_activation(s->params[0], LC_SILU)) return "there is no such activation";
    return is_like(s->operands[1], x) && (!factor || is_like(factor, x)) ? like_first(s) : UNLIKE;
}

static const char *norm_backward(lc_signature *s) {
    return is_like(s->operands[2], s->operands[0]) ? rms_norm(s) : UNLIKE;
}

static const char *attention_backward(lc_signature *s) {
    if (!is_like(s->operands[3], s->operands[0])) return UNLIKE;
    s->operands[3] = NULL;
    const char *fault = attention(s);
    for (int i = LC_ATTENTION_K; !fault && i <= LC_ATTENTION_V; i++)
        result(s, s->operands[i]->rows, s->operands[i]->cols);
    return fault;
}

static const char *sum_rows(lc_signature *s) {
    const lc_shape *x = s->operands[0];
    if (!is_floats(x) || !is_whole(s->params[0], 1) || x->cols % (int64_t)s->params[0])
        return "a row must be a whole number of parts";
    return result(s, 1, s->params[0]);
}

static const char *join(lc_signature *s) {
    int64_t cols = 0;
    for (int i = 0; i < LC_MAX_RESULTS && (i == 0 || s->operands[i]); i++) {
        if (!is_floats(s->operands[i]) || s->operands[i]->rows != s->operands[0]->rows)
            return "the parts must be float32, with the same rows";
        cols += s->operands[i]->cols;
    }
    return cols > LC_MAX_DIMENSION ? "the rows are too long"
                                   : result(s, s->operands[0]->rows, cols);
}

static const char *add_rows(lc_signature *s) {
    const lc_shape *table = s->operands[0], *indices = s->operands[1];
    return table && is_indices(indices) && has_shape(s->operands[2], indices->rows, table->cols)
               ? like_first(s)
               : UNLIKE;
}

static const struct {
    const char *name;
    int n_operands;
    shape_rule *rule;
} OPS[LC_OP_COUNT] = {
    [LC_OP_TAKE_ROWS] = {"take_rows", 2, take_rows},
    [LC_OP_COPY] = {"copy", 1, like_first},
    [LC_OP_REPLACE_ROWS] = {"replace_rows", 3, replace_rows},
    [LC_OP_ADD] = {"add", 2, binary},
    [LC_OP_MUL] = {"mul", 2, binary},
    [LC_OP_SCALE] = {"scale", 1, like_first},
    [LC_OP_SILU] = {"silu", 1, like_first},
    [LC_OP_GELU] = {"gelu", 1, like_first},
    [LC_OP_GELU_TANH] = {"gelu_tanh", 1, like_first},
    [LC_OP_RELU] = {"relu", 1, like_first},
    [LC_OP_TANH] = {"tanh", 1, like_first},
    [LC_OP_RMS_NORM] = {"rms_norm", 2, rms_norm},
    [LC_OP_LAYER_NORM] = {"layer_norm", 3, layer_norm},
    [LC_OP_SPLIT] = {"split", 1, split},
    [LC_OP_MATMUL] = {"matmul", 9, matmul},
    [LC_OP_EXPERTS] = {"experts", 5, experts},
    [LC_OP_ROPE_TABLE] = {"rope_table", 3, rope_table},
    [LC_OP_ROPE] = {"rope", 2, rope},
    [LC_OP_ATTENTION] = {"attention", 5, attention},
    [LC_OP_STORE_SOURCE] = {"store_source", 3, store_source},
    [LC_OP_CROSS_ATTENTION] = {"cross_attention", 1, cross_attention},
    [LC_OP_PRODUCT] = {"product", 5, product},
    [LC_OP_CROSS_ENTROPY] = {"cross_entropy", 2, cross_entropy},
    [LC_OP_CROSS_ENTROPY_BACKWARD] = {"cross_entropy_backward", 3, cross_entropy_backward},
    [LC_OP_ACTIVATION_BACKWARD] = {"activation_backward", 3, activation_backward},
    [LC_OP_NORM_BACKWARD] = {"norm_backward", 3, norm_backward},
    [LC_OP_ATTENTION_BACKWARD] = {"attention_backward", 4, attention_backward},
    [LC_OP_SUM_ROWS] = {"sum_rows", 1, sum_rows},
    [LC_OP_JOIN] = {"join", 3, join},
    [LC_OP_ADD_ROWS] = {"add_rows", 3, add_rows},
};

lc_status lc_op_find(const char *name, lc_op *op) {
    for (*op = 0; *op < LC_OP_COUNT; ++*op)
        if (strcmp(OPS[*op].name, name) == 0) return LC_OK;
    return lc_fail(LC_UNSUPPORTED, "there is no op named %s", name);
}

const char *lc_op_name(int index) {
    return index >= 0 && index < LC_OP_COUNT ? OPS[index].name : NULL;
}

lc_status lc_op_infer(lc_op op, lc_signature *signature) {
    for (int i = OPS[op].n_operands; i < LC_MAX_OPERANDS; i++)
        if (signature->operands[i])
            return lc_fail(LC_BAD_ARGUMENT, "%s: too many operands", OPS[op].name);
    const char *fault = OPS[op].rule(signature);
    return fault ? lc_fail(LC_BAD_ARGUMENT, "%s: %s", OPS[op].name, fault) : LC_OK;
}
