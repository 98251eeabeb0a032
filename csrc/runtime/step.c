// One step: check the batch, append its tokens, run it in micro-batches, and undo it on failure.
#include "runtime/step.h"

#include <inttypes.h>
#include <stdlib.h>

#include "state/view.h"

// Where a token of the batch went.
typedef struct {
    lc_sequence *sequence;
    int64_t index;
} placement;

// An input or output of the graph, over the whole batch.
typedef struct {
    lc_span whole;
    lc_shape shape;
} port;

typedef struct {
    lc_context *context;
    const lc_forward *forward;
    const lc_batch *batch;
    const lc_span *outputs; // NULL if each is empty
    lc_table *table;        // where its sequences are
    lc_sequence *open;      // a list of those that it has added to
    // Working arrays. Ports and slices have the inputs and then the outputs.
    placement *placements;
    int32_t *tokens, *positions, *wanted_rows;
    lc_query_run *runs[2]; // of all the tokens, and of the wanted ones
    int *first_runs[2];
    port *ports;
    lc_span *slices;
} step;

static size_t lay_out(step *s, void *base) {
    lc_bump bump = {base, 0};
    int64_t n_tokens = s->batch->n_tokens;
    int64_t n_ports = s->forward->graph->n_inputs + s->forward->graph->n_outputs;
    s->placements = lc_bump_alloc(&bump, n_tokens * sizeof(placement));
    s->tokens = lc_bump_alloc(&bump, n_tokens * sizeof(int32_t));
    s->positions = lc_bump_alloc(&bump, n_tokens * sizeof(int32_t));
    s->wanted_rows = lc_bump_alloc(&bump, n_tokens * sizeof(int32_t));
    for (int i = 0; i < 2; i++) {
        s->runs[i] = lc_bump_alloc(&bump, n_tokens * sizeof(lc_query_run));
        s->first_runs[i] = lc_bump_alloc(&bump, n_tokens * sizeof(int));
    }
    s->ports = lc_bump_alloc(&bump, n_ports * sizeof(port));
    s->slices = lc_bump_alloc(&bump, n_ports * sizeof(lc_span));
    return bump.used;
}

// ---- Checks ----

static lc_status check_continues(const step *s, int32_t seq_id) {
    const lc_sequence *sequence = lc_table_find(s->table, seq_id);
    if (!s->forward->causal && sequence && sequence->tokens[LC_DECODER].length)
        return lc_fail(LC_BAD_ARGUMENT,
                       "without causal attention a sequence must arrive in one call, and "
                       "sequence %d has tokens already",
                       seq_id);
    if (s->context->cache.keeps[LC_ENCODER] && !(sequence && sequence->tokens[LC_ENCODER].length))
        return lc_fail(LC_BAD_ARGUMENT, "sequence %d has no encoder output: encode its input first",
                       seq_id);
    return LC_OK;
}

static lc_status check_batch(const step *s) {
    const lc_context_params *params = &s->context->params;
    const lc_batch *batch = s->batch;
    if (batch->n_tokens < 1 || batch->n_tokens > INT32_MAX)
        return lc_fail(LC_BAD_ARGUMENT, "the batch has no tokens, or too many");
    if (params->n_batch && batch->n_tokens > params->n_batch)
        return lc_fail(LC_BAD_ARGUMENT, "the batch has %" PRId64 " tokens, and n_batch is %d",
                       batch->n_tokens, params->n_batch);
    if (!batch->seq_ids || !batch->wanted)
        return lc_fail(LC_BAD_ARGUMENT, "the batch needs its sequence ids and wanted flags");
    for (int64_t i = 0; i < batch->n_tokens; i++) {
        if (batch->tokens && (batch->tokens[i] < 0 || batch->tokens[i] >= params->n_vocab))
            return lc_fail(LC_BAD_ARGUMENT,
                           "token id %d at index %" PRId64 " is outside the vocabulary of %d",
                           batch->tokens[i], i, params->n_vocab);
        LC_TRY(lc_check_id(s->context, batch->seq_ids[i]));
        if (s->forward->stage == LC_DECODER) LC_TRY(check_continues(s, batch->seq_ids[i]));
    }
    return LC_OK;
}

