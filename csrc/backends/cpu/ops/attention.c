// Attention over the paged KV cache, with an online softmax.
//
// A query's keys are cut into segments, anchored at their index in the sequence. Each segment gives
// a partial result (the largest score, the sum of exponentials and the weighted sum of values), and
// partials merge left to right. So the result is the same whatever else is in the batch, and
// whichever worker computes each segment.
#include "backends/cpu/cpu.h"
#include "base/numbers.h"
#include "state/view.h"

enum {
    SEGMENT = 128,
    QUERY_TILE = 12,
    // With at most this many tokens, as in decode, workers split each sequence's segments among
    // them. They do so up to LC_MAX_QUERY_RUN tokens if some would otherwise be idle.
    FEW_TOKENS = 8,
};

_Static_assert((int)SEGMENT == (int)LC_FLOAT_DEPTH, "a row of scores is a row of a product's x");

// A partial is `width` weighted values, followed by these two statistics and padding.
enum { MAX_SCORE, SUM_EXP, PARTIAL_EXTRA = LC_ALIGNMENT / sizeof(float) };

typedef struct {
    const lc_task *task;
    const lc_attention_op *op;
    const lc_cache_view *view;
    const lc_group *group;
    const lc_page_layout *layout;
    lc_matrix q, k, v, table, bias, out;
    const float *q_norm, *k_norm, *sinks;
    int head_size, gqa_ratio; // gqa_ratio query heads share a KV head
    int width, partial_size;  // in floats: a head padded to whole panels, and a partial
    // Whether each work item writes the new keys and values that it reads, which saves a barrier.
    bool fused_write;
    // Scores that get a cap or a bias are scaled before that, and the others in the exponential.
    float early_scale, scale, cap;
    // The most segments that any sequence has, or 0 if workers do not split a sequence's segments.
    int64_t shared_segments;
    // Scratch. All but shared_partials are this worker's own.
    //   shared_partials   [KV head][segment][token][gqa_ratio][partial_size]
    //   merged, partials  [row of the query block][partial_size]
    //   scores            [QUERY_TILE][SEGMENT]
    float *shared_partials, *queries, *merged, *partials, *scores, *normed, *head_vector;
    char *entry;
} attention;

// The queries of one query run and KV head, with a row for each token and query head.
typedef struct {
    const lc_query_run *run;
    const lc_page_table *pages;
    int head, n_rows;
    size_t offset; // the byte offset of the KV head within a page
    int64_t first[LC_MAX_QUERY_RUN], end[LC_MAX_QUERY_RUN]; // the keys that each token sees
} query_block;

// Fills in `a` and lays out its scratch memory, whose size it returns.
static size_t set_up(attention *a, const lc_task *task) {
    const lc_attention_op *op = &task->node->attention;
    const lc_cache_view *view = lc_view_of_queries(task->run->cache, op);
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
        .sinks = lc_task_operand(task, op->sinks).data,
        .head_size = op->head_size,
        .fused_write = op->q && op->k && view->one_run_each,
        .scale = op->scale,
        .cap = op->cap,
    };
    if (op->q) a->out = lc_task_result(task, 0);
    if (a->cap || a->bias.data) {
        a->early_scale = a->cap ? a->scale / a->cap : a->scale;
        a->scale = 1;
    }
    a->gqa_ratio = a->q.cols / a->layout->n_heads / a->head_size;
    a->width = lc_round_up(a->head_size, LC_PANEL);
    a->partial_size = a->width + PARTIAL_EXTRA;
    const lc_worker *worker = task->worker;
    bool idle_workers = view->n_runs * a->layout->n_heads < worker->count;
    if (view->n_tokens <= (idle_workers ? LC_MAX_QUERY_RUN : FEW_TOKENS) && worker->count > 1) {
        for (int i = 0; i < view->n_runs; i++) {
            int64_t length = lc_group_tokens(a->group, view->runs[i].sequence)->length;
            if (length > SEGMENT)
                a->shared_segments = lc_max(a->shared_segments, lc_ceil_div(length, SEGMENT));
        }
    }

    lc_bump bump = lc_task_scratch(task);
    size_t partial_bytes = a->partial_size * sizeof(float);
    size_t rows = lc_min(view->n_tokens, LC_MAX_QUERY_RUN) * a->gqa_ratio;
    a->shared_partials =
        lc_bump_alloc(&bump, a->shared_segments * view->n_tokens * a->layout->n_heads *
                                 a->gqa_ratio * partial_bytes);
    a->queries = lc_bump_per_worker(
        &bump, worker, rows * lc_round_up(a->head_size, LC_FLOAT_DEPTH) * sizeof(float));
    a->merged = lc_bump_per_worker(&bump, worker, rows * partial_bytes);
    a->partials = lc_bump_per_worker(&bump, worker, rows * partial_bytes);
    a->scores = lc_bump_per_worker(&bump, worker, QUERY_TILE * SEGMENT * sizeof(float));
    a->normed = lc_bump_per_worker(&bump, worker, a->head_size * sizeof(float));
    a->head_vector = lc_bump_per_worker(&bump, worker, a->head_size * sizeof(float));
    a->entry = lc_bump_per_worker(&bump, worker, lc_entry_size(a->layout));
    return bump.used;
}

