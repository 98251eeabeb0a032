// The gradients of the recurrent ops.
#include "backends/cpu/ops/recurrent.h"

// ---- The convolution ----

enum { ITEM_PANELS = 4 };

// Computes the gradients of a panel of channels in one row. Each of the `n_before` earlier rows and
// `n_after` later ones of its sequence is a tap further away.
static void convolve_back(const lc_task *task, int64_t row, int64_t first, int n_before,
                          int n_after, const float *taps, float *restrict d_taps) {
    const lc_causal_conv_backward_op *op = &task->node->causal_conv_backward;
    lc_matrix x = lc_task_operand(task, op->x), gradient = lc_task_operand(task, op->gradient);
    int last = lc_task_operand(task, op->weight).cols - 1, count = lc_min(LC_PANEL, x.cols - first);
    float sums[LC_PANEL] = {0};
    for (int distance = 0; distance <= lc_min(last, n_after); distance++) {
        const float *later = lc_row(gradient, row + distance) + first;
        for (int i = 0; i < count; i++)
            sums[i] += later[i] * taps[(last - distance) * LC_PANEL + i];
    }
    memcpy(lc_row(lc_task_result(task, 0), row) + first, sums, count * sizeof(float));
    const float *own = lc_row(gradient, row) + first;
    for (int distance = 0; distance <= lc_min(last, n_before); distance++) {
        const float *earlier = lc_row(x, row - distance) + first;
        for (int i = 0; i < count; i++)
            d_taps[(last - distance) * LC_PANEL + i] += own[i] * earlier[i];
    }
}

void lc_cpu_causal_conv_backward(const lc_task *task) {
    const lc_cache_view *view = task->run->cache;
    lc_matrix weight = lc_task_operand(task, task->node->causal_conv_backward.weight);
    for (int64_t item;
         lc_task_claim(task, lc_ceil_div(weight.rows, ITEM_PANELS * LC_PANEL), &item);) {
        int64_t first = item * ITEM_PANELS * LC_PANEL;
        int n_panels = lc_min(ITEM_PANELS, lc_ceil_div(weight.rows - first, LC_PANEL));
        _Alignas(LC_ALIGNMENT) float taps[ITEM_PANELS][LC_MAX_TAPS * LC_PANEL];
        float d_taps[ITEM_PANELS][LC_MAX_TAPS * LC_PANEL] = {{0}};
        for (int p = 0; p < n_panels; p++)
            lc_read_taps(task->kernels, weight, first + p * LC_PANEL, taps[p]);
        for (int sequence = 0; sequence < view->n_sequences; sequence++) {
            lc_range rows = lc_sequence_rows(view, sequence);
            for (int64_t row = rows.first; row < rows.end; row++)
                for (int p = 0; p < n_panels; p++)
                    convolve_back(task, row, first + p * LC_PANEL, row - rows.first,
                                  rows.end - 1 - row, taps[p], d_taps[p]);
        }
        for (int p = 0; p < n_panels; p++, first += LC_PANEL)
            task->kernels->transpose(
                (lc_rows_view){lc_row(lc_task_result(task, 1), first), weight.cols},
                (lc_rows_view){d_taps[p], LC_PANEL}, weight.cols,
                lc_min(LC_PANEL, weight.rows - first));
    }
}

// ---- The delta rule and the selective scan ----
//
// With the decay a, the rate b and the gradient g of the output o, one token of a head is
//
//   e = v - a * k @ S_before     (in the selective scan, e = v)
//   u = b * e                    S = a * S_before + outer(k, u)       o = q @ S
//
// The gradient D of S goes from the last token to the first, by a recurrence of the same form:
//
//   D = a_next * (D_next - outer(k_next, dv_next)) + outer(q, g)      du = k @ D      dv = b * du
//   dq = S @ g      dk = D @ u - a * S_before @ dv      db = du . e
//   d(log a) = d(log a_next) + g . o - dv . v
//
// The selective scan has neither of the terms with dv in D and dk. So each of these is one run of
// the forward op's kernel, on S, on D, or on one of their transposes. The last is a sum of terms
// that nearly cancel, so every few tokens it starts afresh from d(log a) = D . S - dv . v, and only
// those tokens' states are stored.

// That is every so many tokens. D goes back over as many at a time, each in one step or two.
enum { RUN = 24 };
enum { STEP, LOG_DECAY, RATE_OR_SKIP }; // the parts of the second result