// The sequences in `replaced`, if it is set, will take the place of those with their ids.
static lc_status check_quota(const step *s, const lc_table *replaced) {
    const lc_cache *cache = &s->context->cache;
    lc_stage stage = s->forward->stage;
    int64_t free = cache->cells[stage].quota - cache->cells[stage].n_used;
    for (const lc_sequence *each = replaced ? replaced->first : NULL; each; each = each->next)
        free += lc_cache_freed_by_drop(cache, stage, each->id);
    return s->batch->n_tokens <= free ? LC_OK : lc_fail_full(s->batch->n_tokens, free);
}

static lc_status connect_ports(step *s) {
    const lc_graph *graph = s->forward->graph;
    int64_t totals[LC_MAX_SYMBOLS] = {[LC_SYMBOL_TOKENS] = s->batch->n_tokens};
    for (int64_t i = 0; i < s->batch->n_tokens; i++)
        totals[LC_SYMBOL_WANTED] += s->batch->wanted[i];
    const lc_span own[LC_MODEL_INPUTS] = {
        [LC_INPUT_TOKENS] = {s->tokens, totals[LC_SYMBOL_TOKENS] * sizeof(int32_t)},
        [LC_INPUT_POSITIONS] = {s->positions, totals[LC_SYMBOL_TOKENS] * sizeof(int32_t)},
        [LC_INPUT_WANTED_ROWS] = {s->wanted_rows, totals[LC_SYMBOL_WANTED] * sizeof(int32_t)},
    };
    for (const lc_value *value = graph->values; value < graph->values + graph->n_values; value++) {
        bool output = value->role == LC_OUTPUT;
        if (!output && value->role != LC_INPUT) continue;
        lc_span whole;
        if (output) whole = s->outputs ? s->outputs[value->port] : (lc_span){s->tokens, 0};
        else if (value->port < LC_MODEL_INPUTS) whole = own[value->port];
        else whole = s->forward->inputs[value->port - LC_MODEL_INPUTS];
        if (whole.size != lc_dense_size(value->shape, totals))
            return lc_fail(LC_BAD_ARGUMENT, "an input or output has the wrong size");
        s->ports[output * graph->n_inputs + value->port] = (port){whole, value->shape};
    }
    return LC_OK;
}

// ---- Appending the tokens ----

static lc_status choose_position(step *s, const lc_sequence *sequence, int64_t i) {
    const lc_tokens *tokens = &sequence->tokens[s->forward->stage];
    int n_positions = s->context->params.n_positions;
    int64_t next = tokens->length ? (int64_t)tokens->positions[tokens->length - 1] + 1 : 0;
    int64_t position = s->batch->positions ? s->batch->positions[i] : next;
    if (position < next || position > INT32_MAX)
        return lc_fail(LC_BAD_ARGUMENT,
                       "position %" PRId64 " at index %" PRId64
                       " does not continue sequence %d, which goes on from %" PRId64,
                       position, i, sequence->id, next);
    if (n_positions && position >= n_positions)
        return lc_fail(LC_BAD_ARGUMENT,
                       "index %" PRId64 " is at position %" PRId64
                       ", but the model has only %d positions (long_rope gives some models more)",
                       i, position, n_positions);
    s->positions[i] = position;
    return LC_OK;
}

// Returns the adapter hash under which the ids would reproduce token i's state, or 0 if none
// would. An encoder always takes a sequence whole, but a decoder without causal attention gives
// state that no prefix of the sequence would.
static uint64_t reproducing_hash(const step *s, int64_t i) {
    bool reproducible = s->batch->tokens && (s->forward->causal || s->forward->stage == LC_ENCODER);
    if (!reproducible) return 0;
    return s->batch->adapter_hashes ? s->batch->adapter_hashes[i] : s->forward->adapter_hash;
}

