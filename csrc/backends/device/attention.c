// Attention over the paged cache.
//
// What changes from one token to the next is in tables, whose sizes are rounded up to powers of
// two. So most steps have the launches of the step before, and its submission is used again.
#include "backends/device/translation.h"
#include "memory/cache.h"

enum {
    WANTED_GROUPS = 512, // long sequences are split until there are so many
    MOST_SPLITS = 64,
    LEAST_TILED_ROWS = 24,
    MOST_TILED_HEAD = 128,
};

typedef struct {
    lc_translation *t;
    const lc_cache_view *view;
    const lc_cache_layout *layout;
    bool of_source, biased;
    int group;
} attention;

// Consecutive stretches of one sequence.
typedef struct {
    const lc_stretch *first, *end;
    const lc_sequence *keys;
    int64_t n_tokens;
} piece;

static bool next_piece(const attention *a, piece *p) {
    const lc_stretch *all_end = a->view->stretches + a->view->n_stretches;
    p->first = p->end = p->end ? p->end : a->view->stretches;
    if (p->first == all_end) return false;
    p->keys = a->of_source ? p->first->source : p->first->sequence;
    for (p->n_tokens = 0; p->end < all_end && p->end->sequence == p->first->sequence; p->end++)
        p->n_tokens += p->end->n_rows;
    return true;
}

static int64_t power_of_two(int64_t least) {
    int64_t power = 1;
    while (power < least) power *= 2;
    return power;
}

// Writes the tables if `out` is set. Returns their size, and leaves the offset of the tiles.
static size_t lay_out(const attention *a, lc_key_tables *tables, char *out) {
    int64_t tile_rows = tables->tiled ? LC_QUERY_TILE : LC_QUERY_ROWS;
    tables->tiles = a->view->n_tokens * 4 * sizeof(uint32_t);
    tables->n_tiles = 0;
    for (piece p = {0}; next_piece(a, &p);)
        for (int64_t row = 0; row < p.n_tokens * a->group; row += tile_rows, tables->n_tiles++) {
            uint32_t tile[2] = {p.first->first_row * a->group + row,
                                lc_min(tile_rows, p.n_tokens * a->group - row)};
            if (out) memcpy(out + tables->tiles + tables->n_tiles * sizeof tile, tile, sizeof tile);
        }
    size_t at = tables->tiles + tables->n_tiles * 2 * sizeof(uint32_t);
    for (piece p = {0}; next_piece(a, &p); at += p.keys->n_pages * sizeof(uint64_t)) {
        if (a->biased) at += lc_round_up(p.keys->length, 2) * sizeof(int32_t);
        for (int64_t i = 0; out && a->biased && i < p.keys->length; i++)
            ((int32_t *)(out + at))[-1 - i] = p.keys->positions[i];
        for (int64_t i = 0; out && i < p.keys->n_pages; i++)
            ((uint64_t *)(out + at))[i] = (uint64_t)p.keys->pages[i]->device_part;
        for (const lc_stretch *stretch = p.first; stretch < p.end; stretch++)
            for (int i = 0; i < stretch->n_rows; i++) {
                lc_keys seen = lc_keys_seen(a->view, a->t->node, stretch, i);
                uint32_t place[4] = {at, stretch->first_index + i, seen.first, seen.end};
                if (out) memcpy(out + (stretch->first_row + i) * sizeof place, place, sizeof place);
                tables->longest = lc_max(tables->longest, seen.end - seen.first);
            }
    }
    return at;
}

static bool see_alike(const lc_run *run, const lc_node *a, const lc_node *b) {
    return a->op == b->op &&
           a->call.params[LC_ATTENTION_WINDOW] == b->call.params[LC_ATTENTION_WINDOW] &&
           a->call.operands[LC_ATTENTION_BIAS] == b->call.operands[LC_ATTENTION_BIAS] &&
           lc_operand(run, a, LC_ATTENTION_Q).cols == lc_operand(run, b, LC_ATTENTION_Q).cols;
}

