#include "graph/graph.h"

#include <stdlib.h>

#include "backends/backend.h"

static void destroy_graph(void *object) {
    lc_graph *graph = object;
    for (int i = 0; i < graph->n_values; i++) lc_release(graph->values[i].tensor);
    free(graph->values);
    free(graph->nodes);
}

lc_status lc_graph_new(lc_graph **graph) {
    *graph = lc_object_new(sizeof **graph, LC_KIND_GRAPH, destroy_graph);
    return *graph ? LC_OK : lc_fail_memory();
}

// Makes room for any one addition, so that the addition itself cannot fail.
static lc_status prepare_change(lc_graph *graph) {
    if (atomic_load(&graph->frozen))
        return lc_fail(LC_BAD_ARGUMENT, "a graph cannot change once it has been planned or run");
    LC_TRY(lc_grow(&graph->nodes, &graph->node_capacity, graph->n_nodes + 1, sizeof(lc_node)));
    return lc_grow(&graph->values, &graph->value_capacity, graph->n_values + LC_MAX_RESULTS,
                   sizeof(lc_value));
}

static int add_value(lc_graph *graph, lc_value value) {
    value.first_use[LC_HOST] = value.first_use[LC_DEVICE] = value.last_use = LC_ABSENT;
    graph->values[graph->n_values] = value;
    return graph->n_values++;
}

static lc_status check_value(const lc_graph *graph, int value) {
    if (value >= 0 && value < graph->n_values) return LC_OK;
    return lc_fail(LC_BAD_ARGUMENT, "the graph has no value %d", value);
}

lc_status lc_graph_input(lc_graph *graph, lc_shape shape, int *value) {
    LC_TRY(prepare_change(graph));
    if (shape.packed) return lc_fail(LC_BAD_ARGUMENT, "an input must be dense");
    if (shape.rows < -LC_MAX_SYMBOLS)
        return lc_fail(LC_BAD_ARGUMENT, "a graph has at most %d open row counts", LC_MAX_SYMBOLS);
    LC_TRY(lc_shape_check((lc_shape){shape.type, false, lc_max(shape.rows, 0), shape.cols}));
    *value = add_value(graph, (lc_value){shape, LC_INPUT, .slot = graph->n_inputs++});
    return LC_OK;
}

lc_status lc_graph_constant(lc_graph *graph, lc_tensor *tensor, int *value) {
    LC_TRY(prepare_change(graph));
    *value = add_value(graph, (lc_value){tensor->shape, LC_CONSTANT, .tensor = lc_retain(tensor)});
    return LC_OK;
}

lc_status lc_graph_output(lc_graph *graph, int value) {
    LC_TRY(prepare_change(graph));
    LC_TRY(check_value(graph, value));
    if (graph->values[value].role != LC_INTERMEDIATE)
        return lc_fail(LC_BAD_ARGUMENT, "an output must be an op's result, and be declared once");
    graph->values[value].role = LC_OUTPUT;
    graph->values[value].slot = graph->n_outputs++;
    return LC_OK;
}

lc_status lc_graph_shape(const lc_graph *graph, int value, lc_shape *shape) {
    LC_TRY(check_value(graph, value));
    *shape = graph->values[value].shape;
    return LC_OK;
}

lc_status lc_graph_apply(lc_graph *graph, const char *name, lc_call *call) {
    lc_op op;
    LC_TRY(lc_op_find(name, &op));
    LC_TRY(prepare_change(graph));
    lc_signature signature = {.params = call->params};
    for (int i = 0; i < LC_MAX_OPERANDS; i++) {
        if (call->operands[i] == LC_ABSENT) continue;
        LC_TRY(check_value(graph, call->operands[i]));
        signature.operands[i] = &graph->values[call->operands[i]].shape;
    }
    LC_TRY(lc_op_infer(op, &signature));

    int node = graph->n_nodes++;
    for (int i = 0; i < LC_MAX_OPERANDS; i++) {
        if (call->operands[i] == LC_ABSENT) continue;
        lc_value *operand = &graph->values[call->operands[i]];
        if (operand->first_use[call->on_device] == LC_ABSENT)
            operand->first_use[call->on_device] = node;
        operand->last_use = node;
    }
    call->n_results = signature.n_results;
    for (int i = 0; i < call->n_results; i++)
        call->results[i] = add_value(graph, (lc_value){signature.results[i], LC_INTERMEDIATE,
                                                       .made_on_device = call->on_device});
    graph->nodes[node] = (lc_node){op, *call};
    return LC_OK;
}
