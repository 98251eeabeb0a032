// One decode call: check, append to the sequences, run in micro-batches, and undo on failure.
#include <inttypes.h>
#include <stdlib.h>

#include "runtime/context.h"

// Where a token of the batch went.
typedef struct {
    lc_sequence *sequence;
    int64_t index;
} placement;

typedef struct {
    lc_context *context;
    lc_graph *graph;
    const lc_batch *batch;
    const lc_span *outputs;
    int n_outputs;
    int64_t n_placed;
    // Working arrays
    placement *placements;
    int32_t *positions, *wanted_rows;
    lc_stretch *stretches;
    lc_shape *output_shapes;
    lc_span *output_slices;
} decoding;

static size_t lay_out(decoding *d, void *base) {
    lc_carver carver = {base, 0};
    int64_t n_tokens = d->batch->n_tokens, most = lc_min(n_tokens, d->context->params.n_ubatch);
    d->placements = lc_carve(&carver, n_tokens * sizeof(placement));
    d->positions = lc_carve(&carver, n_tokens * sizeof(int32_t));
    d->wanted_rows = lc_carve(&carver, most * sizeof(int32_t));
    d->stretches = lc_carve(&carver, most * sizeof(lc_stretch));
    d->output_shapes = lc_carve(&carver, d->n_outputs * sizeof(lc_shape));
    d->output_slices = lc_carve(&carver, d->n_outputs * sizeof(lc_span));
    return carver.used;
}

static lc_status check_batch(const lc_context *context, const lc_batch *batch) {
    if (batch->n_tokens < 1) return lc_fail(LC_BAD_ARGUMENT, "the batch has no tokens");
    for (int64_t i = 0; i < batch->n_tokens; i++) {
        if (batch->tokens[i] < 0 || batch->tokens[i] >= context->params.n_vocab)
            return lc_fail(LC_BAD_ARGUMENT,
                           "token id %d at index %" PRId64 " is outside the vocabulary of %d",
                           batch->tokens[i], i, context->params.n_vocab);
        if (batch->seq_ids[i] < 0)
            return lc_fail(LC_BAD_ARGUMENT, "the sequence id at index %" PRId64 " is negative", i);
    }
    int64_t free = context->cache.quota - context->cache.n_used;
    return batch->n_tokens <= free ? LC_OK : lc_fail_full(batch->n_tokens, free);
}

static lc_status check_outputs(decoding *d) {
    if (d->n_outputs != d->graph->n_outputs)
        return lc_fail(LC_BAD_ARGUMENT, "the graph has %d outputs", d->graph->n_outputs);
    int64_t totals[LC_MAX_SYMBOLS] = {[LC_SYMBOL_TOKENS] = d->batch->n_tokens};
    for (int64_t i = 0; i < d->batch->n_tokens; i++)
        totals[LC_SYMBOL_WANTED] += d->batch->wanted[i];
    for (int i = 0; i < d->graph->n_values; i++) {
        const lc_value *value = &d->graph->values[i];
        if (value->role != LC_OUTPUT) continue;
        if (value->shape.rows >= 0 ||
            d->outputs[value->slot].size != lc_dense_size(value->shape, totals))
            return lc_fail(LC_BAD_ARGUMENT, "output %d has the wrong size", value->slot);
        d->output_shapes[value->slot] = value->shape;
    }
    return LC_OK;
}

static lc_status place_tokens(decoding *d) {
    const lc_batch *batch = d->batch;
    for (int64_t i = 0; i < batch->n_tokens; i++, d->n_placed++) {
        lc_sequence *sequence;
        LC_TRY(lc_cache_open(&d->context->cache, batch->seq_ids[i], &sequence));
        int64_t index = sequence->length;
        int64_t next = index ? (int64_t)sequence->positions[index - 1] + 1 : 0;
        int64_t position = batch->positions ? batch->positions[i] : next;
        if (position < next || position > INT32_MAX)
            return lc_fail(LC_BAD_ARGUMENT,
                           "position %" PRId64 " at index %" PRId64
                           " does not continue sequence %d, which goes on from %" PRId64,
                           position, i, sequence->id, next);
        LC_TRY(lc_cache_append(&d->context->cache, sequence, batch->tokens[i], position));
        d->placements[i] = (placement){sequence, index};
        d->positions[i] = position;
    }
    return LC_OK;
}