typedef struct {
    const lc_task *task;
    lc_recurrent_layer layer;
    lc_matrix out, gradient;
    float *d_queries, *d_keys; // shared scratch: [head][token][key_size]
    // This worker's scratch, for one head of one sequence. Most have a row for each token.
    float *state, *unit_queries, *unit_keys, *errors, *updates, *d_updates, *d_values, *read;
    float *saved_states, *state_dots; // S transposed, and D . S, at the first token of each run
    float *decays, *rates, *ones, *run_queries, *run_keys, *run_values, *run_out;
} backward;

// One head of one sequence. The first row of each view is the first token's.
typedef struct {
    int index, n_tokens;
    int64_t first_row;
    lc_rows_view q, k, v, g, e, u, du, dv, dq, dk;
} head;

static size_t set_up(backward *b, const lc_task *task) {
    const lc_recurrence_backward_op *op = &task->node->recurrence_backward;
    lc_recurrence_op forward = lc_forward_recurrence(op);
    *b = (backward){task, lc_recurrent_layer_of(task, &forward), lc_task_operand(task, op->out),
                    .gradient = lc_task_operand(task, op->gradient)};
    lc_bump bump = lc_task_scratch(task);
    size_t column = b->out.rows * sizeof(float), keys = column * op->key_size;
    b->d_queries = lc_bump_alloc(&bump, keys * b->layer.n_heads);
    b->d_keys = lc_bump_alloc(&bump, keys * b->layer.n_heads);
    size_t values = column * b->layer.value_size;
    size_t run = 2 * RUN * lc_max(op->key_size, b->layer.value_size) * sizeof(float);
    size_t state = op->key_size * b->layer.value_size * sizeof(float);
    const struct {
        float **array;
        size_t size;
    } own[] = {
        {&b->state, state},       {&b->saved_states, lc_ceil_div(b->out.rows, RUN) * state},
        {&b->state_dots, column}, {&b->unit_queries, keys},
        {&b->unit_keys, keys},    {&b->read, keys},
        {&b->errors, values},     {&b->updates, values},
        {&b->d_updates, values},  {&b->d_values, values},
        {&b->decays, column},     {&b->rates, column},
        {&b->ones, column},       {&b->run_queries, run},
        {&b->run_keys, run},      {&b->run_values, run},
        {&b->run_out, run},
    };
    for (size_t i = 0; i < sizeof own / sizeof *own; i++)
        *own[i].array = lc_bump_per_worker(&bump, task->worker, own[i].size);
    return bump.used;
}

size_t lc_cpu_recurrence_backward_scratch(const lc_task *task) {
    backward b;
    return set_up(&b, task);
}

static float *at(lc_rows_view rows, int64_t t) { return rows.data + t * rows.stride; }

static lc_rows_view from(lc_rows_view rows, int64_t t) {
    return (lc_rows_view){at(rows, t), rows.stride};
}

static void set_scaled(float *restrict out, const float *restrict x, float factor, int count) {
    for (int i = 0; i < count; i++) out[i] = x[i] * factor;
}

// Starts a recurrence from zeros, on a state [key_size][value_size] or on its transpose.
static lc_recurrence start(const backward *b, bool transposed) {
    int keys = b->layer.key_size, values = b->layer.value_size;
    return (lc_recurrence){.depth = transposed ? values : keys,
                           .width = transposed ? keys : values,
                           .from = memset(b->state, 0, keys * values * sizeof(float)),
                           .to = b->state};
}

static int64_t state_size(const backward *b) { return b->layer.key_size * b->layer.value_size; }

// Runs the first `n_tokens` through S, and reads it with `queries` after each. Any `saved` gets S
// after the first token of each run.
static void read_states(const backward *b, const head *h, bool transposed, int n_tokens,
                        lc_rows_view queries, lc_rows_view out, float *saved) {
    lc_recurrence r = start(b, transposed);
    r.corrects = !transposed;
    for (int t = 0; t < n_tokens; t += r.n_tokens, r.from = r.to) {
        r.n_tokens = lc_min(t ? RUN : 1, n_tokens - t);
        int last = t + r.n_tokens - 1;
        r.to = saved && last % RUN == 0 ? saved + last / RUN * state_size(b) : b->state;
        r.decays = b->decays + t;
        r.rates = transposed ? b->ones : b->rates + t;
        r.keys = from(transposed ? h->u : h->k, t);
        r.values = from(transposed ? h->k : h->v, t);
        r.queries = from(queries, t);
        r.out = from(out, t);
        lc_recur_in_panels(b->task->kernels, r);
    }
}

