// The schema as tables, and the check of a node's arguments against them.
#include "graph/check.h"

// This defines an array of fields for each signature, such as matmul_fields.
#define OPERAND(name, type) {#name, LC_FIELD_##type, false, 0},
#define OPTIONAL(name, type) {#name, LC_FIELD_##type, true, 0},
#define OPERANDS(name, type, length) {#name, LC_FIELD_##type, true, length},
#define COUNT(name) {#name, LC_FIELD_COUNT, true, 0},
#define COUNTS(name, length) {#name, LC_FIELD_COUNT, true, length},
#define NUMBER(name) {#name, LC_FIELD_NUMBER, true, 0},
#define FLAG(name) {#name, LC_FIELD_FLAG, true, 0},
#define FLAGS(name, length) {#name, LC_FIELD_FLAG, true, length},
#define ACTIVATION(name) {#name, LC_FIELD_ACTIVATION, true, 0},
#define OP(name, signature)
#define SIGNATURE(name, operands, attributes)                                                      \
    static const lc_field name##_fields[] = {operands attributes{0}};
#include "graph/schema.def"

static const struct {
    const char *name;
    const lc_field *fields;
} OPS[LC_OP_COUNT] = {
#define SIGNATURE(name, operands, attributes)
#define OP(name, signature) {#name, signature##_fields},
#include "graph/schema.def"
};

static bool is_op(int op) { return op >= 0 && op < LC_OP_COUNT; }

const char *lc_op_name(int op) { return is_op(op) ? OPS[op].name : NULL; }

const lc_field *lc_op_fields(int op) { return is_op(op) ? OPS[op].fields : NULL; }

const char *lc_activation_name(int index) {
    if (index == LC_IDENTITY) return "identity";
    for (lc_op op = 0; op < LC_OP_COUNT; op++)
        if ((int)lc_unary_activation(op) == index) return OPS[op].name;
    return NULL;
}

// Returns NULL or an error message, as check_attribute does.
static const char *check_operand(const lc_graph *graph, const lc_field *field, int value) {
    if (value == LC_ABSENT) return field->optional ? NULL : "is missing";
    if (value < 0 || value >= graph->n_values) return "is not a value of the graph";
    lc_shape shape = graph->values[value].shape;
    bool floats = !shape.packed && shape.type == LC_F32;
    switch (field->type) {
    case LC_FIELD_FLOATS: return floats ? NULL : "must be float32";
    case LC_FIELD_INTEGERS: return shape.type == LC_I32 ? NULL : "must be int32";
    case LC_FIELD_WEIGHT: return shape.packed ? NULL : "must be a constant matrix";
    default: return floats || shape.packed ? NULL : "must be float32 or a weight";
    }
}

static const char *check_attribute(const lc_field *field, lc_argument argument) {
    switch (field->type) {
    case LC_FIELD_COUNT: return argument.integer >= 0 ? NULL : "must not be negative";
    case LC_FIELD_FLAG: return argument.integer >> 1 ? "must be true or false" : NULL;
    case LC_FIELD_ACTIVATION: return lc_activation_name(argument.integer) ? NULL : "is unknown";
    default: return NULL;
    }
}

lc_status lc_node_check(const lc_graph *graph, lc_node *node, lc_shape results[LC_MAX_RESULTS]) {
    if (!is_op(node->op)) return lc_fail(LC_UNSUPPORTED, "there is no op %d", node->op);
    const char *name = OPS[node->op].name, *error;
    const lc_argument *argument = node->arguments;
    for (const lc_field *field = OPS[node->op].fields; field->name; field++)
        for (int i = 0; i < lc_max(field->length, 1); i++, argument++) {
            bool is_operand = field->type <= LC_FIELD_MATRIX;
            node->n_operands += is_operand;
            error = is_operand ? check_operand(graph, field, argument->integer)
                               : check_attribute(field, *argument);
            if (error) return lc_fail(LC_BAD_ARGUMENT, "%s: %s %s", name, field->name, error);
        }
    error = lc_infer_shapes(graph, node, results);
    return error ? lc_fail(LC_BAD_ARGUMENT, "%s: %s", name, error) : LC_OK;
}
