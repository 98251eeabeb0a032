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
    lc_release(scheduler->arena);
    lc_release(scheduler->scratch);
    scheduler->plan = NULL;
    scheduler->arena = scheduler->scratch = NULL;
}

static void destroy_scheduler(void *object) {
    lc_scheduler *scheduler = object;
    trim(scheduler);
    lc_release(scheduler->backend);
    free(scheduler->addresses);
}

lc_status lc_scheduler_new(lc_backend *backend, lc_scheduler **scheduler) {
    *scheduler = lc_object_new(sizeof **scheduler, LC_KIND_SCHEDULER, destroy_scheduler);
    if (!*scheduler) return lc_fail_memory();
    (*scheduler)->backend = lc_retain(backend);
    return LC_OK;
}

static lc_status enter(lc_scheduler *scheduler) {
    if (!atomic_exchange(&scheduler->busy, true)) return LC_OK;
    return lc_fail(LC_BUSY, "the scheduler is inside another call");
}

static lc_status leave(lc_scheduler *scheduler, lc_status status) {
    size_t arena = scheduler->arena ? scheduler->arena->size : 0;
    atomic_store(&scheduler->size, arena + (scheduler->scratch ? scheduler->scratch->size : 0));
    atomic_store(&scheduler->busy, false);
    return status;
}

static lc_status reserve(lc_backend *backend, lc_buffer **buffer, size_t size) {
    if (*buffer && (*buffer)->size >= size) return LC_OK;
    lc_release(*buffer);
    *buffer = NULL;
    // Attention's needs creep up with the cache: headroom saves mapping anew every few tokens.
    return lc_buffer_new(backend, size + size / 8, buffer);
}

static lc_status prepare(lc_scheduler *scheduler, lc_graph *graph, const int64_t *symbols) {
    lc_plan *old = scheduler->plan;
    if (!old || old->graph != graph || memcmp(old->symbols, symbols, sizeof old->symbols) != 0) {
        LC_TRY(lc_plan_new(graph, symbols, &scheduler->plan));
        lc_release(old);
    }
    return reserve(scheduler->backend, &scheduler->arena, scheduler->plan->size);
}

static lc_status bind(lc_scheduler *scheduler, const lc_bindings *bindings) {
    const lc_plan *plan = scheduler->plan;
    const lc_graph *graph = plan->graph;
    if (bindings->n_inputs != graph->n_inputs || bindings->n_outputs != graph->n_outputs)
        return lc_fail(LC_BAD_ARGUMENT, "the graph has %d inputs and %d outputs", graph->n_inputs,
                       graph->n_outputs);
    LC_TRY(lc_grow(&scheduler->addresses, &scheduler->address_capacity, graph->n_values,
                   sizeof(void *)));
    for (int i = 0; i < graph->n_values; i++) {
        const lc_value *value = &graph->values[i];
        if (value->role == LC_CONSTANT) {
            scheduler->addresses[i] = value->tensor->data;
        } else if (value->role == LC_INTERMEDIATE) {
            scheduler->addresses[i] = (char *)scheduler->arena->data + plan->offsets[i];
        } else {
            bool input = value->role == LC_INPUT;
            lc_span span = (input ? bindings->inputs : bindings->outputs)[value->slot];
            if (span.size != lc_dense_size(value->shape, plan->symbols))
                return lc_fail(LC_BAD_ARGUMENT, "%s %d has the wrong size",
                               input ? "input" : "output", value->slot);
            scheduler->addresses[i] = span.data;
        }
    }
    return LC_OK;
}

static bool fits_cache(const lc_run *run, const lc_node *node, const lc_cache_layout *layout) {
    lc_matrix q = lc_operand(run, node, LC_ATTENTION_Q), k = lc_operand(run, node, LC_ATTENTION_K);
    int64_t width = (int64_t)layout->n_heads * layout->head_size;
    return (k.cols ? k.rows : q.rows) == run->cache->n_tokens && q.cols % width == 0 &&
           (k.cols == width || !k.cols) &&
           node->call.params[LC_ATTENTION_HEAD_SIZE] == layout->head_size &&
           node->call.params[LC_ATTENTION_LAYER] < layout->n_layers;
}

static lc_status check_cache(const lc_run *run) {
    for (int n = 0; n < run->graph->n_nodes; n++) {
        const lc_node *node = &run->graph->nodes[n];
        bool of_source = node->op == LC_OP_STORE_SOURCE || node->op == LC_OP_CROSS_ATTENTION;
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

static lc_status step(lc_scheduler *scheduler, lc_graph *graph, const lc_bindings *bindings,
                      const lc_cache_view *cache, lc_control *control) {
    lc_backend *backend = scheduler->backend;
    LC_TRY(prepare(scheduler, graph, bindings->symbols));
    LC_TRY(bind(scheduler, bindings));
    lc_run run = {graph, bindings->symbols, scheduler->addresses, cache, control, NULL};
    LC_TRY(check_cache(&run));
    LC_TRY(reserve(backend, &scheduler->scratch, backend->api->scratch_size(backend, &run)));
    run.scratch = scheduler->scratch->data;
    if (lc_should_stop(control)) return lc_fail_aborted();
    lc_work work;
    lc_work_begin(backend, &work);
    lc_status status = backend->api->run(backend, &run);
    lc_work_end(backend, &work);
    return status;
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

size_t lc_scheduler_size(const lc_scheduler *scheduler) { return atomic_load(&scheduler->size); }

lc_status lc_scheduler_run(lc_scheduler *scheduler, lc_graph *graph, const lc_bindings *bindings,
                           const lc_workers *workers) {
    lc_control control = lc_control_start(workers, NULL);
    return lc_scheduler_step(scheduler, graph, bindings, NULL, &control);
}
