// Editing the KV cache: closing a gap, rotating keys to new positions, refilling a sliding window,
// and sharing pages again.
#include <stdlib.h>

#include "base/numbers.h"
#include "state/kv_group.h"

// The group's scratch memory.
typedef struct {
    float *tables, *key, *rotated; // `tables` is [LC_PAGE][2 * n_pairs], a RoPE row for each token
    char *entry;
} workspace;

static workspace lay_out(const lc_group *group, lc_bump *bump) {
    const lc_page_layout *layout = &group->pool.layout;
    workspace w;
    w.tables = lc_bump_alloc(bump, LC_PAGE * 2 * group->n_pairs * sizeof(float));
    w.key = lc_bump_alloc(bump, layout->head_size * sizeof(float));
    w.rotated = lc_bump_alloc(bump, layout->head_size * sizeof(float));
    w.entry = lc_bump_alloc(bump, lc_entry_size(layout));
    return w;
}

size_t lc_kv_scratch_size(const lc_group *group) {
    lc_bump bump = {0};
    lay_out(group, &bump);
    return bump.used;
}

static workspace workspace_of(const lc_group *group) {
    return lay_out(group, &(lc_bump){group->scratch, 0});
}

// ---- Copying tokens ----

// Makes writable each page that copy_tokens will change.
static lc_status prepare_copy(lc_group *group, const lc_page_table *from, lc_range tokens,
                              lc_page_table *to, int64_t shift) {
    for (int64_t i = tokens.first; i < tokens.end; i++)
        if (lc_pages_hold(from, i) || lc_pages_hold(to, i + shift))
            LC_TRY(lc_page_make_writable(&group->pool, &to->pages[(i + shift) / LC_PAGE]));
    return LC_OK;
}

// Copies each token i of `from` to token i + shift of `to`, along with whether it is held. Within
// one table, `shift` must not be positive.
static lc_status copy_tokens(lc_group *group, const lc_page_table *from, lc_range tokens,
                             lc_page_table *to, int64_t shift) {
    const lc_page_layout *layout = &group->pool.layout;
    lc_range targets = {tokens.first + shift, tokens.end + shift};
    LC_TRY(lc_pages_download(&group->pool, from, tokens));
    LC_TRY(lc_pages_download(&group->pool, to, targets));
    char *entry = workspace_of(group).entry;
    for (size_t offset = 0; offset < lc_page_size(layout); offset += lc_head_bytes(layout))
        for (int64_t i = tokens.first; i < tokens.end; i++) {
            if (!lc_pages_hold(from, i)) continue;
            lc_entry_read(layout, from, offset, i, entry);
            lc_entry_write(layout, to, offset, i + shift, entry);
        }
    for (int64_t i = tokens.first; i < tokens.end; i++)
        if (lc_pages_hold(from, i) != lc_pages_hold(to, i + shift))
            to->pages[(i + shift) / LC_PAGE]->held ^= lc_token_bit(i + shift);
    LC_TRY(lc_pages_end_download(&group->pool, to, targets, true));
    return lc_pages_end_download(&group->pool, from, tokens, false);
}

lc_status lc_kv_restore(lc_group *group, lc_sequence *sequence, const lc_sequence *replayed) {
    const lc_page_table *from = &replayed->parts[group->index];
    lc_page_table *to = &sequence->parts[group->index];
    int64_t length = lc_group_tokens(group, replayed)->length;
    for (lc_range run = {0}; run.first < length; run.first = ++run.end) {
        while (run.end < length && lc_pages_hold(from, run.end) && !lc_pages_hold(to, run.end))
            run.end++;
        if (run.first == run.end) continue;
        LC_TRY(prepare_copy(group, from, run, to, 0));
        LC_TRY(copy_tokens(group, from, run, to, 0));
    }
    return LC_OK;
}

// ---- Rotating keys ----

// Fills the RoPE row that moves a key from one position to another. Each of the two angles is
// rounded to a float, as decoding rounds it.
static void fill_rope_table(const lc_group *group, int32_t from, int32_t to, float *table) {
    for (int i = 0; i < group->n_pairs; i++) {
        float before = (float)from * group->frequencies[i];
        float after = (float)to * group->frequencies[i];
        double sine, cosine;
        lc_sincos((double)after - before, &sine, &cosine);
        table[i] = cosine;
        table[group->n_pairs + i] = sine;
    }
}