static lc_status append_token(step *s, int64_t i) {
    lc_cache *cache = &s->context->cache;
    lc_stage stage = s->forward->stage;
    lc_sequence *sequence;
    LC_TRY(lc_cache_find_or_add(cache, s->table, s->batch->seq_ids[i], &sequence));
    lc_tokens *tokens = &sequence->tokens[stage];
    int64_t index = tokens->length;
    s->tokens[i] = s->batch->tokens ? s->batch->tokens[i] : -1;
    lc_status status = choose_position(s, sequence, i);
    if (status == LC_OK)
        status = lc_tokens_append(tokens, &cache->cells[stage], s->tokens[i], s->positions[i]);
    if (status != LC_OK) {
        lc_cache_drop_if_empty(cache, s->table, sequence);
        return status;
    }
    s->placements[i] = (placement){sequence, index};

    uint64_t hash = reproducing_hash(s, i);
    if (index == 0) tokens->adapter_hash = hash;
    if (hash && hash == tokens->adapter_hash && tokens->n_exact == index &&
        s->positions[i] == index)
        tokens->n_exact++;
    if (stage != LC_DECODER) return LC_OK;
    sequence->n_drafts = s->batch->drafts && s->batch->drafts[i] ? sequence->n_drafts + 1 : 0;
    if (s->batch->checkpoints && s->batch->checkpoints[i]) lc_cache_checkpoint(cache, sequence);
    if (sequence->n_open++ == 0) {
        sequence->next_open = s->open;
        s->open = sequence;
    }
    return LC_OK;
}

static void checkpoint_prompts(step *s) {
    for (lc_sequence *sequence = s->open; sequence; sequence = sequence->next_open)
        if (sequence->n_open > 1) lc_cache_checkpoint(&s->context->cache, sequence);
}

// ---- Micro-batches ----

// Returns the size of the micro-batch that starts at token `first`. An encoder's, or one without
// causal attention, grows until its sequences are whole.
static int64_t micro_batch_size(const step *s, int64_t first) {
    if (s->forward->whole) return s->batch->n_tokens;
    lc_stage stage = s->forward->stage;
    int64_t size = 0, n_unfinished = 0;
    while (first + size < s->batch->n_tokens &&
           (size < s->context->params.n_ubatch || n_unfinished)) {
        placement at = s->placements[first + size++];
        if (!s->forward->causal || stage == LC_ENCODER)
            n_unfinished += (at.index == 0) - (at.index == at.sequence->tokens[stage].length - 1);
    }
    return size;
}

// Starts a query run at the view's next row, and links it to its sequence's last.
static lc_query_run *add_run(step *s, lc_cache_view *view, placement at, bool only_wanted) {
    lc_query_run *runs = s->runs[only_wanted];
    int index = view->n_runs++, previous = at.sequence->latest_run;
    if (previous < index && runs[previous].sequence == at.sequence) runs[previous].next = index;
    else s->first_runs[only_wanted][view->n_sequences++] = index;
    at.sequence->latest_run = index;
    runs[index] = (lc_query_run){at.sequence, at.index, view->n_tokens, 0, 0};
    return &runs[index];
}

static lc_cache_view view_of(step *s, int64_t first, int n_tokens, bool only_wanted) {
    lc_cache_view view = {
        .groups = s->context->cache.groups,
        .n_groups = s->context->cache.n_groups,
        .stage = s->forward->stage,
        .causal = s->forward->causal,
        .runs = s->runs[only_wanted],
        .first_runs = s->first_runs[only_wanted],
        .one_run_each = true,
    };
    lc_query_run *last = NULL;
    for (int64_t i = first; i < first + n_tokens; i++) {
        if (only_wanted && !s->batch->wanted[i]) continue;
        placement at = s->placements[i];
        if (!last || last->sequence != at.sequence || last->n_rows == LC_MAX_QUERY_RUN ||
            last->first_index + last->n_rows != at.index)
            last = add_run(s, &view, at, only_wanted);
        last->n_rows++;
        view.n_tokens++;
    }
    // A run is its sequence's only one if it has all that the step adds to that.
    for (const lc_query_run *run = view.runs; run < view.runs + view.n_runs; run++) {
        int64_t n_added = view.stage == LC_DECODER ? run->sequence->n_open
                                                   : run->sequence->tokens[LC_ENCODER].length;
        view.one_run_each &= run->n_rows == n_added;
    }
    return view;
}

