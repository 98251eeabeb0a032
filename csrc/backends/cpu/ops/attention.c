// Attention over the paged cache.
//
// A query's keys are cut into segments, anchored at their index in the sequence. Each segment gives
// a summary (largest score, sum of weights, weighted values), and summaries merge left to right. So
// the result is the same whatever else is in the batch, and whoever computes each segment.
#include "backends/cpu/cpu.h"
#include "base/numbers.h"
#include "state/view.h"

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
    const lc_attention_op *op;
    const lc_cache_view *view;
    const lc_group *group;
    const lc_page_layout *layout;
    lc_matrix q, k, v, table, bias, out;
    const float *q_norm, *k_norm;
    int head_size, n_sharing; // so many query heads share a key head
    int width, summary_size;  // in floats
    // Whether each item of work writes the new keys that it reads, which saves a barrier.
    bool writes_own;
    // Scores that get a cap or a bias are scaled before that, and the others in the exponential.
    float early_scale, scale, cap;
    int64_t shared_segments; // the most that any sequence has, or 0 if segments are not shared
    // Scratch
    float *shared_summaries, *queries, *merged, *summaries, *scores, *normed, *key;
    char *entry;
} attention;

// The queries of one run and key head, a row for each token and query head.
typedef struct {
    const lc_query_run *run;
    const lc_page_table *pages;
    int head, n_rows;
    size_t offset;
    int64_t first[LC_MAX_QUERY_RUN], end[LC_MAX_QUERY_RUN]; // the keys that each token sees
} query_block;

static size_t set_up(attention *a, const lc_task *task) {
    const lc_attention_op *op = &task->node->attention;
    const lc_cache_view *view = task->run->cache;
    *a = (attention){
        .task = task,
        .op = op,
        .view = view,
        .group = &view->groups[op->group],
        .layout = &view->groups[op->group].pool.layout,
        .q = lc_task_operand(task, op->q),
        .k = lc_task_operand(task, op->k),
        .v = lc_task_operand(task, op->v),
        .table = lc_task_operand(task, op->table),
        .bias = lc_task_operand(task, op->bias),
        .q_norm = lc_task_operand(task, op->q_norm).data,
        .k_norm = lc_task_operand(task, op->k_norm).data,
        .head_size = op->head_size,
        .writes_own = op->q && op->k && view->one_run_each,
        .scale = op->scale,
        .cap = op->cap,
    };
    if (op->q) a->out = lc_task_result(task, 0);
    if (a->cap || a->bias.data) {
        a->early_scale = a->cap ? a->scale / a->cap : a->scale;
        a->scale = 1;
    }
    a->n_sharing = a->q.cols / a->layout->n_heads / a->head_size;
    a->width = lc_round_up(a->head_size, LC_PANEL);
    a->summary_size = a->width + SUMMARY_EXTRA;
    const lc_worker *worker = task->worker;
    bool idle_workers = view->n_runs * a->layout->n_heads < worker->count;
    if (view->n_tokens <= (idle_workers ? LC_MAX_QUERY_RUN : FEW_TOKENS) && worker->count > 1) {
        for (int i = 0; i < view->n_runs; i++) {
            int64_t length = lc_group_tokens(a->group, view->runs[i].sequence)->length;
            if (length > SEGMENT)
                a->shared_segments = lc_max(a->shared_segments, lc_ceil_div(length, SEGMENT));
        }
    }

    lc_carver carver = lc_task_scratch(task);
    size_t summary_bytes = a->summary_size * sizeof(float);
    size_t rows = lc_min(view->n_tokens, LC_MAX_QUERY_RUN) * a->n_sharing;
    a->shared_summaries = lc_carve(&carver, a->shared_segments * view->n_tokens *
                                                a->layout->n_heads * a->n_sharing * summary_bytes);
    a->queries = lc_carve_own(&carver, worker,
                              rows * lc_round_up(a->head_size, LC_FLOAT_DEPTH) * sizeof(float));
    a->merged = lc_carve_own(&carver, worker, rows * summary_bytes);
    a->summaries = lc_carve_own(&carver, worker, rows * summary_bytes);
    a->scores = lc_carve_own(&carver, worker, QUERY_TILE * SEGMENT * sizeof(float));
    a->normed = lc_carve_own(&carver, worker, a->head_size * sizeof(float));
    a->key = lc_carve_own(&carver, worker, a->head_size * sizeof(float));
    a->entry = lc_carve_own(&carver, worker, lc_entry_size(a->layout));
    return carver.used;
}

size_t lc_cpu_attention_scratch(const lc_task *task) {
    attention a;
    return set_up(&a, task);
}

// Leaves one head of x in a->key, after its norm and RoPE.
static void read_head(const attention *a, lc_matrix x, const float *norm, int64_t row, int head) {
    const float *values = lc_row(x, row) + head * a->head_size;
    if (norm) a->task->kernels->rms_norm(values, norm, a->head_size, a->op->epsilon, a->normed);
    lc_rotate_head(norm ? a->normed : values, a->head_size,
                   a->table.data ? lc_row(a->table, row) : NULL, a->table.cols, a->op->interleaved,
                   a->key);
}

static void encode(const attention *a, const float *x, char *out) {
    if (a->layout->type == LC_F16) a->task->kernels->to_f16(x, a->head_size, (uint16_t *)out);
    else lc_vector_encode(a->layout, x, out);
}