static lc_cache_view view_of(decoding *d, int64_t first, int n_tokens) {
    lc_cache_view view = {&d->context->cache.layout, d->stretches, 0, n_tokens};
    lc_stretch *last = NULL;
    for (int row = 0; row < n_tokens; row++) {
        placement at = d->placements[first + row];
        if (last && last->sequence == at.sequence && last->n_rows < LC_MAX_STRETCH) last->n_rows++;
        else
            *(last = &d->stretches[view.n_stretches++]) =
                (lc_stretch){at.sequence, at.index, row, 1};
    }
    return view;
}

static lc_status run_micro_batches(decoding *d, const lc_workers *workers) {
    lc_control control = lc_control_start(workers, &d->context->aborted);
    for (int i = 0; i < d->n_outputs; i++) d->output_slices[i] = (lc_span){d->outputs[i].data, 0};
    for (int64_t first = 0; first < d->batch->n_tokens; first += d->context->params.n_ubatch) {
        int n_tokens = lc_min(d->batch->n_tokens - first, d->context->params.n_ubatch),
            n_wanted = 0;
        for (int row = 0; row < n_tokens; row++)
            if (d->batch->wanted[first + row]) d->wanted_rows[n_wanted++] = row;
        lc_span inputs[LC_MODEL_INPUTS] = {
            [LC_INPUT_TOKENS] = {(void *)(d->batch->tokens + first), n_tokens * sizeof(int32_t)},
            [LC_INPUT_POSITIONS] = {d->positions + first, n_tokens * sizeof(int32_t)},
            [LC_INPUT_WANTED_ROWS] = {d->wanted_rows, n_wanted * sizeof(int32_t)},
        };
        lc_bindings bindings = {{[LC_SYMBOL_TOKENS] = n_tokens, [LC_SYMBOL_WANTED] = n_wanted},
                                inputs,
                                d->output_slices,
                                LC_MODEL_INPUTS,
                                d->n_outputs};
        for (int i = 0; i < d->n_outputs; i++) {
            lc_span *slice = &d->output_slices[i];
            *slice = (lc_span){(char *)slice->data + slice->size,
                               lc_dense_size(d->output_shapes[i], bindings.symbols)};
        }
        lc_cache_view view = view_of(d, first, n_tokens);
        LC_TRY(lc_scheduler_step(d->context->scheduler, d->graph, &bindings, &view, &control));
    }
    return LC_OK;
}

static void undo(decoding *d) {
    while (d->n_placed > 0) {
        placement at = d->placements[--d->n_placed];
        lc_cache_truncate(&d->context->cache, at.sequence, at.index);
    }
    lc_cache_prune(&d->context->cache);
}

static lc_status decode(decoding *d, const lc_workers *workers) {
    LC_TRY(check_batch(d->context, d->batch));
    void *arrays = lc_allocate(1, lay_out(d, NULL));
    if (!arrays) return lc_fail_memory();
    lay_out(d, arrays);
    lc_status status = check_outputs(d);
    if (status == LC_OK) status = place_tokens(d);
    if (status == LC_OK) status = run_micro_batches(d, workers);
    if (status != LC_OK) undo(d);
    free(arrays);
    return status;
}

lc_status lc_context_decode(lc_context *context, lc_graph *graph, const lc_batch *batch,
                            const lc_span *outputs, int n_outputs, const lc_workers *workers) {
    LC_TRY(lc_context_enter(context));
    decoding d = {context, graph, batch, outputs, .n_outputs = n_outputs};
    return lc_context_leave(context, decode(&d, workers));
}
