// Attention over the paged cache.
//
// A query's keys are cut into segments, anchored at their index in the sequence. Each segment gives
// a summary (largest score, sum of weights, weighted values), and summaries merge left to right. So
// the result is the same whatever else is in the batch, and whoever computes each segment.
#include "backends/cpu/cpu.h"
#include "base/numbers.h"
#include "memory/cache.h"

enum {
    SEGMENT = 128,
    QUERY_TILE = 12,
    // With at most this many tokens, workers share each sequence's segments among them; and with a
    // few more if some would otherwise have nothing to do.
    FEW_TOKENS = 8,
};

_Static_assert((int)SEGMENT == (int)LC_FLOAT_DEPTH, "a row of scores is a row of a product's x");

// A summary is `width` weighted values and then these.
enum { LARGEST, TOTAL, SUMMARY_EXTRA = LC_ALIGNMENT / sizeof(float) };

typedef struct {
    const lc_task *task;
    const lc_cache_view *view;
    const lc_cache_layout *layout;
    lc_matrix q, k, v, table, bias, out;
    bool of_source;              // the keys are those of the sequence's source
    int layer, head_size, group; // `group` query heads share a key head
    int width, summary_size;     // in floats
    bool interleaved;
    // Scores that get a cap or a bias are scaled before that, and the others in the exponential.
    float early_scale, scale, cap;
    int64_t shared_segments; // the most that any sequence has, or 0 if segments are not shared
    // Scratch
    float *shared_summaries, *queries, *merged, *summaries, *scores, *key;
    char *slot;
} attention;

// The queries of one stretch and key head, a row for each token and query head.
typedef struct {
    const lc_stretch *stretch;
    const lc_sequence *keys;
    int head, n_rows;
    size_t offset;
    int64_t first[LC_MAX_STRETCH], end[LC_MAX_STRETCH]; // the keys that each token sees
} query_block;

static const lc_sequence *keys_of(const attention *a, const lc_stretch *stretch) {
    return a->of_source ? stretch->source : stretch->sequence;
}

static size_t set_up(attention *a, const lc_task *task) {
    const double *params = task->node->call.params;
    const lc_cache_view *view = task->run->cache;
    bool of_source = lc_op_is_of_source(task->node->op);
    *a = (attention){
        .task = task,
        .view = view,
        .layout = of_source ? view->source_layout : view->layout,
        .of_source = of_source,
        .q = lc_task_operand(task, LC_ATTENTION_Q),
        .k = lc_task_operand(task, LC_ATTENTION_K),
        .v = lc_task_operand(task, LC_ATTENTION_V),
        .table = lc_task_operand(task, LC_ATTENTION_TABLE),
        .bias = lc_task_operand(task, LC_ATTENTION_BIAS),
        .layer = lc_cache_layer(view, task->node),
        .head_size = view->layout->head_size,
        .interleaved = params[LC_ATTENTION_INTERLEAVED] != 0,
        .scale = params[LC_ATTENTION_SCALE],
        .cap = params[LC_ATTENTION_CAP],
    };
    if (a->q.data) a->out = lc_task_result(task, 0);
    if (a->cap || a->bias.data) {
        a->early_scale = a->cap ? a->scale / a->cap : a->scale;
        a->scale = 1;
    }
    a->group = a->q.cols / a->layout->n_heads / a->head_size;
    a->width = lc_round_up(a->head_size, LC_PANEL);
    a->summary_size = a->width + SUMMARY_EXTRA;
    const lc_worker *worker = task->worker;
    bool idle_workers = view->n_stretches * a->layout->n_heads < worker->count;
    if (view->n_tokens <= (idle_workers ? LC_MAX_STRETCH : FEW_TOKENS) && worker->count > 1) {
        for (int i = 0; i < view->n_stretches; i++) {
            int64_t length = keys_of(a, &view->stretches[i])->length;
            if (length > SEGMENT)
                a->shared_segments = lc_max(a->shared_segments, lc_ceil_div(length, SEGMENT));
        }
    }

    lc_carver carver = {task->run->scratch, 0};
    size_t summary_bytes = a->summary_size * sizeof(float);
    size_t rows = lc_min(view->n_tokens, LC_MAX_STRETCH) * a->group;
    a->shared_summaries = lc_carve(&carver, a->shared_segments * view->n_tokens *
                                                a->layout->n_heads * a->group * summary_bytes);
    a->queries = lc_carve_own(&carver, worker,
                              rows * lc_round_up(a->head_size, LC_FLOAT_DEPTH) * sizeof(float));
    a->merged = lc_carve_own(&carver, worker, rows * summary_bytes);
    a->summaries = lc_carve_own(&carver, worker, rows * summary_bytes);
    a->scores = lc_carve_own(&carver, worker, QUERY_TILE * SEGMENT * sizeof(float));
    a->key = lc_carve_own(&carver, worker, a->head_size * sizeof(float));
    a->slot = lc_carve_own(&carver, worker, lc_slot_size(a->layout));
    return carver.used;
}

