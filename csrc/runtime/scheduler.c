// Giving a graph its memory, and running it on the host and the device in turn.
#include "runtime/scheduler.h"

#include <stdlib.h>
#include <string.h>

#include "state/view.h"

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
        if ((value->first_use[LC_DEVICE] != LC_UNUSED && (!device || (home && home != device))) ||
            (value->first_use[LC_HOST] != LC_UNUSED && home && home->is_device))
            return lc_fail(LC_BAD_ARGUMENT,
                           "the graph's ops and constants are not on the scheduler's backends");
    }
    return LC_OK;
}

// Plans the graph for these symbols, unless the latest plan fits, and reserves the arenas.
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

// Fills in every value's address on each side.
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
        lc_span span = (input ? bindings->inputs : bindings->outputs)[value->port];
        if (span.size != lc_dense_size(value->shape, plan->symbols))
            return lc_fail(LC_BAD_ARGUMENT, "%s %d has the wrong size", input ? "input" : "output",
                           value->port);
        scheduler->addresses[i] = span.data;
    }
    return LC_OK;
}

// Runs each split, which is a series of consecutive nodes on one side, on its backend.
static lc_status run_splits(lc_scheduler *scheduler, lc_run run) {
    const lc_graph *graph = run.graph;
    for (; run.first_node < graph->n_nodes; run.first_node = run.end_node) {
        bool on_device = graph->nodes[run.first_node].on_device;
        while (run.end_node < graph->n_nodes && graph->nodes[run.end_node].on_device == on_device)
            run.end_node++;
        run.addresses = run.host_addresses + on_device * graph->n_values;
        if (lc_should_stop(run.control)) return lc_fail_aborted();
        lc_backend *backend = scheduler->backends[on_device];
        lc_work work;
        lc_work_begin(backend, &work);
        lc_status status = backend->api->run(backend, &run, &scheduler->workspaces[on_device]);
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
    LC_TRY(lc_view_check(&run));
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
                           const lc_run_options *options) {
    lc_control control = lc_control_start(options, NULL);
    return lc_scheduler_step(scheduler, graph, bindings, NULL, &control);
}
