// A KV group's section of saved state. It says nothing of pages, devices or kernels.
//
//   group_header
//   for each distinct token of the group's stage: a byte, which is 1 if its state is stored
//   for each token whose state is stored: an entry (see pages.h) for each slot and head
#include <stdlib.h>

#include "state/kv_group.h"

typedef struct {
    int32_t kind, type, n_slots, n_heads, head_size;
} group_header;

static group_header header_of(const lc_group *group) {
    const lc_page_layout *layout = &group->pool.layout;
    return (group_header){group->kind, layout->type, layout->n_slots, layout->n_heads,
                          layout->head_size};
}

static size_t record_size(const lc_page_layout *layout) {
    return (size_t)layout->n_slots * layout->n_heads * lc_entry_size(layout);
}

// What is known of a distinct token.
typedef struct {
    bool stored;
    uint32_t record; // its index among the stored tokens
    // The last sequence in which the token was found, and its index there.
    const lc_sequence *sequence;
    int64_t index;
} token_info;

typedef struct {
    const lc_group *group;
    const lc_listing *listing;
    token_info *infos; // [listing->n_tokens], by the tokens' numbers
} section;

static token_info *info_of(const section *s, const lc_sequence *sequence, int64_t index) {
    return &s->infos[s->listing->numbers[lc_group_tokens(s->group, sequence)->cells[index]]];
}

static uint32_t number_records(const section *s) {
    uint32_t count = 0;
    for (token_info *info = s->infos; info < s->infos + s->listing->n_tokens; info++)
        if (info->stored) info->record = count++;
    return count;
}

static lc_range tokens_on_page(const section *s, const lc_sequence *sequence, int64_t number) {
    int64_t length = lc_group_tokens(s->group, sequence)->length;
    return (lc_range){number * LC_PAGE, lc_min((number + 1) * LC_PAGE, length)};
}

// ---- Saving ----

// Writes the records of one page's tokens. A shared token is written by the last sequence that
// holds it.
static lc_status save_page(const section *s, const lc_sequence *sequence, int64_t number,
                           char *records) {
    const lc_page_pool *pool = &s->group->pool;
    const lc_page_layout *layout = &pool->layout;
    const lc_page_table *table = &sequence->parts[s->group->index];
    lc_range tokens = tokens_on_page(s, sequence, number);
    LC_TRY(lc_pages_download(pool, table, tokens));
    for (int64_t i = tokens.first; i < tokens.end; i++) {
        const token_info *info = info_of(s, sequence, i);
        if (info->sequence != sequence) continue;
        char *entry = records + info->record * record_size(layout);
        for (size_t offset = 0; offset < lc_page_size(layout); offset += lc_head_bytes(layout)) {
            lc_entry_read(layout, table, offset, i, entry);
            entry += lc_entry_size(layout);
        }
    }
    return lc_pages_end_download(pool, table, tokens, false);
}

static lc_status save_section(const section *s, lc_writer *writer) {
    const lc_listing *listing = s->listing;
    for (int64_t k = 0; k < listing->n_sequences; k++) {
        const lc_sequence *sequence = listing->sequences[k];
        for (int64_t i = 0; i < lc_group_tokens(s->group, sequence)->length; i++)
            if (lc_pages_hold(&sequence->parts[s->group->index], i))
                *info_of(s, sequence, i) = (token_info){true, 0, sequence, i};
    }
    group_header header = header_of(s->group);
    lc_write(writer, &header, sizeof header);
    for (uint32_t n = 0; n < listing->n_tokens; n++)
        lc_write(writer, &(uint8_t){s->infos[n].stored}, 1);
    char *records = lc_write_room(writer, number_records(s) * record_size(&s->group->pool.layout));
    for (int64_t k = 0; records && k < listing->n_sequences; k++)
        for (int64_t n = 0; n < listing->sequences[k]->parts[s->group->index].n_pages; n++)
            LC_TRY(save_page(s, listing->sequences[k], n, records));
    return LC_OK;
}

lc_status lc_kv_save(const lc_group *group, const lc_listing *listing, lc_writer *writer) {
    section s = {group, listing, lc_allocate(listing->n_tokens, sizeof(token_info))};
    lc_status status = s.infos ? save_section(&s, writer) : lc_fail_memory();
    free(s.infos);
    return status;
}

// ---- Loading ----

