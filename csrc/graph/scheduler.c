#include "graph/scheduler.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "memory/cache.h"

enum { POLL_NANOSECONDS = 50000000 };

lc_control lc_control_start(const lc_workers *workers, const atomic_bool *aborted) {
    int64_t next_poll = workers->poll_first ? 0 : lc_nanoseconds() + POLL_NANOSECONDS;
    return (lc_control){*workers, aborted, next_poll};
}

static void stay_for_ever(void *unused) {
    (void)unused;
    for (;;) pause();
}

// An interpreter that is exiting ends a daemon thread as it takes the GIL. The workers are still
// reading that thread's stack, so it is kept here until the process goes.
static bool ask(const lc_workers *workers) {
    volatile bool stop;
    pthread_cleanup_push(stay_for_ever, NULL);
    stop = workers->poll(workers->poll_data);
    pthread_cleanup_pop(0);
    return stop;
}

bool lc_should_stop(lc_control *control) {
    if (control->workers.poll && lc_nanoseconds() >= control->next_poll) {
        if (ask(&control->workers)) return true;
        control->next_poll = lc_nanoseconds() + POLL_NANOSECONDS;
    }
    return control->aborted && atomic_load_explicit(control->aborted, memory_order_relaxed);
}

static void trim(lc_scheduler *scheduler) {
    lc_release(scheduler->plan);
    scheduler->plan = NULL;
    for (int side = 0; side < LC_SIDES; side++)
        lc_workspace_clear(scheduler->backends[side], &scheduler->workspaces[side]);
}

static void destroy_scheduler(void *object) {
    lc_scheduler *scheduler = object;
    trim(scheduler);
    for (int side = 0; side < LC_SIDES; side++) lc_release(scheduler->backends[side]);
    free(scheduler->addresses);
}

lc_status lc_scheduler_new(lc_backend *host, lc_backend *device, lc_scheduler **scheduler) {
    if (host->is_device || (device && !device->is_device))
        return lc_fail(LC_BAD_ARGUMENT, "a scheduler takes the host and then a device");
    *scheduler = lc_object_new(sizeof **scheduler, LC_KIND_SCHEDULER, destroy_scheduler);
    if (!*scheduler) return lc_fail_memory();
    (*scheduler)->backends[LC_HOST] = lc_retain(host);
    (*scheduler)->backends[LC_DEVICE] = lc_retain(device);
    return LC_OK;
}

static lc_status enter(lc_scheduler *scheduler) {
    if (!atomic_exchange(&scheduler->busy, true)) return LC_OK;
    return lc_fail(LC_BUSY, "the scheduler is inside another call");
}

static lc_status leave(lc_scheduler *scheduler, lc_status status) {
    for (int side = 0; side < LC_SIDES; side++) {
        lc_workspace own = scheduler->workspaces[side];
        atomic_store(&scheduler->sizes[side],
                     (own.arena ? own.arena->size : 0) + (own.scratch ? own.scratch->size : 0));
    }
    atomic_store(&scheduler->busy, false);
    return status;
}

static lc_status check_device(const lc_scheduler *scheduler, const lc_graph *graph) {
    const lc_backend *device = scheduler->backends[LC_DEVICE];
    for (int i = 0; i < graph->n_values; i++) {
        const lc_value *value = &graph->values[i];
        const lc_backend *home = value->tensor ? value->tensor->buffer->backend : NULL;
        if ((value->first_use[LC_DEVICE] != LC_ABSENT && (!device || (home && home != device))) ||
            (value->first_use[LC_HOST] != LC_ABSENT && home && home->is_device))
            return lc_fail(LC_BAD_ARGUMENT,
                           "the graph's ops and constants are not on the scheduler's backends");
    }
    return LC_OK;
}

static lc_status prepare(lc_scheduler *scheduler, lc_graph *graph, const int64_t *symbols) {
    lc_plan *old = scheduler->plan;
    if (!old || old->graph != graph || memcmp(old->symbols, symbols, sizeof old->symbols) != 0) {
        LC_TRY(check_device(scheduler, graph));
        LC_TRY(lc_plan_new(graph, symbols, &scheduler->plan));
        lc_release(old);
    }
    for (int side = 0; side < LC_SIDES && scheduler->backends[side]; side++)
        LC_TRY(lc_buffer_reserve(scheduler->backends[side], &scheduler->workspaces[side].arena,
                                 scheduler->plan->sizes[side]));
    return LC_OK;
}

static lc_status bind(lc_scheduler *scheduler, const lc_bindings *bindings) {
    const lc_plan *plan = scheduler->plan;
    const lc_graph *graph = plan->graph;
    if (bindings->n_inputs != graph->n_inputs || bindings->n_outputs != graph->n_outputs)
        return lc_fail(LC_BAD_ARGUMENT, "the graph has %d inputs and %d outputs", graph->n_inputs,
                       graph->n_outputs);
    LC_TRY(lc_grow(&scheduler->addresses, &scheduler->address_capacity, LC_SIDES * graph->n_values,
                   sizeof(void *)));
    for (int i = 0; i < graph->n_values; i++) {
        const lc_value *value = &graph->values[i];
        for (int side = 0; side < LC_SIDES; side++)
            scheduler->addresses[side * graph->n_values + i] =
                value->tensor ? value->tensor->data
                : lc_in_arena(value, side)
                    ? (char *)scheduler->workspaces[side].arena->data + plan->offsets[side][i]
                    : NULL;
        if (value->role != LC_INPUT && value->role != LC_OUTPUT) continue;
        bool input = value->role == LC_INPUT;
        lc_span span = (input ? bindings->inputs : bindings->outputs)[value->slot];
        if (span.size != lc_dense_size(value->shape, plan->symbols))
            return lc_fail(LC_BAD_ARGUMENT, "%s %d has the wrong size", input ? "input" : "output",
                           value->slot);
        scheduler->addresses[i] = span.data;
    }
    return LC_OK;
}