static lc_status run_micro_batch(step *s, int64_t first, const lc_bindings *bindings,
                                 lc_control *control) {
    const lc_cache *cache = &s->context->cache;
    int n_tokens = bindings->symbols[LC_SYMBOL_TOKENS];
    lc_cache_view view = view_of(s, first, n_tokens, false);
    lc_cache_view wanted = view_of(s, first, n_tokens, true);
    view.wanted = &wanted;
    const lc_query_run *end = view.runs + view.n_runs;
    for (const lc_query_run *run = view.runs; run < end; run++)
        for_groups_of (group, cache, view.stage)
            LC_TRY(
                group->api->reserve(group, s->placements[first + run->first_row].sequence,
                                    (lc_range){run->first_index, run->first_index + run->n_rows}));
    LC_TRY(lc_scheduler_step(s->context->scheduler, s->forward->graph, bindings, &view, control));
    for (const lc_query_run *run = view.runs; run < end; run++)
        for_groups_of (group, cache, view.stage)
            group->api->commit(group, s->placements[first + run->first_row].sequence,
                               run->first_index + run->n_rows);
    return LC_OK;
}

static lc_status run_micro_batches(step *s) {
    const lc_graph *graph = s->forward->graph;
    lc_control control = lc_control_start(&s->forward->options, &s->context->aborted);
    lc_bindings part = {
        {0}, s->slices, s->slices + graph->n_inputs, graph->n_inputs, graph->n_outputs};
    int64_t done[LC_MAX_SYMBOLS] = {0};
    while (done[LC_SYMBOL_TOKENS] < s->batch->n_tokens) {
        int64_t first = done[LC_SYMBOL_TOKENS], n_tokens = micro_batch_size(s, first), n_wanted = 0;
        for (int64_t row = 0; row < n_tokens; row++)
            if (s->batch->wanted[first + row])
                s->wanted_rows[done[LC_SYMBOL_WANTED] + n_wanted++] = row;
        part.symbols[LC_SYMBOL_TOKENS] = n_tokens;
        part.symbols[LC_SYMBOL_WANTED] = n_wanted;
        for (int i = 0; i < graph->n_inputs + graph->n_outputs; i++) {
            port p = s->ports[i];
            size_t start = p.shape.rows < 0 ? lc_dense_size(p.shape, done) : 0;
            s->slices[i] =
                (lc_span){(char *)p.whole.data + start, lc_dense_size(p.shape, part.symbols)};
        }
        LC_TRY(run_micro_batch(s, first, &part, &control));
        done[LC_SYMBOL_TOKENS] += n_tokens;
        done[LC_SYMBOL_WANTED] += n_wanted;
    }
    return LC_OK;
}

// Appends the batch's tokens and runs them. After a failure, the caller aborts the open sequences
// or discards their table.
static lc_status run(step *s) {
    if (s->forward->n_inputs != s->forward->graph->n_inputs - LC_MODEL_INPUTS)
        return lc_fail(LC_BAD_ARGUMENT, "the graph has other inputs");
    void *arrays = lc_allocate(1, lay_out(s, NULL));
    if (!arrays) return lc_fail_memory();
    lay_out(s, arrays);
    lc_status status = connect_ports(s);
    for (int64_t i = 0; status == LC_OK && i < s->batch->n_tokens; i++) status = append_token(s, i);
    if (status == LC_OK && !s->batch->checkpoints && s->context->cache.recurrent)
        checkpoint_prompts(s);
    if (status == LC_OK) status = run_micro_batches(s);
    free(arrays);
    return status;
}

