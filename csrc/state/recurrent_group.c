// The life of recurrent state's snapshots: reserving, sharing and freeing them.
#include "state/recurrent_group.h"

#include <stdlib.h>

static lc_page *latest(const lc_page_table *table) {
    return table->n_pages ? table->pages[table->n_pages - 1] : NULL;
}

// Returns how many of the table's snapshots are of at most `length` tokens.
static int64_t count_up_to(const lc_page_table *table, int64_t length) {
    int64_t count = table->n_pages;
    while (count > 0 && table->pages[count - 1]->length > length) count--;
    return count;
}

// Returns the greatest length, up to `length`, that has a snapshot. No tokens need none.
static int64_t length_reached(const lc_page_table *table, int64_t length) {
    int64_t count = count_up_to(table, length);
    return count ? table->pages[count - 1]->length : 0;
}

lc_status lc_snapshots_append(lc_group *group, lc_page_table *table, lc_page *snapshot) {
    LC_TRY(lc_grow(&table->pages, &table->capacity, table->n_pages + 1, sizeof(lc_page *)));
    lc_page **added = &table->pages[table->n_pages];
    *added = NULL;
    if (snapshot) lc_page_replace(&group->pool, added, snapshot);
    else LC_TRY(lc_page_make_writable(&group->pool, added));
    table->n_pages++;
    return LC_OK;
}

static void remove_snapshot(lc_group *group, lc_page_table *table, int64_t index) {
    lc_page_pool *pool = &group->pool;
    // Each step replaces a snapshot for each sequence, and memory that is fresh from the system
    // would cost more than the arithmetic. So up to as many are kept spare as are in use, and more
    // for drafts.
    pool->spare_limit = SIZE_MAX;
    lc_page_replace(pool, &table->pages[index], NULL);
    lc_pages_free_spare(pool, (pool->n_pages + group->most_drafts) * pool->slab.piece_size);
    memmove(table->pages + index, table->pages + index + 1,
            (--table->n_pages - index) * sizeof(lc_page *));
}

// Tells whether the sequence may be cut at this length: at a checkpoint, or before a draft.
static bool may_be_cut(const lc_sequence *sequence, int64_t length) {
    int64_t n_after = sequence->tokens[LC_DECODER].length - length;
    if (n_after > 0 && n_after <= sequence->n_drafts) return true;
    for (int i = 0; i < sequence->n_checkpoints; i++)
        if (sequence->checkpoints[i] == length) return true;
    return false;
}

// Sees that the coming micro-batch writes a snapshot of this length.
static lc_status reserve_snapshot(lc_group *group, lc_sequence *sequence, int64_t length) {
    lc_page_table *table = &sequence->parts[group->index];
    const lc_page *last = latest(table);
    if (!last || !last->unwritten || may_be_cut(sequence, last->length))
        LC_TRY(lc_snapshots_append(group, table, NULL));
    latest(table)->length = length;
    latest(table)->unwritten = true;
    return LC_OK;
}

static lc_status reserve(lc_group *group, lc_sequence *sequence, lc_range tokens) {
    group->most_drafts = lc_max(group->most_drafts, sequence->n_drafts);
    for (int64_t length = tokens.first + 1; length < tokens.end; length++)
        if (may_be_cut(sequence, length)) LC_TRY(reserve_snapshot(group, sequence, length));
    return reserve_snapshot(group, sequence, tokens.end);
}

static void commit(lc_group *group, lc_sequence *sequence, int64_t length) {
    (void)length;
    lc_page_table *table = &sequence->parts[group->index];
    int64_t step_start = sequence->tokens[LC_DECODER].length - sequence->n_open;
    for (int64_t i = table->n_pages - 1; i >= 0; i--) {
        lc_page *snapshot = table->pages[i];
        snapshot->unwritten = false;
        if (i < table->n_pages - 1 && snapshot->length != step_start &&
            !may_be_cut(sequence, snapshot->length))
            remove_snapshot(group, table, i);
    }
}

static void truncate_part(lc_group *group, lc_sequence *sequence, int64_t length) {
    lc_page_table *table = &sequence->parts[group->index];
    for (int64_t kept = count_up_to(table, length); table->n_pages > kept;)
        remove_snapshot(group, table, table->n_pages - 1);
    if (length > 0) return;
    free(table->pages);
    *table = (lc_page_table){0};
}

