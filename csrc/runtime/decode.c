// One decode or encode call: check, append to the sequences, run in micro-batches, and undo on
// failure.
#include <inttypes.h>
#include <stdlib.h>

#include "runtime/context.h"

// Where a token of the batch went.
typedef struct {
    lc_sequence *sequence, *source;
    int64_t index;
} placement;

// An input or output of the graph, over the whole batch.
typedef struct {
    lc_span whole;
    lc_shape shape;
} port;

typedef struct {
    lc_context *context;
    lc_graph *graph;
    const lc_batch *batch;
    bool encoding;
    lc_cache *cache;
    int64_t n_placed;
    // Working arrays. Ports and slices have the inputs and then the outputs.
    placement *placements;
    int32_t *tokens, *positions, *wanted_rows;
    lc_stretch *stretches;
    port *ports;
    lc_span *slices;
} decoding;

static size_t lay_out(decoding *d, void *base) {
    lc_carver carver = {base, 0};
    int64_t n_tokens = d->batch->n_tokens, n_ports = d->graph->n_inputs + d->graph->n_outputs;
    d->placements = lc_carve(&carver, n_tokens * sizeof(placement));
    d->tokens = lc_carve(&carver, n_tokens * sizeof(int32_t));
    d->positions = lc_carve(&carver, n_tokens * sizeof(int32_t));
    d->wanted_rows = lc_carve(&carver, n_tokens * sizeof(int32_t));
    d->stretches = lc_carve(&carver, n_tokens * sizeof(lc_stretch));
    d->ports = lc_carve(&carver, n_ports * sizeof(port));
    d->slices = lc_carve(&carver, n_ports * sizeof(lc_span));
    return carver.used;
}

static lc_status check_batch(const decoding *d) {
    const lc_context *context = d->context;
    const lc_batch *batch = d->batch;
    if (batch->n_tokens < 1) return lc_fail(LC_BAD_ARGUMENT, "the batch has no tokens");
    if (context->params.n_batch && batch->n_tokens > context->params.n_batch)
        return lc_fail(LC_BAD_ARGUMENT, "the batch has %" PRId64 " tokens, and n_batch is %d",
                       batch->n_tokens, context->params.n_batch);
    if (!batch->seq_ids || !batch->wanted)
        return lc_fail(LC_BAD_ARGUMENT, "the batch needs its sequence ids and wanted flags");
    for (int64_t i = 0; i < batch->n_tokens; i++) {
        if (batch->tokens && (batch->tokens[i] < 0 || batch->tokens[i] >= context->params.n_vocab))
            return lc_fail(LC_BAD_ARGUMENT,
                           "token id %d at index %" PRId64 " is outside the vocabulary of %d",
                           batch->tokens[i], i, context->params.n_vocab);
        LC_TRY(lc_check_id(context, batch->seq_ids[i]));
        if (!batch->causal && lc_cache_find(d->cache, batch->seq_ids[i]))
            return lc_fail(LC_BAD_ARGUMENT,
                           "without causal attention a sequence must arrive in one call, and "
                           "sequence %d has tokens already",
                           batch->seq_ids[i]);
        if (context->params.has_sources && !d->encoding &&
            !lc_cache_find(&context->sources, batch->seq_ids[i]))
            return lc_fail(LC_BAD_ARGUMENT,
                           "sequence %d has no encoder output: encode its input first",
                           batch->seq_ids[i]);
    }
    int64_t free = d->encoding && context->params.has_sources ? context->sources.quota
                                                              : d->cache->quota - d->cache->n_used;
    return batch->n_tokens <= free ? LC_OK : lc_fail_full(batch->n_tokens, free);
}

static lc_status connect(decoding *d, const lc_bindings *given) {
    const lc_graph *graph = d->graph;
    if (given->n_inputs < 0 || LC_MODEL_INPUTS + given->n_inputs != graph->n_inputs ||
        given->n_outputs != graph->n_outputs)
        return lc_fail(LC_BAD_ARGUMENT, "the graph has other inputs or outputs");
    int64_t totals[LC_MAX_SYMBOLS] = {[LC_SYMBOL_TOKENS] = d->batch->n_tokens};
    for (int64_t i = 0; i < d->batch->n_tokens; i++)
        totals[LC_SYMBOL_WANTED] += d->batch->wanted[i];
    const lc_span own[LC_MODEL_INPUTS] = {
        [LC_INPUT_TOKENS] = {d->tokens, totals[LC_SYMBOL_TOKENS] * sizeof(int32_t)},
        [LC_INPUT_POSITIONS] = {d->positions, totals[LC_SYMBOL_TOKENS] * sizeof(int32_t)},
        [LC_INPUT_WANTED_ROWS] = {d->wanted_rows, totals[LC_SYMBOL_WANTED] * sizeof(int32_t)},
    };
    for (int i = 0; i < graph->n_values; i++) {
        const lc_value *value = &graph->values[i];
        bool output = value->role == LC_OUTPUT;
        if (!output && value->role != LC_INPUT) continue;
        lc_span whole = output ? given->outputs[value->slot]
                        : value->slot < LC_MODEL_INPUTS
                            ? own[value->slot]
                            : given->inputs[value->slot - LC_MODEL_INPUTS];
        if (whole.size != lc_dense_size(value->shape, totals))
            return lc_fail(LC_BAD_ARGUMENT, "an input or output has the wrong size");
        d->ports[output * graph->n_inputs + value->slot] = (port){whole, value->shape};
    }
    return LC_OK;
}