// Returns the page that an earlier sequence has for these very tokens, or NULL.
static lc_page *find_shared_page(const section *s, const lc_sequence *sequence, lc_range tokens) {
    const token_info *last = info_of(s, sequence, tokens.end - 1);
    if (!last->sequence || last->index != tokens.end - 1) return NULL;
    const int32_t *ours = lc_group_tokens(s->group, sequence)->cells + tokens.first;
    const int32_t *theirs = lc_group_tokens(s->group, last->sequence)->cells + tokens.first;
    if (memcmp(ours, theirs, (tokens.end - tokens.first) * sizeof *ours)) return NULL;
    return last->sequence->parts[s->group->index].pages[tokens.first / LC_PAGE];
}

static lc_status load_page(const section *s, lc_page_pool *pool, lc_sequence *sequence,
                           int64_t number, const char *records) {
    const lc_page_layout *layout = &pool->layout;
    lc_page_table *table = &sequence->parts[s->group->index];
    lc_range tokens = tokens_on_page(s, sequence, number);
    lc_page *shared = find_shared_page(s, sequence, tokens);
    lc_page_replace(pool, &table->pages[number], shared);
    for (int64_t i = tokens.first; i < tokens.end; i++) {
        token_info *info = info_of(s, sequence, i);
        info->sequence = sequence;
        info->index = i;
        if (shared || !info->stored) continue;
        LC_TRY(lc_page_make_writable(pool, &table->pages[number]));
        table->pages[number]->held |= lc_token_bit(i);
        const char *entry = records + info->record * record_size(layout);
        for (size_t offset = 0; offset < lc_page_size(layout); offset += lc_head_bytes(layout)) {
            lc_entry_write(layout, table, offset, i, entry);
            entry += lc_entry_size(layout);
        }
    }
    return lc_pages_end_download(pool, table, tokens, !shared);
}

static lc_status load_sequence(const section *s, lc_page_pool *pool, lc_sequence *sequence,
                               const char *records) {
    const lc_group *group = s->group;
    int64_t length = lc_group_tokens(group, sequence)->length;
    LC_TRY(lc_pages_extend(&sequence->parts[group->index], length));
    lc_kept_tokens kept = lc_kv_kept(group, sequence, length);
    for (int64_t n = 0; n * LC_PAGE < length; n++)
        if (lc_kv_keeps_page(&kept, n)) LC_TRY(load_page(s, pool, sequence, n, records));
    lc_range lacking =
        group->api->lacks(group, sequence, &(lc_edit){{length, length}, .removes = true});
    return lacking.first < lacking.end ? lc_fail_damaged() : LC_OK;
}

static lc_status check_header(const lc_group *group, lc_reader *reader) {
    group_header stored, ours = header_of(group);
    LC_TRY(lc_read(reader, &stored, sizeof stored));
    if (stored.type != ours.type) {
        const lc_type *type = lc_type_find(stored.type);
        return lc_fail(LC_BAD_STATE, "the state's kv_type is %s, and the context's is %s",
                       type ? type->name : "unknown", lc_type_find(ours.type)->name);
    }
    if (memcmp(&stored, &ours, sizeof ours) == 0) return LC_OK;
    return lc_fail(LC_BAD_STATE, "the state is of a model with other sizes");
}

static lc_status load_section(const section *s, lc_page_pool *pool, lc_reader *reader) {
    const char *flags, *records;
    LC_TRY(check_header(s->group, reader));
    LC_TRY(lc_read_array(reader, s->listing->n_tokens, 1, &flags));
    for (uint32_t n = 0; n < s->listing->n_tokens; n++) {
        // Only a windowed group may leave a token's state out.
        if (flags[n] != 1 && (flags[n] != 0 || !s->group->window)) return lc_fail_damaged();
        s->infos[n].stored = flags[n];
    }
    LC_TRY(lc_read_array(reader, number_records(s), record_size(&pool->layout), &records));
    for (int64_t k = 0; k < s->listing->n_sequences; k++)
        LC_TRY(load_sequence(s, pool, s->listing->sequences[k], records));
    return LC_OK;
}

lc_status lc_kv_load(lc_group *group, const lc_listing *listing, lc_reader *reader) {
    section s = {group, listing, lc_allocate(listing->n_tokens, sizeof(token_info))};
    lc_status status = s.infos ? load_section(&s, &group->pool, reader) : lc_fail_memory();
    free(s.infos);
    return status;
}
