// Launches attention over the paged KV cache.
//
// What changes from one token to the next is in tables, whose sizes are rounded up to powers of
// two. So most steps have the launches of the step before, and its submission is used again.
#include "backends/device/translation.h"
#include "state/view.h"

enum {
    TARGET_GROUPS = 512, // long sequences' keys are split until there are this many workgroups
    MAX_KV_SPLITS = 64,
    MIN_TILED_ROWS = 24,
    MAX_TILED_HEAD = 128,
};

typedef struct {
    lc_translation *t;
    const lc_cache_view *view;
    const lc_page_layout *layout;
    const lc_attention_op *op;
    const lc_group *group;
    int gqa_ratio; // the query heads that share a KV head
} attention;

// Consecutive query runs that belong to one sequence.
typedef struct {
    const lc_query_run *first, *end;
    const lc_tokens *keys;
    const lc_page_table *table;
    int64_t n_tokens;
} sequence_rows;

// Advances `p`, which starts zeroed, to the next sequence's runs. Returns false after the last.
static bool next_sequence(const attention *a, sequence_rows *p) {
    const lc_query_run *all_end = a->view->runs + a->view->n_runs;
    p->first = p->end = p->end ? p->end : a->view->runs;
    if (p->first == all_end) return false;
    p->keys = lc_group_tokens(a->group, p->first->sequence);
    p->table = &p->first->sequence->parts[a->group->index];
    for (p->n_tokens = 0; p->end < all_end && p->end->sequence == p->first->sequence; p->end++)
        p->n_tokens += p->end->n_rows;
    return true;
}

static int64_t power_of_two(int64_t least) {
    int64_t power = 1;
    while (power < least) power *= 2;
    return power;
}

// Returns a page's address on the device. Kernels may read the keys just before a window and then
// mask them, so a freed page gets the address of the last one.
static uint64_t page_address(const lc_page_table *table, int64_t number) {
    return (uint64_t)table->pages[table->pages[number] ? number : table->n_pages - 1]->device_part;
}

// Lays out the tables that lc_attention_arguments describes, and writes them if `out` is set.
// Returns their size, and leaves the offset of the tiles in tables->tiles.
static size_t lay_out(const attention *a, lc_attention_tables *tables, char *out) {
    int64_t tile_rows = tables->tiled ? LC_QUERY_TILE : LC_QUERY_ROWS;
    tables->tiles = a->view->n_tokens * 4 * sizeof(uint32_t);
    tables->n_tiles = 0;
    for (sequence_rows p = {0}; next_sequence(a, &p);)
        for (int64_t row = 0; row < p.n_tokens * a->gqa_ratio;
             row += tile_rows, tables->n_tiles++) {
            uint32_t tile[2] = {p.first->first_row * a->gqa_ratio + row,
                                lc_min(tile_rows, p.n_tokens * a->gqa_ratio - row)};
            if (out) memcpy(out + tables->tiles + tables->n_tiles * sizeof tile, tile, sizeof tile);
        }
    size_t at = tables->tiles + tables->n_tiles * 2 * sizeof(uint32_t);
    for (sequence_rows p = {0}; next_sequence(a, &p); at += p.table->n_pages * sizeof(uint64_t)) {
        if (a->op->bias) at += lc_round_up(p.keys->length, 2) * sizeof(int32_t);
        for (int64_t i = 0; out && a->op->bias && i < p.keys->length; i++)
            ((int32_t *)(out + at))[-1 - i] = p.keys->positions[i];
        for (int64_t i = 0; out && i < p.table->n_pages; i++)
            ((uint64_t *)(out + at))[i] = page_address(p.table, i);
        for (const lc_query_run *run = p.first; run < p.end; run++)
            for (int i = 0; i < run->n_rows; i++) {
                lc_range seen = lc_visible_keys(a->view, a->op, run, i);
                uint32_t token_info[4] = {at, run->first_index + i, seen.first, seen.end};
                if (out)
                    memcpy(out + (run->first_row + i) * sizeof token_info, token_info,
                           sizeof token_info);
                tables->longest = lc_max(tables->longest, seen.end - seen.first);
            }
    }
    return at;
}

static bool can_share_tables(const lc_run *run, const lc_attention_op *a,
                             const lc_attention_op *b) {
    return a->group == b->group && a->window == b->window && a->bias == b->bias &&
           lc_value_matrix(run, a->q).cols == lc_value_matrix(run, b->q).cols;
}