static lc_status append(lc_cache *cache, lc_sequence *sequence, int32_t token, int32_t position,
                        uint64_t origin) {
    int64_t index = sequence->length;
    LC_TRY(lc_cache_append(cache, sequence, token, position));
    if (index == 0) sequence->origin = origin;
    if (origin && origin == sequence->origin && sequence->n_exact == index && position == index)
        sequence->n_exact++;
    return LC_OK;
}

static lc_status place_in_source(decoding *d, int64_t i) {
    lc_cache *sources = &d->context->sources;
    lc_sequence **source = &d->placements[i].source;
    if (!d->encoding) {
        *source = lc_cache_find(sources, d->batch->seq_ids[i]);
        return LC_OK;
    }
    LC_TRY(lc_cache_open(sources, lc_staged_id(d->batch->seq_ids[i]), source));
    return append(sources, *source, d->tokens[i], d->positions[i],
                  d->batch->tokens ? d->batch->origin : 0);
}

static lc_status check_room_for_sources(const decoding *d) {
    const lc_cache *sources = &d->context->sources;
    int64_t needed = d->batch->n_tokens, free = sources->quota - (sources->n_used - needed);
    for (int64_t s = 0; s < d->cache->n_sequences; s++)
        free += lc_cache_own_count(sources, d->cache->sequences[s]->id);
    return needed <= free ? LC_OK : lc_fail_full(needed, free);
}

static lc_status place_tokens(decoding *d) {
    const lc_batch *batch = d->batch;
    const lc_context_params *params = &d->context->params;
    uint64_t origin = batch->tokens && batch->causal ? batch->origin : 0;
    for (int64_t i = 0; i < batch->n_tokens; i++) {
        lc_sequence *sequence;
        LC_TRY(lc_cache_open(d->cache, batch->seq_ids[i], &sequence));
        int64_t index = sequence->length;
        int64_t next = index ? (int64_t)sequence->positions[index - 1] + 1 : 0;
        int64_t position = batch->positions ? batch->positions[i] : next;
        if (position < next || position > INT32_MAX)
            return lc_fail(LC_BAD_ARGUMENT,
                           "position %" PRId64 " at index %" PRId64
                           " does not continue sequence %d, which goes on from %" PRId64,
                           position, i, sequence->id, next);
        if (params->n_positions && position >= params->n_positions)
            return lc_fail(
                LC_BAD_ARGUMENT,
                "index %" PRId64 " is at position %" PRId64
                ", but the model has only %d positions (long_rope gives some models more)",
                i, position, params->n_positions);
        d->tokens[i] = batch->tokens ? batch->tokens[i] : -1;
        d->positions[i] = position;
        LC_TRY(append(d->cache, sequence, d->tokens[i], position, origin));
        d->placements[d->n_placed++] = (placement){sequence, NULL, index};
        if (params->has_sources) LC_TRY(place_in_source(d, i));
    }
    return d->encoding && params->has_sources ? check_room_for_sources(d) : LC_OK;
}

// Without causal attention or a cache, a micro-batch goes on until each of its sequences is whole.
static int64_t micro_batch_size(const decoding *d, int64_t first) {
    int64_t size = 0, n_open = 0;
    while (first + size < d->batch->n_tokens && (size < d->context->params.n_ubatch || n_open)) {
        placement at = d->placements[first + size++];
        if (!d->batch->causal || d->encoding)
            n_open += (at.index == 0) - (at.index == at.sequence->length - 1);
    }
    return size;
}