static lc_status find_tables(const attention *a, const lc_key_tables **result) {
    lc_translation *t = a->t;
    for (int i = 0; i < lc_min(t->n_tables, LC_COUNT(t->tables)); i++)
        if (see_alike(t->run, (*result = &t->tables[i])->node, t->node)) return LC_OK;
    int64_t n_pieces = 0;
    for (piece p = {0}; next_piece(a, &p);) n_pieces++;
    lc_key_tables *tables = &t->tables[t->n_tables++ % LC_COUNT(t->tables)];
    *tables = (lc_key_tables){
        t->node, .tiled = a->layout->type != LC_F32 && a->layout->head_size <= MOST_TILED_HEAD &&
                          a->view->n_tokens >= LEAST_TILED_ROWS &&
                          (int64_t)a->view->n_tokens * a->group >= LEAST_TILED_ROWS * n_pieces};
    size_t size = power_of_two(lc_max(lay_out(a, tables, NULL), 1024));
    if (size > UINT32_MAX) return lc_fail(LC_UNSUPPORTED, "the batch is too large for the device");
    tables->places = lc_take_scratch(t, size);
    t->scratch_kept = t->scratch_used;
    void *staged;
    LC_TRY(lc_upload(t, tables->places, size, &staged));
    if (staged) lay_out(a, tables, staged);
    tables->tiles += tables->places;
    *result = tables;
    return LC_OK;
}

static lc_status attend(const attention *a, const lc_key_tables *tables,
                        struct lc_attention_arguments arguments) {
    int64_t n_groups = tables->n_tiles * arguments.n_heads;
    if (tables->tiled)
        return LC_LAUNCH(a->t, attend_tiles, a->layout->type, arguments.head_size <= 64 ? 64 : 128,
                         n_groups, arguments);
    int64_t n_splits = lc_min(power_of_two(lc_ceil_div(tables->longest, LC_KEY_CHUNK)),
                              lc_min(MOST_SPLITS, lc_ceil_div(WANTED_GROUPS, n_groups)));
    int64_t n_queries = (int64_t)arguments.n_tokens * arguments.n_heads * a->group;
    arguments.n_splits = n_splits;
    if (n_splits > 1)
        arguments.summaries =
            lc_take_scratch(a->t, n_queries * n_splits * (arguments.head_size + 2) * sizeof(float));
    LC_TRY(LC_LAUNCH(a->t, attend_rows, a->layout->type, 0, n_groups * n_splits, arguments));
    return n_splits > 1 ? LC_LAUNCH(a->t, merge, 0, 0, n_queries, arguments) : LC_OK;
}

lc_status lc_translate_attention(lc_translation *t) {
    const double *params = t->node->call.params;
    lc_matrix q = lc_source_of(t, LC_ATTENTION_Q), table = lc_source_of(t, LC_ATTENTION_TABLE),
              bias = lc_source_of(t, LC_ATTENTION_BIAS);
    attention a = {t, t->run->cache, .of_source = lc_op_is_of_source(t->node->op),
                   .biased = bias.data};
    const lc_cache_layout *layout = a.layout = a.of_source ? a.view->source_layout : a.view->layout;
    if (layout->head_size > (int)LC_DEVICE_MAX_HEAD || lc_device_part_size(layout) > UINT32_MAX)
        return lc_fail(LC_UNSUPPORTED,
                       "a device takes heads of up to %u dimensions, and 128 MB of cache a token",
                       LC_DEVICE_MAX_HEAD);
    a.group = q.cols / layout->n_heads / layout->head_size;
    const lc_key_tables *tables = NULL;
    LC_TRY(find_tables(&a, &tables));
    struct lc_attention_arguments arguments = {
        .n_tokens = a.view->n_tokens,
        .result = q.data ? lc_address(lc_target_of(t, 0)) : 0,
        .q = lc_address(q),
        .k = lc_address(lc_source_of(t, LC_ATTENTION_K)),
        .v = lc_address(lc_source_of(t, LC_ATTENTION_V)),
        .table = lc_address(table),
        .bias = lc_address(bias),
        .places = tables->places,
        .tiles = tables->tiles,
        .layer_offset = lc_head_offset(layout, lc_cache_layer(a.view, t->node), 0) -
                        lc_device_part_start(layout),
        .head_bytes = lc_head_size(layout),
        .head_size = layout->head_size,
        .n_heads = layout->n_heads,
        .group = a.group,
        .table_cols = table.cols,
        .interleaved = params[LC_ATTENTION_INTERLEAVED] != 0,
        .bias_reach = bias.rows / 2,
        .n_tiles = tables->n_tiles,
        .scale = params[LC_ATTENTION_SCALE],
        .cap = params[LC_ATTENTION_CAP],
    };
    int64_t heads_each = LC_GROUP_SIZE / lc_round_up(layout->head_size, LC_PANEL);
    if (arguments.k)
        LC_TRY(LC_LAUNCH(t, store, layout->type, 0,
                         lc_ceil_div((int64_t)arguments.n_tokens * layout->n_heads, heads_each),
                         arguments));
    return q.data ? attend(&a, tables, arguments) : LC_OK;
}