static lc_status fork_part(lc_group *group, const lc_sequence *from, lc_sequence *to) {
    const lc_page_table *original = &from->parts[group->index];
    for (int64_t i = 0; i < original->n_pages; i++)
        LC_TRY(lc_snapshots_append(group, &to->parts[group->index], original->pages[i]));
    return LC_OK;
}

static int64_t rewind_to_snapshot(lc_group *group, lc_sequence *sequence, int64_t length) {
    length = length_reached(&sequence->parts[group->index], length);
    truncate_part(group, sequence, length);
    return length;
}

static void add_bytes(const lc_group *group, lc_bytes *bytes) {
    size_t in_use = group->pool.n_pages * group->pool.slab.piece_size;
    bytes->host += in_use + group->pool.spare_size;
    bytes->recurrent += in_use;
}

// ---- Edits ----

static lc_status check_edit(const lc_group *group, const lc_sequence *sequence,
                            const lc_edit *edit) {
    if (edit->removes && edit->tokens.end == lc_group_tokens(group, sequence)->length) return LC_OK;
    return lc_fail(LC_UNSUPPORTED,
                   "recurrent layers sum up all the tokens so far, so a sequence "
                   "can only lose its end: no token can move, or go from before it");
}

static lc_range lacks(const lc_group *group, const lc_sequence *sequence, const lc_edit *edit) {
    int64_t length = edit->tokens.first;
    return (lc_range){length_reached(&sequence->parts[group->index], length), length};
}

static lc_status restore(lc_group *group, lc_sequence *sequence, const lc_sequence *replayed) {
    lc_page_table *table = &sequence->parts[group->index];
    lc_page *snapshot = latest(&replayed->parts[group->index]);
    if (length_reached(table, snapshot->length) == snapshot->length) return LC_OK;
    int64_t index = count_up_to(table, snapshot->length);
    LC_TRY(lc_snapshots_append(group, table, snapshot));
    memmove(table->pages + index + 1, table->pages + index,
            (table->n_pages - 1 - index) * sizeof(lc_page *));
    table->pages[index] = snapshot;
    return LC_OK;
}

static lc_status apply_edit(lc_group *group, lc_sequence *sequence, const lc_edit *edit) {
    truncate_part(group, sequence, edit->tokens.first);
    return LC_OK;
}

static void destroy(lc_group *group) { lc_pages_free_spare(&group->pool, 0); }

static lc_status defrag(lc_group *group, lc_sequence *first) {
    (void)first;
    group->most_drafts = 0;
    lc_pages_free_spare(&group->pool, 0);
    return LC_OK;
}

static const lc_group_api API = {
    .stage = LC_DECODER,
    .lasts = true,
    .reserve = reserve,
    .commit = commit,
    .abort = truncate_part,
    .fork = fork_part,
    .rewind = rewind_to_snapshot,
    .save = lc_recurrent_save,
    .load = lc_recurrent_load,
    .add_bytes = add_bytes,
    .check_edit = check_edit,
    .lacks = lacks,
    .restore = restore,
    .apply_edit = apply_edit,
    .defrag = defrag,
    .destroy = destroy,
};

lc_status lc_recurrent_init(lc_group *group, int index, const lc_group_params *params) {
    if (params->type != LC_F32 || params->n_slots < 1 || params->n_slots > LC_MAX_LAYERS ||
        params->n_host_slots != params->n_slots || params->slot_size < 1 ||
        params->slot_size > LC_MAX_DIMENSION)
        return lc_fail(LC_BAD_ARGUMENT, "a size of the recurrent state is out of range");
    int64_t stride = lc_round_up(params->slot_size, LC_ALIGNMENT / sizeof(float));
    *group = (lc_group){
        .api = &API,
        .index = index,
        .kind = LC_GROUP_RECURRENT,
        .pool = {.layout = {LC_F32, params->n_slots, .n_host_slots = params->n_slots},
                 .slab = {.piece_size = params->n_slots * stride * sizeof(float)}},
        .slot_size = params->slot_size,
        .slot_stride = stride,
    };
    return LC_OK;
}
