// The arena planner: first fit, in the order in which the nodes run.
#include <stdlib.h>
#include <string.h>

#include "graph/graph.h"

typedef struct {
    size_t start, end;
    int last_use;
} range;

// The ranges in use, in order of address.
typedef struct {
    range *ranges;
    int count;
} live_ranges;

// Frees the ranges whose last use comes before this node.
static void free_before(live_ranges *live, int node) {
    int kept = 0;
    for (int i = 0; i < live->count; i++)
        if (live->ranges[i].last_use >= node) live->ranges[kept++] = live->ranges[i];
    live->count = kept;
}

// Allocates `size` bytes in the first gap that fits, and returns their offset.
static size_t place(live_ranges *live, size_t size, int last_use) {
    size_t start = 0;
    int at = 0;
    while (at < live->count && start + size > live->ranges[at].start)
        start = live->ranges[at++].end;
    memmove(live->ranges + at + 1, live->ranges + at, (live->count++ - at) * sizeof(range));
    live->ranges[at] = (range){start, start + size, last_use};
    return start;
}

// Gives a value its offset in one side's arena. A value that both sides need is live in both from
// the node that makes it.
static lc_status place_value(lc_plan *plan, bool on_device, live_ranges *live, int index,
                             int node) {
    const lc_value *value = &plan->graph->values[index];
    if (!lc_in_arena(value, on_device)) return LC_OK;
    size_t size = lc_round_up(lc_dense_size(value->shape, plan->symbols), LC_ALIGNMENT);
    size_t offset = plan->offsets[on_device][index] =
        place(live, size, lc_max(node, value->last_use));
    plan->sizes[on_device] = lc_max(plan->sizes[on_device], offset + size);
    return plan->sizes[on_device] > INT64_MAX / 2 ? lc_fail_memory() : LC_OK;
}

static lc_status place_all(lc_plan *plan, bool on_device, live_ranges live) {
    const lc_graph *graph = plan->graph;
    plan->offsets[on_device] = lc_allocate(graph->n_values, sizeof(size_t));
    if (!plan->offsets[on_device] || !live.ranges) return lc_fail_memory();
    for (int i = 0; i < graph->n_values; i++)
        if (graph->values[i].role == LC_INPUT) LC_TRY(place_value(plan, on_device, &live, i, 0));
    for (int n = 0; n < graph->n_nodes; n++) {
        const lc_node *node = &graph->nodes[n];
        free_before(&live, n);
        for (int i = 0; i < node->n_results; i++)
            LC_TRY(place_value(plan, on_device, &live, node->results[i], n));
    }
    return LC_OK;
}

static void destroy_plan(void *object) {
    lc_plan *plan = object;
    lc_release(plan->graph);
    for (int side = 0; side < LC_SIDES; side++) free(plan->offsets[side]);
}

lc_status lc_plan_new(lc_graph *graph, const int64_t symbols[LC_MAX_SYMBOLS], lc_plan **result) {
    if (graph->has_placeholders)
        return lc_fail(LC_BAD_ARGUMENT, "a graph with placeholders cannot be planned");
    for (int i = 0; i < LC_MAX_SYMBOLS; i++)
        if (symbols[i] < 0 || symbols[i] > LC_MAX_DIMENSION)
            return lc_fail(LC_BAD_ARGUMENT, "a row count must be from 0 to %d", LC_MAX_DIMENSION);
    lc_plan *plan = lc_object_new(sizeof *plan, LC_KIND_PLAN, destroy_plan);
    if (!plan) return lc_fail_memory();
    atomic_store(&graph->frozen, true);
    plan->graph = lc_retain(graph);
    memcpy(plan->symbols, symbols, sizeof plan->symbols);
    live_ranges live = {lc_allocate(graph->n_values, sizeof(range)), 0};
    lc_status status = place_all(plan, false, live);
    if (status == LC_OK) status = place_all(plan, true, live);
    free(live.ranges);
    if (status == LC_OK) *result = plan;
    else lc_release(plan);
    return status;
}

size_t lc_plan_size(const lc_plan *plan) { return plan->sizes[LC_HOST] + plan->sizes[LC_DEVICE]; }