// Sets e and u.
static void find_updates(const backward *b, head *h) {
    int width = b->layer.value_size;
    if (b->layer.is_delta_rule) {
        memset(at(h->e, 0), 0, width * sizeof(float));
        read_states(b, h, false, h->n_tokens - 1, from(h->k, 1), from(h->e, 1), NULL);
        for (int t = 0; t < h->n_tokens; t++)
            b->task->kernels->axpby(at(h->e, t), -b->decays[t], at(h->v, t), 1, width);
    } else {
        h->e = h->v;
    }
    for (int t = 0; t < h->n_tokens; t++) set_scaled(at(h->u, t), at(h->e, t), b->rates[t], width);
}

// The steps of a recurrence on D, which gather in the arrays `run_*` until they are run.
typedef struct {
    lc_recurrence r;
    float decays[2 * RUN], rates[2 * RUN];
} steps;

static void add_step(const backward *b, steps *s, float decay, float rate, const float *key,
                     const float *value, const float *query) {
    int i = s->r.n_tokens++, depth = s->r.depth, width = s->r.width;
    s->decays[i] = decay, s->rates[i] = rate;
    memcpy(b->run_keys + i * depth, key, depth * sizeof(float));
    memcpy(b->run_queries + i * depth, query, depth * sizeof(float));
    memcpy(b->run_values + i * width, value, width * sizeof(float));
}

// Takes D or its transpose back over the tokens from `last` to `first`, and reads it with k or u.
static void go_back(const backward *b, const head *h, lc_recurrence r, bool transposed, int first,
                    int last) {
    steps s = {.r = r};
    int rows[RUN];
    for (int t = last; t >= first; t--) {
        bool has_next = t + 1 < h->n_tokens;
        const float *query = at(transposed ? h->u : h->k, t);
        if (has_next && b->layer.is_delta_rule)
            add_step(b, &s, 1, -1, at(transposed ? h->dv : h->k, t + 1),
                     at(transposed ? h->k : h->dv, t + 1), query);
        rows[t - first] = s.r.n_tokens;
        add_step(b, &s, has_next ? b->decays[t + 1] : 1, 1, at(transposed ? h->g : h->q, t),
                 at(transposed ? h->q : h->g, t), query);
    }
    s.r.decays = s.decays, s.r.rates = s.rates;
    s.r.queries = (lc_rows_view){b->run_queries, r.depth};
    s.r.keys = (lc_rows_view){b->run_keys, r.depth};
    s.r.values = (lc_rows_view){b->run_values, r.width};
    s.r.out = (lc_rows_view){b->run_out, r.width};
    lc_recur_in_panels(b->task->kernels, s.r);
    for (int t = first; t <= last; t++) {
        memcpy(at(transposed ? h->dk : h->du, t), at(s.r.out, rows[t - first]),
               r.width * sizeof(float));
        if (!transposed) set_scaled(at(h->dv, t), at(h->du, t), b->rates[t], r.width);
    }
}

// Sets du, dv, dq and dk.
static void find_vector_gradients(const backward *b, const head *h) {
    read_states(b, h, true, h->n_tokens, h->g, h->dq, b->saved_states);
    for (int transposed = 0; transposed < 2; transposed++) {
        lc_recurrence r = start(b, transposed);
        // In the delta rule, a token's step on D needs the dv that the step before it gave.
        int length = b->layer.is_delta_rule && !transposed ? 1 : RUN;
        for (int run = (h->n_tokens - 1) / length; run >= 0; run--) {
            go_back(b, h, r, transposed, run * length, lc_min((run + 1) * length, h->n_tokens) - 1);
            if (transposed)
                b->state_dots[run] = b->task->kernels->dot(
                    b->state, b->saved_states + run * state_size(b), state_size(b));
        }
    }
    if (!b->layer.is_delta_rule) return;
    lc_rows_view read = {b->read, b->layer.key_size};
    read_states(b, h, true, h->n_tokens - 1, from(h->dv, 1), read, NULL);
    for (int t = 1; t < h->n_tokens; t++)
        b->task->kernels->axpby(at(h->dk, t), 1, at(read, t - 1), -b->decays[t], read.stride);
}