size_t lc_cpu_attention_scratch(const lc_task *task) {
    attention a;
    return set_up(&a, task);
}

static void read_head(const attention *a, lc_matrix x, int64_t row, int head, float *out) {
    lc_rotate_head(lc_row(x, row) + head * a->head_size, a->head_size,
                   a->table.data ? lc_row(a->table, row) : NULL, a->table.cols, a->interleaved,
                   out);
}

static void encode(const attention *a, const float *x, char *out) {
    if (a->layout->type == LC_F16) a->task->kernels->to_f16(x, a->head_size, (uint16_t *)out);
    else lc_vector_encode(a->layout, x, out);
}

static void write_cache(const attention *a, const lc_stretch *stretch, int head) {
    for (int t = 0; t < stretch->n_rows; t++) {
        int64_t row = stretch->first_row + t;
        read_head(a, a->k, row, head, a->key);
        encode(a, a->key, a->slot);
        encode(a, lc_row(a->v, row) + head * a->head_size, a->slot + lc_slot_size(a->layout) / 2);
        lc_slot_write(a->layout, keys_of(a, stretch), lc_head_offset(a->layout, a->layer, head),
                      stretch->first_index + t, a->slot);
    }
}

static void open_block(const attention *a, int64_t index, query_block *block) {
    const lc_stretch *stretch = block->stretch = &a->view->stretches[index % a->view->n_stretches];
    block->head = index / a->view->n_stretches;
    block->n_rows = stretch->n_rows * a->group;
    block->offset = lc_head_offset(a->layout, a->layer, block->head);
    block->keys = keys_of(a, stretch);
    for (int t = 0; t < stretch->n_rows; t++) {
        lc_keys seen = lc_keys_seen(a->view, a->task->node, stretch, t);
        block->first[t] = seen.first;
        block->end[t] = seen.end;
    }
}

// As [dimension / LC_FLOAT_DEPTH][row][LC_FLOAT_DEPTH].
static void load_queries(const attention *a, const query_block *block) {
    for (int row = 0; row < block->n_rows; row++) {
        read_head(a, a->q, block->stretch->first_row + row / a->group,
                  block->head * a->group + row % a->group, a->key);
        for (int d = 0; d < a->head_size; d += LC_FLOAT_DEPTH)
            memcpy(a->queries + d * block->n_rows + row * LC_FLOAT_DEPTH, a->key + d,
                   lc_min(LC_FLOAT_DEPTH, a->head_size - d) * sizeof(float));
    }
}

// The head's keys in the page that holds token `index`, or in the last page if there is none.
static const char *head_at(const query_block *block, int64_t index) {
    const lc_sequence *sequence = block->keys;
    return sequence->pages[lc_min(index / LC_PAGE, sequence->n_pages - 1)]->data + block->offset;
}

static void score_page(const attention *a, const query_block *block, const char *head,
                       int first_row, int n_rows, float *scores) {
    const float *scales = (const float *)(head + lc_key_scales_start(a->layout));
    for (int d = 0; d < a->head_size; d += LC_FLOAT_DEPTH) {
        int64_t token_bytes = LC_PAGE * lc_element_size(a->layout),
                depth = lc_min(LC_FLOAT_DEPTH, a->head_size - d);
        const char *keys = head + d * token_bytes;
        a->task->kernels->multiply_floats(&(lc_float_product){
            .type = a->layout->type == LC_Q8_0 ? LC_BYTE_KEYS : a->layout->type,
            .panel = keys,
            .scales = scales + d,
            .upcoming = lc_upcoming_at(keys + lc_values_start(a->layout), depth * token_bytes, 0),
            .depth = depth,
            .x = a->queries + d * block->n_rows + first_row * LC_FLOAT_DEPTH,
            .n_rows = n_rows,
            .start = {d > 0 ? scores : NULL, SEGMENT},
            .sums = {scores, SEGMENT},
        });
    }
}