// ---- The three kinds of step ----

static lc_status decode(step *s) {
    s->table = &s->context->cache.sequences;
    LC_TRY(check_batch(s));
    LC_TRY(check_quota(s, NULL));
    lc_status status = run(s);
    s->context->open = s->open;
    s->context->opener = lc_this_thread();
    if (status != LC_OK) lc_context_end_step(s->context, false);
    return status;
}

static lc_status encode_into(step *s, lc_table *staged) {
    lc_cache *cache = &s->context->cache;
    s->table = staged;
    LC_TRY(check_batch(s));
    if (!cache->keeps[LC_ENCODER]) return run(s);
    for (int64_t i = 0; i < s->batch->n_tokens; i++)
        LC_TRY(lc_cache_fork(cache, NULL, staged, s->batch->seq_ids[i]));
    LC_TRY(check_quota(s, staged));
    LC_TRY(run(s));
    return lc_cache_install(cache, staged, false);
}

static lc_status encode(step *s) {
    lc_table staged = {0};
    lc_status status = encode_into(s, &staged);
    lc_cache_discard(&s->context->cache, &staged);
    return status;
}

lc_status lc_context_step(lc_context *context, const lc_forward *forward, const lc_batch *batch,
                          const lc_span *outputs, int n_outputs) {
    if (n_outputs != forward->graph->n_outputs)
        return lc_fail(LC_BAD_ARGUMENT, "the graph has other outputs");
    LC_TRY(lc_context_enter(context));
    step s = {context, forward, batch, .outputs = outputs};
    return lc_context_leave(context, forward->stage == LC_DECODER ? decode(&s) : encode(&s));
}

// Decodes the lacking tokens again in a fork, with id 0. The sequence takes only what it lacks, so
// it goes on sharing the rest.
static lc_status replay_into(lc_context *context, lc_sequence *sequence, lc_range lacking,
                             const lc_forward *replay, lc_table *staged) {
    lc_cache *cache = &context->cache;
    LC_TRY(lc_cache_fork(cache, sequence, staged, 0));
    lc_sequence *copy = staged->first;
    copy->keep_from = lacking.first;
    int64_t start = lc_cache_rewind(cache, copy, lacking.first), count = lacking.end - start;
    void *zeros = lc_allocate(count, sizeof(int32_t));
    if (!zeros) return lc_fail_memory();
    lc_batch batch = {count, sequence->tokens[LC_DECODER].ids + start, zeros, .wanted = zeros};
    lc_status status = run(&(step){context, replay, &batch, .table = staged});
    free(zeros);
    LC_TRY(status);
    for_groups_of (group, cache, LC_DECODER) LC_TRY(group->api->restore(group, sequence, copy));
    return LC_OK;
}

lc_status lc_step_restore(lc_context *context, lc_sequence *sequence, lc_range lacking,
                          const lc_forward *replay) {
    const lc_tokens *tokens = &sequence->tokens[LC_DECODER];
    if (!replay || tokens->n_exact < lacking.end || tokens->adapter_hash != replay->adapter_hash)
        return lc_fail(
            LC_UNSUPPORTED,
            "this needs tokens decoded again, and they cannot be: they were patched, "
            "moved, given as vectors, or decoded after a gap, under other adapters or "
            "without causal attention; %s",
            context->cache.recurrent
                ? "copy a sequence first, to keep its recurrent state"
                : "decode them with swa_full=True to keep what leaves the sliding window");
    lc_forward forward = *replay;
    forward.stage = LC_DECODER;
    forward.causal = true;
    lc_table staged = {0};
    lc_status status = replay_into(context, sequence, lacking, &forward, &staged);
    lc_cache_discard(&context->cache, &staged);
    return status;
}