// Writes the gradients of the head's values, steps and rates.
static void write_gradients(const backward *b, const head *h) {
    const lc_recurrent_layer *layer = &b->layer;
    const lc_kernels *kernels = layer->kernels;
    int width = layer->value_size;
    int64_t values = lc_columns_of_head(layer, h->index).values;
    double d_log_decay = 0;
    for (int t = h->n_tokens - 1; t >= 0; t--) {
        int64_t row = h->first_row + t;
        const float *g = at(h->g, t), *v = at(h->v, t);
        float *dv = lc_row(lc_task_result(b->task, 0), row) + values;
        memcpy(dv, at(h->dv, t), width * sizeof(float));
        if (layer->skip) kernels->axpby(dv, 1, g, layer->skip[h->index], width);
        // The skip's part of g . o is its part of dv . v too, so the two cancel.
        d_log_decay += (double)kernels->dot(g, lc_row(b->out, row) + h->index * width, width) -
                       kernels->dot(dv, v, width);
        if (t % RUN == 0)
            d_log_decay = (double)b->state_dots[t / RUN] - kernels->dot(at(h->dv, t), v, width);
        // The first token decays a state of zeros.
        float d_log = t ? d_log_decay : 0, d_rate = kernels->dot(at(h->du, t), at(h->e, t), width);
        float d_step = d_log * layer->log_decay[h->index] + (layer->is_delta_rule ? 0 : d_rate);
        float x = lc_row(layer->steps, row)[h->index] + layer->step_bias[h->index];
        float *own = lc_row(lc_task_result(b->task, 1), row) + h->index, rate = b->rates[t];
        own[STEP * layer->n_heads] = d_step / (1 + kernels->exponential(-x));
        own[LOG_DECAY * layer->n_heads] = d_log * lc_gates_of(layer, row, h->index).step;
        own[RATE_OR_SKIP * layer->n_heads] =
            layer->is_delta_rule ? d_rate * rate * (1 - rate) : kernels->dot(g, v, width);
    }
}

static void head_backward(const backward *b, int index, lc_range rows) {
    const lc_recurrent_layer *layer = &b->layer;
    int depth = layer->key_size, width = layer->value_size;
    lc_head_columns columns = lc_columns_of_head(layer, index);
    int64_t part = (index * b->out.rows + rows.first) * depth;
    head h = {
        .index = index,
        .n_tokens = rows.end - rows.first,
        .first_row = rows.first,
        .q = lc_read_keys(layer, rows, columns.queries, 1 / sqrtf(depth), b->unit_queries),
        .k = lc_read_keys(layer, rows, columns.keys, 1, b->unit_keys),
        .v = {lc_row(layer->x, rows.first) + columns.values, layer->x.cols},
        .g = {lc_row(b->gradient, rows.first) + (int64_t)index * width, b->gradient.cols},
        .e = {b->errors, width},
        .u = {b->updates, width},
        .du = {b->d_updates, width},
        .dv = {b->d_values, width},
        .dq = {b->d_queries + part, depth},
        .dk = {b->d_keys + part, depth},
    };
    for (int t = 0; t < h.n_tokens; t++) {
        lc_gates gates = lc_gates_of(layer, rows.first + t, index);
        b->decays[t] = gates.decay, b->rates[t] = gates.rate, b->ones[t] = 1;
    }
    find_updates(b, &h);
    find_vector_gradients(b, &h);
    write_gradients(b, &h);
}

// Sums one token's gradients of queries or of keys over the heads that share them, in order, and
// takes the sums back through any scaling to `length`.
static void gather_heads(const backward *b, int64_t row, bool keys, float length) {
    const lc_recurrent_layer *layer = &b->layer;
    const lc_kernels *kernels = layer->kernels;
    int size = layer->key_size;
    lc_head_columns first = lc_columns_of_head(layer, 0);
    int64_t start = keys ? first.keys : first.queries, end = start + layer->n_key_heads * size;
    float *out = lc_row(lc_task_result(b->task, 0), row);
    memset(out + start, 0, (end - start) * sizeof(float));
    for (int index = 0; index < layer->n_heads; index++) {
        lc_head_columns own = lc_columns_of_head(layer, index);
        kernels->axpby(out + (keys ? own.keys : own.queries), 1,
                       (keys ? b->d_keys : b->d_queries) + (index * b->out.rows + row) * size, 1,
                       size);
    }
    for (int64_t column = start; layer->is_delta_rule && column < end; column += size) {
        const float *x = lc_row(layer->x, row) + column;
        float square = kernels->dot(x, x, size) + LC_KEY_EPSILON, scale = length / sqrtf(square);
        kernels->axpby(out + column, scale, x,
                       -scale * kernels->dot(out + column, x, size) / square, size);
    }
}

void lc_cpu_recurrence_backward(const lc_task *task) {
    backward b;
    set_up(&b, task);
    const lc_cache_view *view = task->run->cache;
    for (int64_t item; lc_task_claim(task, (int64_t)b.layer.n_heads * view->n_sequences, &item);)
        head_backward(&b, item / view->n_sequences,
                      lc_sequence_rows(view, item % view->n_sequences));
    lc_barrier(task->worker);
    for (int64_t row; lc_task_claim(task, b.out.rows, &row);) {
        gather_heads(&b, row, false, 1 / sqrtf(b.layer.key_size));
        gather_heads(&b, row, true, 1);
    }
}