size_t lc_cpu_attention_scratch(const lc_task *task) {
    attention a;
    return set_up(&a, task);
}

// Writes one head of x to a->head_vector, after its norm and RoPE.
static void read_head(const attention *a, lc_matrix x, const float *norm, int64_t row, int head) {
    const float *values = lc_row(x, row) + head * a->head_size;
    if (norm) a->task->kernels->rms_norm(values, norm, a->head_size, a->op->epsilon, a->normed);
    lc_rope_head(norm ? a->normed : values, a->head_size,
                 a->table.data ? lc_row(a->table, row) : NULL, a->table.cols, a->op->interleaved,
                 a->head_vector);
}

static void encode(const attention *a, const float *x, char *out) {
    if (a->layout->type == LC_F16) a->task->kernels->to_f16(x, a->head_size, (uint16_t *)out);
    else lc_vector_encode(a->layout, x, out);
}

static const lc_range ALL_TOKENS = {0, INT64_MAX};

// Writes to the KV cache one head of those tokens of the run whose indices are in the range.
static void write_cache(const attention *a, const lc_query_run *run, int head, lc_range range) {
    int64_t end = lc_min(run->first_index + run->n_rows, range.end);
    for (int64_t index = lc_max(run->first_index, range.first); index < end; index++) {
        int64_t row = run->first_row + (index - run->first_index);
        read_head(a, a->k, a->k_norm, row, head);
        encode(a, a->head_vector, a->entry);
        encode(a, lc_row(a->v, row) + head * a->head_size, a->entry + lc_entry_size(a->layout) / 2);
        lc_entry_write(a->layout, &run->sequence->parts[a->group->index],
                       lc_head_offset(a->layout, a->op->slot, head), index, a->entry);
    }
}

// Returns a query block's run, and sets its KV head. Blocks go head by head, which reuses a head's
// keys. Short texts have few keys, and go run by run, which reads their rows in order.
static const lc_query_run *run_of_block(const attention *a, int64_t index, int *head) {
    const lc_cache_view *view = a->view;
    bool by_run = view->stage == LC_ENCODER && view->n_tokens <= SEGMENT * view->n_sequences;
    *head = by_run ? index % a->layout->n_heads : index / view->n_runs;
    return &view->runs[by_run ? index / a->layout->n_heads : index % view->n_runs];
}

static void init_block(const attention *a, int64_t index, query_block *block) {
    const lc_query_run *run = block->run = run_of_block(a, index, &block->head);
    block->n_rows = run->n_rows * a->gqa_ratio;
    block->offset = lc_head_offset(a->layout, a->op->slot, block->head);
    block->pages = &run->sequence->parts[a->group->index];
    for (int t = 0; t < run->n_rows; t++) {
        lc_range seen = lc_visible_keys(a->view, a->op, run, t);
        block->first[t] = seen.first;
        block->end[t] = seen.end;
    }
}

// Copies the block's queries to a->queries, as [dimension / LC_FLOAT_DEPTH][row][LC_FLOAT_DEPTH].
static void load_queries(const attention *a, const query_block *block) {
    for (int row = 0; row < block->n_rows; row++) {
        read_head(a, a->q, a->q_norm, block->run->first_row + row / a->gqa_ratio,
                  block->head * a->gqa_ratio + row % a->gqa_ratio);
        for (int d = 0; d < a->head_size; d += LC_FLOAT_DEPTH)
            memcpy(a->queries + d * block->n_rows + row * LC_FLOAT_DEPTH, a->head_vector + d,
                   lc_min(LC_FLOAT_DEPTH, a->head_size - d) * sizeof(float));
    }
}