// Adds the values of keys [first, end), weighted by rows of `weights` that start at key `base`.
static void add_values(const attention *a, const query_block *block, const float *weights,
                       int64_t base, int64_t first, int64_t end, int n_rows, float *summaries) {
    size_t token_bytes = LC_PANEL * lc_element_size(a->layout);
    while (first < end) {
        int64_t slot = first % LC_PAGE, count = lc_min(end - first, LC_PAGE - slot);
        const char *head = head_at(block, first), *values = head + lc_values_start(a->layout);
        const float *scales = (const float *)(head + lc_value_scales_start(a->layout));
        const char *next_keys = head_at(block, first + SEGMENT);
        for (int d = 0; d < a->width; d += LC_PANEL)
            a->task->kernels->multiply_floats(&(lc_float_product){
                .type = a->layout->type == LC_Q8_0 ? LC_BYTE_VALUES : a->layout->type,
                .panel = values + (d + slot) * token_bytes,
                .scales = a->layout->type == LC_Q8_0 ? scales + d + slot : NULL,
                .upcoming = lc_upcoming_at(next_keys + d * token_bytes, count * token_bytes, 0),
                .depth = count,
                .x = weights + (first - base),
                .n_rows = n_rows,
                .start = {summaries + d, a->summary_size},
                .sums = {summaries + d, a->summary_size},
            });
        first += count;
    }
}

// Caps and biases one row's scores for `count` keys from `first`.
static void adjust(const attention *a, const query_block *block, int row, int64_t first, int count,
                   float *scores) {
    for (int i = 0; i < count; i++) scores[i] *= a->early_scale;
    if (a->cap) {
        lc_map_row(a->task->kernels, (lc_mapping){LC_TANH, LC_ALONE}, scores, scores, scores,
                   count);
        for (int i = 0; i < count; i++) scores[i] *= a->cap;
    }
    if (!a->bias.data) return;
    const int32_t *positions = block->keys->positions;
    int64_t reach = a->bias.rows / 2, own = positions[block->stretch->first_index + row / a->group];
    const float *middle = lc_row(a->bias, reach) + block->head * a->group + row % a->group;
    for (int i = 0; i < count; i++)
        scores[i] +=
            middle[lc_max(-reach, lc_min(positions[first + i] - own, reach)) * a->bias.cols];
}

// Summarises the segment at `base` for a tile of the block's rows. A row that sees none of its keys
// gets a total of 0.
static void summarise_tile(const attention *a, const query_block *block, int64_t base,
                           int first_row, int n_rows, float *summaries) {
    const lc_kernels *kernels = a->task->kernels;
    int64_t first[QUERY_TILE], end[QUERY_TILE]; // neither falls from one row to the next
    for (int r = 0; r < n_rows; r++) {
        int token = (first_row + r) / a->group;
        first[r] = lc_min(lc_max(block->first[token], base), base + SEGMENT);
        end[r] = lc_min(lc_max(block->end[token], base), base + SEGMENT);
    }
    memset(summaries, 0, n_rows * a->summary_size * sizeof(float));
    for (int64_t at = first[0] / LC_PAGE * LC_PAGE; at < end[n_rows - 1]; at += LC_PAGE)
        score_page(a, block, head_at(block, at), first_row, n_rows, a->scores + (at - base));
    for (int r = 0; r < n_rows; r++) {
        if (first[r] == end[r]) continue;
        float *scores = a->scores + r * SEGMENT + (first[r] - base);
        float *extra = summaries + r * a->summary_size + a->width;
        if (a->early_scale) adjust(a, block, first_row + r, first[r], end[r] - first[r], scores);
        extra[LARGEST] = kernels->maximum(scores, end[r] - first[r]);
        extra[TOTAL] =
            kernels->exponentials(scores, end[r] - first[r], extra[LARGEST], a->scale, scores);
    }

    // The keys that all rows see are taken together, and each row's others by themselves. Giving
    // hidden keys a weight of 0 would let an infinity in a later token reach an earlier one.
    int64_t common_first = first[n_rows - 1], common_end = lc_max(end[0], common_first);
    for (int r = 0; r < n_rows; r++)
        if (first[r] < common_first)
            add_values(a, block, a->scores + r * SEGMENT, base, first[r],
                       lc_min(common_first, end[r]), 1, summaries + r * a->summary_size);
    add_values(a, block, a->scores, base, common_first, common_end, n_rows, summaries);
    for (int r = 0; r < n_rows; r++)
        if (common_end < end[r])
            add_values(a, block, a->scores + r * SEGMENT, base, common_end, end[r], 1,
                       summaries + r * a->summary_size);
}

