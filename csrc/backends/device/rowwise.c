// The ops whose rows are independent and cheap.
#include "backends/device/translation.h"

// A copy of x, to be changed as an op needs.
static struct lc_map_arguments copying(lc_matrix x, lc_matrix out) {
    return (struct lc_map_arguments){.cols = out.cols,
                                     .result = lc_address(out),
                                     .x = lc_address(x),
                                     .x_stride = x.cols,
                                     .n_table_rows = x.rows,
                                     .factor = 1};
}

lc_status lc_translate_take_rows(lc_translation *t) {
    lc_matrix table = lc_source_of(t, 0), out = lc_target_of(t, 0);
    struct lc_map_arguments a = copying(table, out);
    a.indices = lc_address(lc_source_of(t, 1));
    a.fault = lc_fault_address(t);
    int64_t n_groups = lc_row_groups(out.rows, out.cols);
    return table.packed ? LC_LAUNCH(t, take_weights, table.type, 0, n_groups, a)
                        : LC_LAUNCH(t, map, 0, 0, n_groups, a);
}

lc_status lc_translate_map(lc_translation *t) {
    lc_op op = t->node->op;
    lc_matrix other = lc_source_of(t, 1), out = lc_target_of(t, 0);
    struct lc_map_arguments a = copying(lc_source_of(t, 0), out);
    a.other = lc_address(other);
    a.other_stride = other.rows == 1 ? 0 : other.cols;
    a.indices = lc_address(lc_source_of(t, 2));
    a.activation = lc_op_activation(op, t->node->call.params);
    a.combination = op == LC_OP_ADD            ? LC_WITH_ADDEND
                    : op == LC_OP_MUL          ? LC_WITH_FACTOR
                    : op == LC_OP_REPLACE_ROWS ? LC_WITH_REPLACEMENT
                                               : LC_WITH_NOTHING;
    if (op == LC_OP_SCALE) a.factor = t->node->call.params[0];
    return LC_LAUNCH(t, map, 0, 0, lc_row_groups(out.rows, out.cols), a);
}

lc_status lc_translate_split(lc_translation *t) {
    for (int64_t i = 0, first = 0; i < t->node->call.n_results; i++) {
        lc_matrix part = lc_target_of(t, i);
        struct lc_map_arguments a = copying(lc_source_of(t, 0), part);
        a.x += first * sizeof(float);
        LC_TRY(LC_LAUNCH(t, map, 0, 0, lc_row_groups(part.rows, part.cols), a));
        first += part.cols;
    }
    return LC_OK;
}

lc_status lc_translate_norm(lc_translation *t) {
    lc_matrix x = lc_source_of(t, 0), weight = lc_source_of(t, 1);
    struct lc_norm_arguments a = {
        .cols = weight.cols,
        .result = lc_address(lc_target_of(t, 0)),
        .x = lc_address(x),
        .weight = lc_address(weight),
        .bias = lc_address(lc_source_of(t, 2)),
        .centered = t->node->op == LC_OP_LAYER_NORM,
        .epsilon = t->node->call.params[0],
    };
    return LC_LAUNCH(t, norm, 0, 0, x.rows * x.cols / weight.cols, a);
}

lc_status lc_translate_rope_table(lc_translation *t) {
    lc_matrix frequencies = lc_source_of(t, 1), out = lc_target_of(t, 0);
    struct lc_rope_arguments a = {
        .cols = frequencies.cols,
        .result = lc_address(out),
        .x = lc_address(lc_source_of(t, 0)),
        .table = lc_address(frequencies),
        .divisors = lc_address(lc_source_of(t, 2)),
        .magnitude = t->node->call.params[0],
    };
    return LC_LAUNCH(t, rope_table, 0, 0, lc_row_groups(out.rows, a.cols), a);
}

lc_status lc_translate_rope(lc_translation *t) {
    lc_matrix table = lc_source_of(t, 1), out = lc_target_of(t, 0);
    struct lc_rope_arguments a = {
        .cols = out.cols,
        .result = lc_address(out),
        .x = lc_address(lc_source_of(t, 0)),
        .table = lc_address(table),
        .head_size = t->node->call.params[LC_ROPE_HEAD_SIZE],
        .table_cols = table.cols,
        .interleaved = t->node->call.params[LC_ROPE_INTERLEAVED] != 0,
    };
    return LC_LAUNCH(t, rope, 0, 0, lc_row_groups(out.rows, out.cols), a);
}