static bool fits_cache(const lc_run *run, const lc_node *node, const lc_cache_layout *layout) {
    lc_matrix q = lc_operand(run, node, LC_ATTENTION_Q), k = lc_operand(run, node, LC_ATTENTION_K);
    int layer = lc_cache_layer(run->cache, node);
    // What is encoded passes through one layer, which either side may use.
    bool either_side = run->cache->encoding && node->op == LC_OP_ATTENTION;
    int64_t width = (int64_t)layout->n_heads * layout->head_size;
    return (k.cols ? k.rows : q.rows) == run->cache->n_tokens && q.cols % width == 0 &&
           (k.cols == width || !k.cols) &&
           node->call.params[LC_ATTENTION_HEAD_SIZE] == layout->head_size &&
           layer < layout->n_layers &&
           (node->call.on_device ? layer >= layout->n_host_layers
                                 : either_side || layer < layout->n_host_layers);
}

static bool can_go_backward(const lc_run *run, const lc_node *node) {
    const lc_cache_view *view = run->cache;
    if (!view || !view->encoding || !view->causal || lc_node_rows(run, node) != view->n_tokens)
        return false;
    for (int i = 1; i < view->n_stretches; i++)
        if (view->stretches[i].first_index &&
            view->stretches[i].sequence != view->stretches[i - 1].sequence)
            return false;
    return true;
}

static lc_status check_cache(const lc_run *run) {
    for (int n = 0; n < run->graph->n_nodes; n++) {
        const lc_node *node = &run->graph->nodes[n];
        if (node->op == LC_OP_ATTENTION_BACKWARD && !can_go_backward(run, node))
            return lc_fail(LC_BAD_ARGUMENT,
                           "attention's gradients need whole causal sequences, each in a row");
        bool of_source = lc_op_is_of_source(node->op);
        if (node->op != LC_OP_ATTENTION && !of_source) continue;
        const lc_cache_view *view = run->cache;
        if (!view) return lc_fail(LC_BAD_ARGUMENT, "attention runs only in a context");
        const lc_cache_layout *layout = of_source ? view->source_layout : view->layout;
        if (!layout || !fits_cache(run, node, layout) ||
            (node->op == LC_OP_STORE_SOURCE && !view->encoding))
            return lc_fail(LC_BAD_ARGUMENT, "the graph's attention does not fit the cache");
    }
    return LC_OK;
}

// A split is a run of nodes on one side.
static lc_status run_splits(lc_scheduler *scheduler, lc_run run) {
    const lc_graph *graph = run.graph;
    for (; run.first_node < graph->n_nodes; run.first_node = run.end_node) {
        bool on_device = graph->nodes[run.first_node].call.on_device;
        while (run.end_node < graph->n_nodes &&
               graph->nodes[run.end_node].call.on_device == on_device)
            run.end_node++;
        run.addresses = run.host_addresses + on_device * graph->n_values;
        if (lc_should_stop(run.control)) return lc_fail_aborted();
        lc_backend *backend = scheduler->backends[on_device];
        lc_work work;
        lc_work_begin(backend, &work);
        lc_status status = backend->api->run(backend, run, &scheduler->workspaces[on_device]);
        lc_work_end(backend, &work);
        LC_TRY(status);
    }
    return LC_OK;
}

static lc_status step(lc_scheduler *scheduler, lc_graph *graph, const lc_bindings *bindings,
                      const lc_cache_view *cache, lc_control *control) {
    LC_TRY(prepare(scheduler, graph, bindings->symbols));
    LC_TRY(bind(scheduler, bindings));
    lc_run run = {graph, bindings->symbols, cache, control, .host_addresses = scheduler->addresses};
    run.addresses = run.host_addresses;
    LC_TRY(check_cache(&run));
    return run_splits(scheduler, run);
}

lc_status lc_scheduler_step(lc_scheduler *scheduler, lc_graph *graph, const lc_bindings *bindings,
                            const lc_cache_view *cache, lc_control *control) {
    LC_TRY(enter(scheduler));
    return leave(scheduler, step(scheduler, graph, bindings, cache, control));
}

lc_status lc_scheduler_reserve(lc_scheduler *scheduler, lc_graph *graph,
                               const int64_t symbols[LC_MAX_SYMBOLS]) {
    LC_TRY(enter(scheduler));
    return leave(scheduler, prepare(scheduler, graph, symbols));
}

lc_status lc_scheduler_trim(lc_scheduler *scheduler) {
    LC_TRY(enter(scheduler));
    trim(scheduler);
    return leave(scheduler, LC_OK);
}

size_t lc_scheduler_size(const lc_scheduler *scheduler, bool on_device) {
    return atomic_load(&scheduler->sizes[on_device]);
}

lc_status lc_scheduler_run(lc_scheduler *scheduler, lc_graph *graph, const lc_bindings *bindings,
                           const lc_workers *workers) {
    lc_control control = lc_control_start(workers, NULL);
    return lc_scheduler_step(scheduler, graph, bindings, NULL, &control);
}
