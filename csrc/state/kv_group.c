// The life of a KV group's pages: reserving, sharing and freeing them.
#include "state/kv_group.h"

#include <stdlib.h>

enum {
    // A window keeps this many extra tokens, so that rewinding by a few needs no replay.
    REWIND_MARGIN = LC_MAX_DRAFTS + 1,
    // Fresh scratch pages for each batch of short texts would cost a tenth of its time.
    SPARE_SCRATCH_BYTES = 32 << 20,
};

static lc_status reserve(lc_group *group, lc_sequence *sequence, lc_range tokens) {
    lc_page_table *table = &sequence->parts[group->index];
    LC_TRY(lc_pages_extend(table, tokens.end));
    for (int64_t i = tokens.first; i < tokens.end; i++) {
        lc_page **page = &table->pages[i / LC_PAGE];
        LC_TRY(lc_page_make_writable(&group->pool, page));
        (*page)->held |= lc_token_bit(i);
    }
    return LC_OK;
}

static void truncate_part(lc_group *group, lc_sequence *sequence, int64_t length) {
    lc_page_table *table = &sequence->parts[group->index];
    lc_pages_truncate(&group->pool, table, length);
    if (length > 0) return;
    free(table->pages);
    *table = (lc_page_table){0};
}

static lc_status fork_part(lc_group *group, const lc_sequence *from, lc_sequence *to) {
    const lc_page_table *original = &from->parts[group->index];
    lc_page_table *copy = &to->parts[group->index];
    LC_TRY(lc_pages_extend(copy, original->n_pages * LC_PAGE));
    for (int64_t n = 0; n < original->n_pages; n++)
        lc_page_replace(&group->pool, &copy->pages[n], original->pages[n]);
    return LC_OK;
}

static void add_bytes(const lc_group *group, lc_bytes *bytes) {
    const lc_page_pool *pool = &group->pool;
    bytes->host += pool->n_pages * lc_device_part_start(&pool->layout);
    bytes->device += pool->n_pages * lc_device_part_size(&pool->layout);
    bytes->spare += pool->spare_size;
}

static void destroy(lc_group *group) {
    lc_pages_free_spare(&group->pool, 0);
    free(group->frequencies);
    free(group->scratch);
}

// ---- Groups that keep every token, or none ----

static void keep_all(lc_group *group, lc_sequence *sequence, int64_t length) {
    (void)group, (void)sequence, (void)length;
}

static void keep_none(lc_group *group, lc_sequence *sequence, int64_t length) {
    (void)length;
    truncate_part(group, sequence, 0);
}

static int64_t rewind_exactly(lc_group *group, lc_sequence *sequence, int64_t length) {
    truncate_part(group, sequence, length);
    return length;
}

static lc_range lacks_nothing(const lc_group *group, const lc_sequence *sequence,
                              const lc_edit *edit) {
    (void)group, (void)sequence, (void)edit;
    return (lc_range){0};
}

// ---- Windowed groups ----

static const lc_edit NO_EDIT = {.removes = true};

// Returns the first token, among the first `length`, that the next one could see after the edit.
// The last is always included, so that the page on which the sequence continues is kept.
static int64_t window_start(const lc_group *group, const lc_tokens *tokens, int64_t length,
                            const lc_edit *edit) {
    if (length <= 0) return 0;
    int64_t next_position = lc_moved_position(edit, tokens, length - 1) + 1;
    int64_t low = 0, high = length - 1;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (next_position - lc_moved_position(edit, tokens, middle) < group->window) high = middle;
        else low = middle + 1;
    }
    return low;
}

static lc_range needed_to_continue(const lc_group *group, const lc_tokens *tokens, int64_t length) {
    return (lc_range){window_start(group, tokens, length - REWIND_MARGIN, &NO_EDIT), length};
}

lc_kept_tokens lc_kv_kept(const lc_group *group, const lc_sequence *sequence, int64_t length) {
    if (!group->frees_window) return (lc_kept_tokens){{{0, length}}, 1};
    const lc_tokens *tokens = lc_group_tokens(group, sequence);
    lc_kept_tokens kept = {0};
    // Tokens after `length` may have run too, in the same micro-batch.
    int64_t first = lc_min(needed_to_continue(group, tokens, length).first, sequence->keep_from);
    kept.ranges[kept.count++] = (lc_range){first, tokens->length};
    kept.ranges[kept.count++] =
        needed_to_continue(group, tokens, tokens->length - sequence->n_open);
    for (int i = 0; i < sequence->n_checkpoints; i++)
        kept.ranges[kept.count++] = needed_to_continue(group, tokens, sequence->checkpoints[i]);
    return kept;
}

bool lc_kv_keeps_page(const lc_kept_tokens *kept, int64_t number) {
    for (const lc_range *range = kept->ranges; range < kept->ranges + kept->count; range++)
        if (lc_max(range->first, number * LC_PAGE) < lc_min(range->end, (number + 1) * LC_PAGE))
            return true;
    return false;
}

static void keep_window(lc_group *group, lc_sequence *sequence, int64_t length) {
    if (!group->frees_window) return;
    lc_page_table *table = &sequence->parts[group->index];
    lc_kept_tokens kept = lc_kv_kept(group, sequence, length);
    for (int64_t n = 0; n < table->n_pages; n++)
        if (table->pages[n] && !lc_kv_keeps_page(&kept, n))
            lc_page_replace(&group->pool, &table->pages[n], NULL);
}