// Finds the tables of an earlier node that sees the same keys, or else makes and uploads them.
static lc_status find_tables(const attention *a, const lc_attention_tables **result) {
    lc_translation *t = a->t;
    for (int i = 0; i < lc_min(t->n_tables, LC_COUNT(t->tables)); i++)
        if (can_share_tables(t->run, (*result = &t->tables[i])->op, a->op)) return LC_OK;
    int64_t n_sequences = 0;
    for (sequence_rows p = {0}; next_sequence(a, &p);) n_sequences++;
    lc_attention_tables *tables = &t->tables[t->n_tables++ % LC_COUNT(t->tables)];
    *tables = (lc_attention_tables){
        a->op, .tiled = a->layout->type != LC_F32 && a->layout->head_size <= MAX_TILED_HEAD &&
                        a->view->n_tokens >= MIN_TILED_ROWS &&
                        (int64_t)a->view->n_tokens * a->gqa_ratio >= MIN_TILED_ROWS * n_sequences};
    size_t size = power_of_two(lc_max(lay_out(a, tables, NULL), 1024));
    if (size > UINT32_MAX) return lc_fail(LC_UNSUPPORTED, "the batch is too large for the device");
    tables->token_table = lc_take_scratch(t, size);
    t->scratch_kept = t->scratch_used;
    void *staged;
    LC_TRY(lc_upload(t, tables->token_table, size, &staged));
    if (staged) lay_out(a, tables, staged);
    tables->tiles += tables->token_table;
    *result = tables;
    return LC_OK;
}

static lc_status attend(const attention *a, const lc_attention_tables *tables,
                        struct lc_attention_arguments arguments) {
    int64_t n_groups = tables->n_tiles * arguments.n_heads;
    if (tables->tiled)
        return LC_LAUNCH(a->t, attend_tiles, a->layout->type, arguments.head_size <= 64 ? 64 : 128,
                         n_groups, arguments);
    int64_t n_kv_splits = lc_min(power_of_two(lc_ceil_div(tables->longest, LC_KEY_CHUNK)),
                                 lc_min(MAX_KV_SPLITS, lc_ceil_div(TARGET_GROUPS, n_groups)));
    int64_t n_queries = (int64_t)arguments.n_tokens * arguments.n_heads * a->gqa_ratio;
    arguments.n_kv_splits = n_kv_splits;
    if (n_kv_splits > 1)
        arguments.partials = lc_take_scratch(a->t, n_queries * n_kv_splits *
                                                       (arguments.head_size + 2) * sizeof(float));
    LC_TRY(LC_LAUNCH(a->t, attend_rows, a->layout->type, 0, n_groups * n_kv_splits, arguments));
    return n_kv_splits > 1 ? LC_LAUNCH(a->t, merge, 0, 0, n_queries, arguments) : LC_OK;
}

lc_status lc_translate_attention(lc_translation *t) {
    const lc_attention_op *op = &t->node->attention;
    if (op->sinks || op->wanted)
        return lc_fail(LC_UNSUPPORTED, "a device's attention has no sinks, and takes every token");
    const lc_group *group = &t->run->cache->groups[op->group];
    const lc_page_layout *layout = &group->pool.layout;
    lc_matrix q = lc_device_operand(t, op->q), k = lc_device_operand(t, op->k);
    lc_matrix table = lc_device_operand(t, op->table), bias = lc_device_operand(t, op->bias);
    attention a = {t, t->run->cache, layout, .op = op, .group = group};
    if (layout->head_size > (int)LC_DEVICE_MAX_HEAD || lc_device_part_size(layout) > UINT32_MAX)
        return lc_fail(LC_UNSUPPORTED,
                       "a device takes heads of up to %u dimensions, and 128 MB of cache a token",
                       LC_DEVICE_MAX_HEAD);
    a.gqa_ratio = q.cols / layout->n_heads / layout->head_size;
    const lc_attention_tables *tables = NULL;
    LC_TRY(find_tables(&a, &tables));
    LC_TRY(lc_launch_rms_norm(t, &q, op->q_norm, op->epsilon));
    LC_TRY(lc_launch_rms_norm(t, &k, op->k_norm, op->epsilon));
    struct lc_attention_arguments arguments = {
        .n_tokens = a.view->n_tokens,
        .result = q.data ? lc_address(lc_device_result(t, 0)) : 0,
        .q = lc_address(q),
        .k = lc_address(k),
        .v = lc_address(lc_device_operand(t, op->v)),
        .table = lc_address(table),
        .bias = lc_address(bias),
        .token_table = tables->token_table,
        .tiles = tables->tiles,
        .slot_offset = lc_head_offset(layout, op->slot, 0) - lc_device_part_start(layout),
        .head_bytes = lc_head_bytes(layout),
        .head_size = layout->head_size,
        .n_heads = layout->n_heads,
        .gqa_ratio = a.gqa_ratio,
        .table_cols = table.cols,
        .interleaved = op->interleaved,
        .max_distance = bias.rows / 2,
        .n_tiles = tables->n_tiles,
        .scale = op->scale,
        .cap = op->cap,
    };
    int64_t heads_each = LC_GROUP_SIZE / lc_round_up(layout->head_size, LC_PANEL);
    if (arguments.k)
        LC_TRY(LC_LAUNCH(t, store, layout->type, 0,
                         lc_ceil_div((int64_t)arguments.n_tokens * layout->n_heads, heads_each),
                         arguments));
    return q.data ? attend(&a, tables, arguments) : LC_OK;
}