// Returns the KV head's part of the page that holds token `index`, or of the last page if none
// does.
static const char *head_at(const query_block *block, int64_t index) {
    const lc_page_table *table = block->pages;
    return table->pages[lc_min(index / LC_PAGE, table->n_pages - 1)]->memory.data + block->offset;
}

// Computes the scores of some of the block's rows against one page of keys, while prefetching that
// page's values.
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
                       int64_t base, int64_t first, int64_t end, int n_rows, float *partials) {
    size_t token_bytes = LC_PANEL * lc_element_size(a->layout);
    while (first < end) {
        int64_t in_page = first % LC_PAGE, count = lc_min(end - first, LC_PAGE - in_page);
        const char *head = head_at(block, first), *values = head + lc_values_start(a->layout);
        const float *scales = (const float *)(head + lc_value_scales_start(a->layout));
        const char *next_keys = head_at(block, first + SEGMENT);
        for (int d = 0; d < a->width; d += LC_PANEL)
            a->task->kernels->multiply_floats(&(lc_float_product){
                .type = a->layout->type == LC_Q8_0 ? LC_BYTE_VALUES : a->layout->type,
                .panel = values + (d + in_page) * token_bytes,
                .scales = a->layout->type == LC_Q8_0 ? scales + d + in_page : NULL,
                .prefetch = lc_prefetch_at(next_keys + d * token_bytes, count * token_bytes, 0),
                .depth = count,
                .x = weights + (first - base),
                .n_rows = n_rows,
                .start = {partials + d, a->partial_size},
                .sums = {partials + d, a->partial_size},
            });
        first += count;
    }
}

// Scales, soft-caps and biases one row's scores for `count` keys from `first`.
static void cap_and_bias(const attention *a, const query_block *block, int row, int64_t first,
                         int count, float *scores) {
    for (int i = 0; i < count; i++) scores[i] *= a->early_scale;
    if (a->cap) {
        lc_map_row(a->task->kernels, (lc_mapping){LC_TANH, LC_UNARY}, scores, scores, scores,
                   count);
        for (int i = 0; i < count; i++) scores[i] *= a->cap;
    }
    if (!a->bias.data) return;
    const int32_t *positions = lc_group_tokens(a->group, block->run->sequence)->positions;
    int64_t max_distance = a->bias.rows / 2,
            query_position = positions[block->run->first_index + row / a->gqa_ratio];
    const float *middle =
        lc_row(a->bias, max_distance) + block->head * a->gqa_ratio + row % a->gqa_ratio;
    for (int i = 0; i < count; i++)
        scores[i] += middle[lc_max(-max_distance,
                                   lc_min(positions[first + i] - query_position, max_distance)) *
                            a->bias.cols];
}

// Computes the partials of a tile of the block's rows, over the segment that starts at key `base`.
// A row that sees none of its keys gets a SUM_EXP of 0.
static void attend_tile(const attention *a, const query_block *block, int64_t base, int first_row,
                        int n_rows, float *partials) {
    const lc_kernels *kernels = a->task->kernels;
    int64_t first[QUERY_TILE], end[QUERY_TILE]; // neither falls from one row to the next
    for (int r = 0; r < n_rows; r++) {
        int token = (first_row + r) / a->gqa_ratio;
        first[r] = lc_min(lc_max(block->first[token], base), base + SEGMENT);
        end[r] = lc_min(lc_max(block->end[token], base), base + SEGMENT);
    }
    memset(partials, 0, n_rows * a->partial_size * sizeof(float));
    for (int64_t at = first[0] / LC_PAGE * LC_PAGE; at < end[n_rows - 1]; at += LC_PAGE)
        score_page(a, block, head_at(block, at), first_row, n_rows, a->scores + (at - base));
    for (int r = 0; r < n_rows; r++) {
        if (first[r] == end[r]) continue;
        float *scores = a->scores + r * SEGMENT + (first[r] - base);
        float *stats = partials + r * a->partial_size + a->width;
        if (a->early_scale)
            cap_and_bias(a, block, first_row + r, first[r], end[r] - first[r], scores);
        stats[MAX_SCORE] = kernels->maximum(scores, end[r] - first[r]);
        stats[SUM_EXP] =
            kernels->exponentials(scores, end[r] - first[r], stats[MAX_SCORE], a->scale, scores);
    }

    // The keys that all rows see are taken together, and each row's others by themselves. Giving
    // masked keys a weight of 0 would let an infinity in a later token reach an earlier one.
    int64_t common_first = first[n_rows - 1], common_end = lc_max(end[0], common_first);
    for (int r = 0; r < n_rows; r++)
        if (first[r] < common_first)
            add_values(a, block, a->scores + r * SEGMENT, base, first[r],
                       lc_min(common_first, end[r]), 1, partials + r * a->partial_size);
    add_values(a, block, a->scores, base, common_first, common_end, n_rows, partials);
    for (int r = 0; r < n_rows; r++)
        if (common_end < end[r])
            add_values(a, block, a->scores + r * SEGMENT, base, common_end, end[r], 1,
                       partials + r * a->partial_size);
}