static lc_cache_view view_of(decoding *d, int64_t first, int n_tokens) {
    lc_cache_view view = {
        .layout = &d->cache->layout,
        .source_layout = d->context->params.has_sources ? &d->context->sources.layout : NULL,
        .stretches = d->stretches,
        .n_tokens = n_tokens,
        .causal = d->batch->causal,
        .encoding = d->encoding,
    };
    lc_stretch *last = NULL;
    for (int row = 0; row < n_tokens; row++) {
        placement at = d->placements[first + row];
        if (!last || last->sequence != at.sequence || last->n_rows == LC_MAX_STRETCH) {
            last = &d->stretches[view.n_stretches++];
            *last = (lc_stretch){at.sequence, at.source, at.index, row, 0};
        }
        last->n_rows++;
    }
    return view;
}

static lc_status run_micro_batches(decoding *d, const lc_workers *workers) {
    const lc_graph *graph = d->graph;
    lc_control control = lc_control_start(workers, &d->context->aborted);
    lc_bindings part = {
        {0}, d->slices, d->slices + graph->n_inputs, graph->n_inputs, graph->n_outputs};
    int64_t done[LC_MAX_SYMBOLS] = {0};
    while (done[LC_SYMBOL_TOKENS] < d->batch->n_tokens) {
        int64_t first = done[LC_SYMBOL_TOKENS], n_tokens = micro_batch_size(d, first), n_wanted = 0;
        for (int64_t row = 0; row < n_tokens; row++)
            if (d->batch->wanted[first + row])
                d->wanted_rows[done[LC_SYMBOL_WANTED] + n_wanted++] = row;
        part.symbols[LC_SYMBOL_TOKENS] = n_tokens;
        part.symbols[LC_SYMBOL_WANTED] = n_wanted;
        for (int i = 0; i < graph->n_inputs + graph->n_outputs; i++) {
            port p = d->ports[i];
            size_t start = p.shape.rows < 0 ? lc_dense_size(p.shape, done) : 0;
            d->slices[i] =
                (lc_span){(char *)p.whole.data + start, lc_dense_size(p.shape, part.symbols)};
        }
        lc_cache_view view = view_of(d, first, n_tokens);
        LC_TRY(lc_scheduler_step(d->context->scheduler, d->graph, &part, &view, &control));
        done[LC_SYMBOL_TOKENS] += n_tokens;
        done[LC_SYMBOL_WANTED] += n_wanted;
    }
    return LC_OK;
}

static void retract(lc_cache *cache, const int32_t *seq_ids, int64_t n_tokens) {
    for (int64_t i = 0; i < n_tokens; i++) {
        lc_sequence *sequence = lc_cache_find(cache, seq_ids[i]);
        if (sequence && sequence->length) lc_cache_truncate(cache, sequence, sequence->length - 1);
    }
    lc_cache_prune(cache);
}

static lc_status decode(decoding *d, const lc_bindings *bindings, const lc_workers *workers) {
    LC_TRY(check_batch(d));
    void *arrays = lc_allocate(1, lay_out(d, NULL));
    if (!arrays) return lc_fail_memory();
    lay_out(d, arrays);
    lc_status status = connect(d, bindings);
    if (status == LC_OK) status = place_tokens(d);
    if (status == LC_OK) status = run_micro_batches(d, workers);
    if (status != LC_OK) retract(d->cache, d->batch->seq_ids, d->n_placed);
    free(arrays);
    return status;
}

lc_status lc_context_decode(lc_context *context, lc_graph *graph, const lc_batch *batch,
                            const lc_bindings *bindings, const lc_workers *workers) {
    LC_TRY(lc_context_enter(context));
    decoding d = {context, graph, batch, .cache = &context->cache};
    return lc_context_leave(context, decode(&d, bindings, workers));
}

lc_status lc_context_encode(lc_context *context, lc_graph *graph, const lc_batch *batch,
                            const lc_bindings *bindings, const lc_workers *workers) {
    LC_TRY(lc_context_enter(context));
    decoding d = {context, graph, batch, .encoding = true, .cache = &context->passing};
    lc_status status = decode(&d, bindings, workers);
    lc_cache_settle(&context->sources, status == LC_OK);
    // What was decoded from the old sources goes with them.
    for (int64_t s = 0; context->params.has_sources && s < d.cache->n_sequences; s++)
        lc_cache_drop(&context->cache, d.cache->sequences[s]->id);
    lc_cache_keep(d.cache, -1);
    return lc_context_leave(context, status);
}

lc_status lc_context_retract(lc_context *context, const int32_t *seq_ids, int64_t n_tokens) {
    LC_TRY(lc_context_enter(context));
    retract(&context->cache, seq_ids, n_tokens);
    return lc_context_leave(context, LC_OK);
}