static void summarise(const attention *a, const query_block *block, int64_t segment,
                      float *summaries) {
    for (int row = 0; row < block->n_rows; row += QUERY_TILE)
        summarise_tile(a, block, segment * SEGMENT, row, lc_min(QUERY_TILE, block->n_rows - row),
                       summaries + row * a->summary_size);
}

static void merge(const attention *a, float *into, const float *next) {
    float *ours = into + a->width;
    const float *theirs = next + a->width;
    if (theirs[TOTAL] == 0) return;
    if (ours[TOTAL] == 0) {
        memcpy(into, next, a->summary_size * sizeof(float));
        return;
    }
    // Whichever has the larger score keeps a weight of 1.
    bool theirs_larger = theirs[LARGEST] > ours[LARGEST];
    float smaller =
        a->task->kernels->exponential(-fabsf(theirs[LARGEST] - ours[LARGEST]) * a->scale);
    float our_weight = theirs_larger ? smaller : 1, their_weight = theirs_larger ? 1 : smaller;
    a->task->kernels->blend(into, our_weight, next, their_weight, a->width);
    ours[TOTAL] = ours[TOTAL] * our_weight + theirs[TOTAL] * their_weight;
    if (theirs_larger) ours[LARGEST] = theirs[LARGEST];
}

static int64_t first_segment(const query_block *block) { return block->first[0] / SEGMENT; }

static int64_t end_segment(const query_block *block) {
    return lc_ceil_div(block->end[block->stretch->n_rows - 1], SEGMENT);
}

static float *shared_summaries(const attention *a, const query_block *block, int64_t segment) {
    int64_t token = (block->head * a->shared_segments + segment) * a->view->n_tokens +
                    block->stretch->first_row;
    return a->shared_summaries + token * a->group * a->summary_size;
}

static void share_segments(const attention *a, int64_t n_blocks) {
    query_block block;
    for (int64_t item, opened = -1; lc_task_claim(a->task, n_blocks * a->shared_segments, &item);) {
        int64_t segment = item % a->shared_segments;
        if (opened != item / a->shared_segments) {
            open_block(a, opened = item / a->shared_segments, &block);
            load_queries(a, &block);
        }
        if (segment >= first_segment(&block) && segment < end_segment(&block))
            summarise(a, &block, segment, shared_summaries(a, &block, segment));
    }
    lc_barrier(a->task->worker);
}

static void attend(const attention *a, const query_block *block) {
    if (!a->shared_segments) load_queries(a, block);
    for (int row = 0; row < block->n_rows; row++)
        a->merged[row * a->summary_size + a->width + TOTAL] = 0;
    for (int64_t segment = first_segment(block); segment < end_segment(block); segment++) {
        float *summaries = a->summaries;
        if (a->shared_segments) summaries = shared_summaries(a, block, segment);
        else summarise(a, block, segment, summaries);
        for (int row = 0; row < block->n_rows; row++)
            merge(a, a->merged + row * a->summary_size, summaries + row * a->summary_size);
    }
    for (int row = 0; row < block->n_rows; row++) {
        const float *merged = a->merged + row * a->summary_size;
        float *out = lc_row(a->out, block->stretch->first_row + row / a->group) +
                     (block->head * a->group + row % a->group) * a->head_size;
        float inverse = 1 / merged[a->width + TOTAL];
        for (int d = 0; d < a->head_size; d++) out[d] = merged[d] * inverse;
    }
}

void lc_cpu_attention(const lc_task *task) {
    attention a;
    set_up(&a, task);
    int n_stretches = a.view->n_stretches;
    int64_t n_blocks = (int64_t)n_stretches * a.layout->n_heads, index;
    while (a.k.data && lc_task_claim(task, n_blocks, &index))
        write_cache(&a, &a.view->stretches[index % n_stretches], index / n_stretches);
    if (!a.q.data) return;
    if (a.k.data) lc_barrier(task->worker);

    if (a.shared_segments) share_segments(&a, n_blocks);
    while (lc_task_claim(task, n_blocks, &index)) {
        query_block block;
        open_block(&a, index, &block);
        attend(&a, &block);
    }
}