static void attend_segment(const attention *a, const query_block *block, int64_t segment,
                           float *partials) {
    for (int row = 0; row < block->n_rows; row += QUERY_TILE)
        attend_tile(a, block, segment * SEGMENT, row, lc_min(QUERY_TILE, block->n_rows - row),
                    partials + row * a->partial_size);
}

// Merges the partial `next` into `into`, which is one step of the online softmax.
static void merge(const attention *a, float *into, const float *next) {
    float *merged_stats = into + a->width;
    const float *next_stats = next + a->width;
    if (next_stats[SUM_EXP] == 0) return;
    if (merged_stats[SUM_EXP] == 0) {
        memcpy(into, next, a->partial_size * sizeof(float));
        return;
    }
    // Whichever has the larger score keeps a weight of 1.
    bool next_is_larger = next_stats[MAX_SCORE] > merged_stats[MAX_SCORE];
    float correction = a->task->kernels->exponential(
        -fabsf(next_stats[MAX_SCORE] - merged_stats[MAX_SCORE]) * a->scale);
    float merged_weight = next_is_larger ? correction : 1,
          next_weight = next_is_larger ? 1 : correction;
    a->task->kernels->axpby(into, merged_weight, next, next_weight, a->width);
    merged_stats[SUM_EXP] =
        merged_stats[SUM_EXP] * merged_weight + next_stats[SUM_EXP] * next_weight;
    if (next_is_larger) merged_stats[MAX_SCORE] = next_stats[MAX_SCORE];
}

static int64_t first_segment(const query_block *block) { return block->first[0] / SEGMENT; }

static int64_t end_segment(const query_block *block) {
    return lc_ceil_div(block->end[block->run->n_rows - 1], SEGMENT);
}

static float *shared_partials(const attention *a, const query_block *block, int64_t segment) {
    int64_t token =
        (block->head * a->shared_segments + segment) * a->view->n_tokens + block->run->first_row;
    return a->shared_partials + token * a->gqa_ratio * a->partial_size;
}

// Computes the partials of every query block and segment, each as a work item of its own.
static void share_segments(const attention *a, int64_t n_blocks) {
    query_block block;
    for (int64_t item, current = -1;
         lc_task_claim(a->task, n_blocks * a->shared_segments, &item);) {
        int64_t segment = item % a->shared_segments;
        if (current != item / a->shared_segments) {
            init_block(a, current = item / a->shared_segments, &block);
            load_queries(a, &block);
        }
        if (segment < first_segment(&block) || segment >= end_segment(&block)) continue;
        if (a->fused_write)
            write_cache(a, block.run, block.head,
                        (lc_range){segment * SEGMENT, (segment + 1) * SEGMENT});
        attend_segment(a, &block, segment, shared_partials(a, &block, segment));
    }
    lc_barrier(a->task->worker);
}