// Returns the range from the first to the last token that the window at `length` needs and has
// freed.
static lc_range freed_in_window(const lc_group *group, const lc_sequence *sequence, int64_t length,
                                const lc_edit *edit) {
    const lc_page_table *table = &sequence->parts[group->index];
    lc_range freed = {window_start(group, lc_group_tokens(group, sequence), length, edit), length};
    while (freed.first < freed.end && lc_pages_hold(table, freed.first)) freed.first++;
    while (freed.first < freed.end && lc_pages_hold(table, freed.end - 1)) freed.end--;
    return freed;
}

static lc_range lacks_window(const lc_group *group, const lc_sequence *sequence,
                             const lc_edit *edit) {
    int64_t length = lc_group_tokens(group, sequence)->length;
    if (!edit->removes) return freed_in_window(group, sequence, length, edit);
    // The tokens after a gap keep their positions, so none enters the window.
    if (edit->tokens.end < length) return (lc_range){0};
    return freed_in_window(group, sequence, edit->tokens.first, edit);
}

static int64_t rewind_window(lc_group *group, lc_sequence *sequence, int64_t length) {
    for (;;) {
        lc_range freed = freed_in_window(group, sequence, length, &NO_EDIT);
        if (freed.first >= freed.end) return rewind_exactly(group, sequence, length);
        length = freed.end;
        while (length > 0 && !lc_pages_hold(&sequence->parts[group->index], length - 1)) length--;
    }
}

// ---- The kinds ----

#define IN_PAGES                                                                                   \
    .reserve = reserve, .abort = truncate_part, .fork = fork_part, .save = lc_kv_save,             \
    .load = lc_kv_load, .add_bytes = add_bytes, .restore = lc_kv_restore,                          \
    .prepare_edit = lc_kv_prepare_edit, .apply_edit = lc_kv_apply_edit, .defrag = lc_kv_defrag,    \
    .destroy = destroy
#define UNWINDOWED IN_PAGES, .rewind = rewind_exactly, .lacks = lacks_nothing

static const lc_group_api APIS[] = {
    [LC_GROUP_PAGED] = {LC_DECODER, .lasts = true, .commit = keep_all, UNWINDOWED},
    [LC_GROUP_WINDOWED] = {LC_DECODER, .lasts = true, .commit = keep_window,
                           .rewind = rewind_window, .lacks = lacks_window, IN_PAGES},
    [LC_GROUP_ENCODER_OUTPUT] = {LC_ENCODER, .lasts = true, .commit = keep_all, UNWINDOWED},
    [LC_GROUP_SCRATCH] = {LC_ENCODER, .lasts = false, .commit = keep_none, UNWINDOWED},
};

static bool within(int64_t value, int64_t least, int64_t most) {
    return value >= least && value <= most;
}

static lc_status check_params(const lc_group_params *params, const lc_backend *device) {
    if (params->type != LC_F32 && params->type != LC_F16 && params->type != LC_Q8_0)
        return lc_fail(LC_UNSUPPORTED, "the cache cannot be of type %d", params->type);
    if (!within(params->kind, 0, LC_COUNT(APIS) - 1) ||
        !within(params->n_slots, 1, LC_MAX_LAYERS) || !within(params->n_heads, 1, LC_MAX_HEADS) ||
        !within(params->head_size, 1, LC_MAX_HEAD_SIZE) ||
        !within(params->n_pairs, 0, params->head_size / 2) ||
        (params->kind == LC_GROUP_WINDOWED ? params->window < 1 : params->window != 0))
        return lc_fail(LC_BAD_ARGUMENT, "a size of a state group is out of range");
    if (!within(params->n_host_slots, device ? 0 : params->n_slots, params->n_slots))
        return lc_fail(LC_BAD_ARGUMENT, "so many layers cannot be on the device");
    return LC_OK;
}

lc_status lc_kv_init(lc_group *group, int index, const lc_group_params *params, lc_backend *device,
                     bool swa_full) {
    LC_TRY(check_params(params, device));
    lc_page_layout layout = {params->type, params->n_slots, params->n_heads, params->head_size,
                             params->n_host_slots};
    *group = (lc_group){
        .api = &APIS[params->kind],
        .index = index,
        .kind = params->kind,
        .pool = {.layout = layout,
                 .device = params->n_host_slots < params->n_slots ? device : NULL,
                 .slab = {.piece_size = lc_page_size(&layout)},
                 .spare_limit = params->kind == LC_GROUP_SCRATCH ? SPARE_SCRATCH_BYTES : 0},
        .window = params->window,
        .frees_window = params->window && !swa_full,
        .frequencies = lc_allocate(params->n_pairs, sizeof(float)),
        .n_pairs = params->n_pairs,
        .interleaved = params->interleaved,
    };
    group->scratch = lc_allocate(1, lc_kv_scratch_size(group));
    if (!group->frequencies || !group->scratch) {
        destroy(group);
        return lc_fail_memory();
    }
    for (int i = 0; i < params->n_pairs; i++) group->frequencies[i] = params->frequencies[i];
    return LC_OK;
}
