// The ops whose rows are independent and cheap.
#include "backends/device/translation.h"

// Returns map's arguments for a plain copy of x, which an op then adjusts.
static struct lc_map_arguments copy_arguments(lc_matrix x, lc_matrix out) {
    return (struct lc_map_arguments){.cols = out.cols,
                                     .result = lc_address(out),
                                     .x = lc_address(x),
                                     .x_stride = x.cols,
                                     .n_table_rows = x.rows,
                                     .factor = 1};
}

static lc_status launch_map(lc_translation *t, struct lc_map_arguments a, lc_matrix out) {
    return LC_LAUNCH(t, map, 0, 0, lc_row_groups(out.rows, out.cols), a);
}

static lc_status launch_pair(lc_translation *t, struct lc_map_arguments a, int second,
                             uint32_t combination) {
    lc_matrix other = lc_device_operand(t, second);
    a.other = lc_address(other);
    a.other_stride = other.rows == 1 ? 0 : other.cols;
    a.combination = combination;
    return launch_map(t, a, lc_device_result(t, 0));
}

// Returns map's arguments for a copy from an operand to the node's result.
static struct lc_map_arguments operand_copy_arguments(const lc_translation *t, int value) {
    return copy_arguments(lc_device_operand(t, value), lc_device_result(t, 0));
}

lc_status lc_translate_unary(lc_translation *t) {
    struct lc_map_arguments a = operand_copy_arguments(t, t->node->unary.x);
    a.activation = lc_unary_activation(t->node->op);
    return launch_map(t, a, lc_device_result(t, 0));
}

lc_status lc_translate_binary(lc_translation *t) {
    const lc_binary_op *op = &t->node->binary;
    struct lc_map_arguments a = operand_copy_arguments(t, op->a);
    a.activation = op->activation;
    return launch_pair(t, a, op->b, t->node->op == LC_OP_add ? LC_WITH_ADDEND : LC_WITH_FACTOR);
}

lc_status lc_launch_residual(lc_translation *t, int residual) {
    if (!residual) return LC_OK;
    return launch_pair(t, operand_copy_arguments(t, t->node->results[0]), residual, LC_WITH_ADDEND);
}

lc_status lc_translate_scale(lc_translation *t) {
    struct lc_map_arguments a = operand_copy_arguments(t, t->node->scale.x);
    a.factor = t->node->scale.factor;
    return launch_map(t, a, lc_device_result(t, 0));
}

lc_status lc_translate_take_rows(lc_translation *t) {
    const lc_take_rows_op *op = &t->node->take_rows;
    lc_matrix table = lc_device_operand(t, op->table), out = lc_device_result(t, 0);
    struct lc_map_arguments a = copy_arguments(table, out);
    a.indices = lc_address(lc_device_operand(t, op->indices));
    a.fault = lc_fault_address(t);
    if (!table.packed) return launch_map(t, a, out);
    return LC_LAUNCH(t, take_weights, table.type, 0, lc_row_groups(out.rows, out.cols), a);
}

lc_status lc_translate_replace_rows(lc_translation *t) {
    const lc_replace_rows_op *op = &t->node->replace_rows;
    struct lc_map_arguments a = operand_copy_arguments(t, op->x);
    a.indices = lc_address(lc_device_operand(t, op->flags));
    return launch_pair(t, a, op->replacement, LC_WITH_REPLACEMENT);
}

lc_status lc_translate_split(lc_translation *t) {
    for (int64_t i = 0, first = 0; i < t->node->n_results; i++) {
        lc_matrix part = lc_device_result(t, i);
        struct lc_map_arguments a = copy_arguments(lc_device_operand(t, t->node->split.x), part);
        a.x += first * sizeof(float);
        LC_TRY(launch_map(t, a, part));
        first += part.cols;
    }
    return LC_OK;
}

// Launches a norm of x. `a` already has the result and the settings.
static lc_status launch_norm(lc_translation *t, lc_matrix x, int weight_value,
                             struct lc_norm_arguments a) {
    lc_matrix weight = lc_device_operand(t, weight_value);
    a.cols = weight.cols;
    a.x = lc_address(x);
    a.weight = lc_address(weight);
    return LC_LAUNCH(t, norm, 0, 0, x.rows * x.cols / weight.cols, a);
}

lc_status lc_launch_rms_norm(lc_translation *t, lc_matrix *x, int weight, float epsilon) {
    if (!weight || !x->data) return LC_OK;
    uint64_t normed = lc_take_scratch(t, x->rows * x->cols * sizeof(float));
    LC_TRY(launch_norm(t, *x, weight,
                       (struct lc_norm_arguments){.result = normed, .epsilon = epsilon}));
    x->data = (void *)normed;
    return LC_OK;
}

lc_status lc_translate_norm(lc_translation *t) {
    const lc_norm_op *op = &t->node->norm;
    struct lc_norm_arguments a = {
        .result = lc_address(lc_device_result(t, 0)),
        .bias = lc_address(lc_device_operand(t, op->bias)),
        .centered = t->node->op == LC_OP_layer_norm,
        .epsilon = op->epsilon,
    };
    LC_TRY(launch_norm(t, lc_device_operand(t, op->x), op->weight, a));
    return lc_launch_residual(t, op->residual);
}

lc_status lc_translate_rope_table(lc_translation *t) {
    const lc_rope_table_op *op = &t->node->rope_table;
    lc_matrix frequencies = lc_device_operand(t, op->frequencies), out = lc_device_result(t, 0);
    struct lc_rope_arguments a = {
        .cols = frequencies.cols,
        .result = lc_address(out),
        .x = lc_address(lc_device_operand(t, op->positions)),
        .table = lc_address(frequencies),
        .divisors = lc_address(lc_device_operand(t, op->divisors)),
        .magnitude = op->magnitude,
    };
    return LC_LAUNCH(t, rope_table, 0, 0, lc_row_groups(out.rows, a.cols), a);
}

lc_status lc_translate_rope(lc_translation *t) {
    const lc_rope_op *op = &t->node->rope;
    lc_matrix table = lc_device_operand(t, op->table), out = lc_device_result(t, 0);
    struct lc_rope_arguments a = {
        .cols = out.cols,
        .result = lc_address(out),
        .x = lc_address(lc_device_operand(t, op->x)),
        .table = lc_address(table),
        .head_size = op->head_size,
        .table_cols = table.cols,
        .interleaved = op->interleaved,
    };
    return LC_LAUNCH(t, rope, 0, 0, lc_row_groups(out.rows, out.cols), a);
}
