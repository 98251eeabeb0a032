// Building a graph.
#include <stdlib.h>
#include <string.h>

#include "graph/check.h"

static void destroy_graph(void *object) {
    lc_graph *graph = object;
    for (int i = 0; i < graph->n_values; i++) lc_release(graph->values[i].tensor);
    free(graph->values);
    free(graph->nodes);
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
    value.first_use[LC_HOST] = value.first_use[LC_DEVICE] = value.last_use = LC_UNUSED;
    graph->values[graph->n_values] = value;
    return graph->n_values++;
}

static lc_status check_value(const lc_graph *graph, int value) {
    if (value > LC_ABSENT && value < graph->n_values) return LC_OK;
    return lc_fail(LC_BAD_ARGUMENT, "the graph has no value %d", value);
}

lc_status lc_graph_new(lc_graph **result) {
    lc_graph *graph = lc_object_new(sizeof *graph, LC_KIND_GRAPH, destroy_graph);
    lc_status status = graph ? prepare_change(graph) : lc_fail_memory();
    if (status == LC_OK) {
        add_value(graph, (lc_value){.role = LC_CONSTANT});
        *result = graph;
    } else {
        lc_release(graph);
    }
    return status;
}

lc_status lc_graph_input(lc_graph *graph, lc_shape shape, int *value) {
    LC_TRY(prepare_change(graph));
    if (shape.packed) return lc_fail(LC_BAD_ARGUMENT, "an input must be dense");
    if (shape.rows < -LC_MAX_SYMBOLS)
        return lc_fail(LC_BAD_ARGUMENT, "a graph has at most %d open row counts", LC_MAX_SYMBOLS);
    LC_TRY(lc_shape_check((lc_shape){shape.type, false, lc_max(shape.rows, 0), shape.cols}));
    *value = add_value(graph, (lc_value){shape, LC_INPUT, .port = graph->n_inputs++});
    return LC_OK;
}

lc_status lc_graph_constant(lc_graph *graph, lc_tensor *tensor, int *value) {
    LC_TRY(prepare_change(graph));
    *value = add_value(graph, (lc_value){tensor->shape, LC_CONSTANT, .tensor = lc_retain(tensor)});
    return LC_OK;
}

lc_status lc_graph_placeholder(lc_graph *graph, lc_shape shape, int *value) {
    LC_TRY(prepare_change(graph));
    LC_TRY(lc_shape_check(shape));
    *value = add_value(graph, (lc_value){shape, .role = LC_CONSTANT});
    graph->has_placeholders = true;
    return LC_OK;
}

lc_status lc_graph_output(lc_graph *graph, int value) {
    LC_TRY(prepare_change(graph));
    LC_TRY(check_value(graph, value));
    if (graph->values[value].role != LC_INTERMEDIATE)
        return lc_fail(LC_BAD_ARGUMENT, "an output must be an op's result, and be declared once");
    graph->values[value].role = LC_OUTPUT;
    graph->values[value].port = graph->n_outputs++;
    return LC_OK;
}

lc_status lc_graph_shape(const lc_graph *graph, int value, lc_shape *shape) {
    LC_TRY(check_value(graph, value));
    *shape = graph->values[value].shape;
    return LC_OK;
}

lc_status lc_graph_apply(lc_graph *graph, lc_call *call) {
    LC_TRY(prepare_change(graph));
    lc_node node = {.op = call->op, .on_device = call->on_device};
    lc_shape results[LC_MAX_RESULTS];
    memcpy(node.arguments, call->arguments, sizeof node.arguments);
    LC_TRY(lc_node_check(graph, &node, results));

    for (int i = 0; i < node.n_operands; i++) {
        if (node.arguments[i].integer == LC_ABSENT) continue;
        lc_value *operand = &graph->values[node.arguments[i].integer];
        if (operand->first_use[node.on_device] == LC_UNUSED)
            operand->first_use[node.on_device] = graph->n_nodes;
        operand->last_use = graph->n_nodes;
    }
    call->n_results = node.n_results;
    for (int i = 0; i < node.n_results; i++)
        call->results[i] = node.results[i] = add_value(
            graph, (lc_value){results[i], LC_INTERMEDIATE, .made_on_device = node.on_device});
    graph->nodes[graph->n_nodes++] = node;
    return LC_OK;
}