static const lc_range ALL_TOKENS = {0, INT64_MAX};

// Writes those of the run's tokens whose indices are in the range.
static void write_cache(const attention *a, const lc_query_run *run, int head, lc_range range) {
    int64_t end = lc_min(run->first_index + run->n_rows, range.end);
    for (int64_t index = lc_max(run->first_index, range.first); index < end; index++) {
        int64_t row = run->first_row + (index - run->first_index);
        read_head(a, a->k, a->k_norm, row, head);
        encode(a, a->key, a->entry);
        encode(a, lc_row(a->v, row) + head * a->head_size, a->entry + lc_entry_size(a->layout) / 2);
        lc_entry_write(a->layout, &run->sequence->parts[a->group->index],
                       lc_head_offset(a->layout, a->op->slot, head), index, a->entry);
    }
}

static void open_block(const attention *a, int64_t index, query_block *block) {
    const lc_query_run *run = block->run = &a->view->runs[index % a->view->n_runs];
    block->head = index / a->view->n_runs;
    block->n_rows = run->n_rows * a->n_sharing;
    block->offset = lc_head_offset(a->layout, a->op->slot, block->head);
    block->pages = &run->sequence->parts[a->group->index];
    for (int t = 0; t < run->n_rows; t++) {
        lc_range seen = lc_keys_seen(a->view, a->op, run, t);
        block->first[t] = seen.first;
        block->end[t] = seen.end;
    }
}

// As [dimension / LC_FLOAT_DEPTH][row][LC_FLOAT_DEPTH].
static void load_queries(const attention *a, const query_block *block) {
    for (int row = 0; row < block->n_rows; row++) {
        read_head(a, a->q, a->q_norm, block->run->first_row + row / a->n_sharing,
                  block->head * a->n_sharing + row % a->n_sharing);
        for (int d = 0; d < a->head_size; d += LC_FLOAT_DEPTH)
            memcpy(a->queries + d * block->n_rows + row * LC_FLOAT_DEPTH, a->key + d,
                   lc_min(LC_FLOAT_DEPTH, a->head_size - d) * sizeof(float));
    }
}

// The head's keys in the page that holds token `index`, or in the last page if there is none.
static const char *head_at(const query_block *block, int64_t index) {
    const lc_page_table *table = block->pages;
    return table->pages[lc_min(index / LC_PAGE, table->n_pages - 1)]->memory.data + block->offset;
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
            .prefetch = lc_prefetch_at(keys + lc_values_start(a->layout), depth * token_bytes, 0),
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
                .prefetch = lc_prefetch_at(next_keys + d * token_bytes, count * token_bytes, 0),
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
    const int32_t *positions = lc_group_tokens(a->group, block->run->sequence)->positions;
    int64_t reach = a->bias.rows / 2, own = positions[block->run->first_index + row / a->n_sharing];
    const float *middle = lc_row(a->bias, reach) + block->head * a->n_sharing + row % a->n_sharing;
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
        int token = (first_row + r) / a->n_sharing;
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
    return lc_ceil_div(block->end[block->run->n_rows - 1], SEGMENT);
}

static float *shared_summaries(const attention *a, const query_block *block, int64_t segment) {
    int64_t token =
        (block->head * a->shared_segments + segment) * a->view->n_tokens + block->run->first_row;
    return a->shared_summaries + token * a->n_sharing * a->summary_size;
}

static void share_segments(const attention *a, int64_t n_blocks) {
    query_block block;
    for (int64_t item, opened = -1; lc_task_claim(a->task, n_blocks * a->shared_segments, &item);) {
        int64_t segment = item % a->shared_segments;
        if (opened != item / a->shared_segments) {
            open_block(a, opened = item / a->shared_segments, &block);
            load_queries(a, &block);
        }
        if (segment < first_segment(&block) || segment >= end_segment(&block)) continue;
        if (a->writes_own)
            write_cache(a, block.run, block.head,
                        (lc_range){segment * SEGMENT, (segment + 1) * SEGMENT});
        summarise(a, &block, segment, shared_summaries(a, &block, segment));
    }
    lc_barrier(a->task->worker);
}

static void attend(const attention *a, const query_block *block) {
    if (!a->shared_segments) {
        if (a->writes_own) write_cache(a, block->run, block->head, ALL_TOKENS);
        load_queries(a, block);
    }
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
        float *out = lc_row(a->out, block->run->first_row + row / a->n_sharing) +
                     (block->head * a->n_sharing + row % a->n_sharing) * a->head_size;
        float inverse = 1 / merged[a->width + TOTAL];
        for (int d = 0; d < a->head_size; d++) out[d] = merged[d] * inverse;
    }
}

void lc_cpu_attention(const lc_task *task) {
    attention a;
    set_up(&a, task);
    int n_runs = a.view->n_runs;
    int64_t n_blocks = (int64_t)n_runs * a.layout->n_heads, index;
    if (a.op->k && !a.writes_own) {
        while (lc_task_claim(task, n_blocks, &index))
            write_cache(&a, &a.view->runs[index % n_runs], index / n_runs, ALL_TOKENS);
        if (!a.op->q) return;
        lc_barrier(task->worker);
    }
    if (a.shared_segments) share_segments(&a, n_blocks);
    while (lc_task_claim(task, n_blocks, &index)) {
        query_block block;
        open_block(&a, index, &block);
        attend(&a, &block);
    }
}