// Merges a query block's partials, computing them first unless they are shared, and writes its
// output.
static void attend(const attention *a, const query_block *block) {
    if (!a->shared_segments) {
        if (a->fused_write) write_cache(a, block->run, block->head, ALL_TOKENS);
        load_queries(a, block);
    }
    for (int row = 0; row < block->n_rows; row++)
        a->merged[row * a->partial_size + a->width + SUM_EXP] = 0;
    for (int64_t segment = first_segment(block); segment < end_segment(block); segment++) {
        float *partials = a->partials;
        if (a->shared_segments) partials = shared_partials(a, block, segment);
        else attend_segment(a, block, segment, partials);
        for (int row = 0; row < block->n_rows; row++)
            merge(a, a->merged + row * a->partial_size, partials + row * a->partial_size);
    }
    for (int row = 0; row < block->n_rows; row++) {
        const float *merged = a->merged + row * a->partial_size;
        int head = block->head * a->gqa_ratio + row % a->gqa_ratio;
        float *out =
            lc_row(a->out, block->run->first_row + row / a->gqa_ratio) + head * a->head_size;
        float total = merged[a->width + SUM_EXP];
        if (a->sinks)
            total += a->task->kernels->exponential(a->sinks[head] -
                                                   merged[a->width + MAX_SCORE] * a->scale);
        float inverse = 1 / total;
        for (int d = 0; d < a->head_size; d++) out[d] = merged[d] * inverse;
    }
}

void lc_cpu_attention(const lc_task *task) {
    attention a;
    set_up(&a, task);
    int64_t n_blocks = (int64_t)a.view->n_runs * a.layout->n_heads, index;
    if (a.op->k && !a.fused_write) {
        for (int head; lc_task_claim(task, n_blocks, &index);) {
            const lc_query_run *run = run_of_block(&a, index, &head);
            write_cache(&a, run, head, ALL_TOKENS);
        }
        if (!a.op->q) return;
        lc_barrier(task->worker);
    }
    if (a.shared_segments) share_segments(&a, n_blocks);
    while (lc_task_claim(task, n_blocks, &index)) {
        query_block block;
        init_block(&a, index, &block);
        attend(&a, &block);
    }
}

// ---- The pattern ----

// Returns the pattern of one of a block's rows, [n_keys].
static float *pattern_of(const attention *a, const query_block *block, int row) {
    return lc_row(a->out, block->run->first_row + row / a->gqa_ratio) +
           (int64_t)(block->head * a->gqa_ratio + row % a->gqa_ratio) * a->op->n_keys;
}

// Copies to their patterns the scores that a tile of rows has for the page that starts at `base`.
static void keep_scores(const attention *a, const query_block *block, int64_t base, int first_row) {
    int n_rows = lc_min(QUERY_TILE, block->n_rows - first_row);
    score_page(a, block, head_at(block, base), first_row, n_rows, a->scores);
    for (int r = 0; r < n_rows; r++)
        memcpy(pattern_of(a, block, first_row + r) + base, a->scores + r * SEGMENT,
               lc_min(LC_PAGE, a->op->n_keys - base) * sizeof(float));
}

// Turns a row's scores into its weights.
static void normalize_pattern(const attention *a, const query_block *block, int row) {
    const lc_kernels *kernels = a->task->kernels;
    int64_t first = block->first[row / a->gqa_ratio], end = block->end[row / a->gqa_ratio];
    float *pattern = pattern_of(a, block, row), *seen = pattern + first;
    memset(pattern, 0, first * sizeof(float));
    memset(pattern + end, 0, (a->op->n_keys - end) * sizeof(float));
    if (a->early_scale) cap_and_bias(a, block, row, first, end - first, seen);
    float largest = kernels->maximum(seen, end - first);
    float total = kernels->exponentials(seen, end - first, largest, a->scale, seen);
    if (a->sinks)
        total += kernels->exponential(a->sinks[block->head * a->gqa_ratio + row % a->gqa_ratio] -
                                      largest * a->scale);
    for (int64_t i = 0; i < end - first; i++) seen[i] /= total;
}

void lc_cpu_attention_pattern(const lc_task *task) {
    attention a;
    set_up(&a, task);
    for (int64_t index; lc_task_claim(task, (int64_t)a.view->n_runs * a.layout->n_heads, &index);) {
        query_block block;
        init_block(&a, index, &block);
        load_queries(&a, &block);
        int64_t end = block.end[block.run->n_rows - 1];
        for (int64_t base = block.first[0] / LC_PAGE * LC_PAGE; base < end; base += LC_PAGE)
            for (int row = 0; row < block.n_rows; row += QUERY_TILE)
                keep_scores(&a, &block, base, row);
        for (int row = 0; row < block.n_rows; row++) normalize_pattern(&a, &block, row);
    }
}