// Rotates the keys of at most LC_PAGE tokens to their new positions.
static void rotate_some(const lc_group *group, const lc_sequence *sequence, const lc_edit *edit,
                        lc_range some) {
    const lc_page_layout *layout = &group->pool.layout;
    const lc_page_table *table = &sequence->parts[group->index];
    const lc_tokens *tokens = lc_group_tokens(group, sequence);
    workspace w = workspace_of(group);
    int width = 2 * group->n_pairs;
    for (int64_t i = some.first; i < some.end; i++)
        if (lc_pages_hold(table, i))
            fill_rope_table(group, tokens->positions[i], lc_moved_position(edit, tokens, i),
                            w.tables + (i - some.first) * width);
    for (size_t offset = 0; offset < lc_page_size(layout); offset += lc_head_bytes(layout))
        for (int64_t i = some.first; i < some.end; i++) {
            if (!lc_pages_hold(table, i)) continue;
            lc_entry_read(layout, table, offset, i, w.entry);
            lc_vector_decode(layout, w.entry, w.key);
            lc_rope_head(w.key, layout->head_size, w.tables + (i - some.first) * width, width,
                         group->interleaved, w.rotated);
            lc_vector_encode(layout, w.rotated, w.entry);
            lc_entry_write(layout, table, offset, i, w.entry);
        }
}

static lc_status rotate_keys(lc_group *group, lc_sequence *sequence, const lc_edit *edit) {
    const lc_page_table *table = &sequence->parts[group->index];
    LC_TRY(lc_pages_download(&group->pool, table, edit->tokens));
    fenv_t callers_modes = lc_default_float_modes();
    for (int64_t at = edit->tokens.first; at < edit->tokens.end; at += LC_PAGE)
        rotate_some(group, sequence, edit, (lc_range){at, lc_min(at + LC_PAGE, edit->tokens.end)});
    fesetenv(&callers_modes);
    return lc_pages_end_download(&group->pool, table, edit->tokens, true);
}

// ---- Edits ----

static lc_range after_gap(const lc_group *group, const lc_sequence *sequence, const lc_edit *edit) {
    return (lc_range){edit->tokens.end, lc_group_tokens(group, sequence)->length};
}

lc_status lc_kv_prepare_edit(lc_group *group, lc_sequence *sequence, const lc_edit *edit) {
    lc_page_table *table = &sequence->parts[group->index];
    if (edit->removes)
        return prepare_copy(group, table, after_gap(group, sequence, edit), table,
                            edit->tokens.first - edit->tokens.end);
    // Keys without RoPE have no position in them, so their pages stay as they are.
    return group->n_pairs ? prepare_copy(group, table, edit->tokens, table, 0) : LC_OK;
}

lc_status lc_kv_apply_edit(lc_group *group, lc_sequence *sequence, const lc_edit *edit) {
    if (!edit->removes) return group->n_pairs ? rotate_keys(group, sequence, edit) : LC_OK;
    lc_page_table *table = &sequence->parts[group->index];
    lc_range rest = after_gap(group, sequence, edit);
    int64_t shift = edit->tokens.first - edit->tokens.end;
    if (rest.first < rest.end) LC_TRY(copy_tokens(group, table, rest, table, shift));
    lc_pages_truncate(&group->pool, table, rest.end + shift);
    return LC_OK;
}

// ---- Sharing pages again ----

// The tokens that a sequence has on one page.
typedef struct {
    lc_page **page;
    const int32_t *cells;
    int count;
} page_use;

static int compare_uses(const void *first, const void *second) {
    const page_use *a = first, *b = second;
    int order = memcmp(a->cells, b->cells, lc_min(a->count, b->count) * sizeof(int32_t));
    return order ? order : a->count - b->count;
}

// Tells whether the page of `longer` holds all that `use` needs from its own.
static bool can_replace(page_use longer, page_use use) {
    uint32_t needed = (*use.page)->held & UINT32_MAX >> (LC_PAGE - use.count);
    return use.count <= longer.count && !(needed & ~(*longer.page)->held) &&
           memcmp(use.cells, longer.cells, use.count * sizeof(int32_t)) == 0;
}

// Makes sequences share equal pages. Pages never have gaps, so the only waste is a copied page
// whose own tokens have since been removed.
lc_status lc_kv_defrag(lc_group *group, lc_sequence *first) {
    lc_pages_free_spare(&group->pool, 0);
    int64_t n_uses = 0;
    for (const lc_sequence *each = first; each; each = each->next)
        n_uses += each->parts[group->index].n_pages;
    page_use *uses = lc_allocate(n_uses, sizeof *uses);
    if (!uses) return lc_fail_memory();
    n_uses = 0;
    for (const lc_sequence *each = first; each; each = each->next) {
        const lc_page_table *table = &each->parts[group->index];
        const lc_tokens *tokens = lc_group_tokens(group, each);
        for (int64_t n = 0; n < table->n_pages; n++)
            if (table->pages[n])
                uses[n_uses++] = (page_use){&table->pages[n], tokens->cells + n * LC_PAGE,
                                            lc_min(LC_PAGE, tokens->length - n * LC_PAGE)};
    }
    // After sorting, a use that is a prefix of others stands just before one of them.
    qsort(uses, n_uses, sizeof *uses, compare_uses);
    for (int64_t i = n_uses - 2; i >= 0; i--)
        if (can_replace(uses[i + 1], uses[i]))
            lc_page_replace(&group->pool, uses[i].page, *uses[i + 1].page);
    free(uses);
    return LC_OK;
}
