// Sequences as bytes: the engine's part of saved state, in format 2. Everything is little-endian
// and unaligned.
//
//   for the decoder, and then for the encoder:
//       stage_header
//       for each sequence that has such tokens: sequence_header, and a uint32 for each token
//       for each distinct token: token_record
//   for each group that lasts, in the order in which the model declares them: its own section
//
// A token that sequences share is stored once. Tokens are numbered as they first appear, and a
// sequence lists those numbers.
#include <stdlib.h>

#include "state/cache.h"

typedef struct {
    uint32_t n_sequences, n_tokens;
} stage_header;

typedef struct {
    uint64_t adapter_hash;
    int32_t id;
    uint32_t length, n_exact, reserved;
} sequence_header;

typedef struct {
    int32_t id, position;
} token_record;

static void free_listings(lc_listing *listings) {
    for (lc_stage stage = 0; stage < LC_STAGES; stage++) {
        free(listings[stage].sequences);
        free(listings[stage].numbers);
    }
}

// Numbers the distinct tokens of the listed sequences.
static lc_status number_tokens(const lc_cache *cache, lc_stage stage, lc_listing *listing) {
    int64_t n_cells = cache->cells[stage].n_entries;
    if (!(listing->numbers = lc_allocate(n_cells, sizeof(uint32_t)))) return lc_fail_memory();
    memset(listing->numbers, 0xff, n_cells * sizeof(uint32_t));
    for (int64_t k = 0; k < listing->n_sequences; k++) {
        const lc_tokens *tokens = &listing->sequences[k]->tokens[stage];
        for (int64_t i = 0; i < tokens->length; i++)
            if (listing->numbers[tokens->cells[i]] == UINT32_MAX)
                listing->numbers[tokens->cells[i]] = listing->n_tokens++;
    }
    return LC_OK;
}

// ---- Saving ----

static int compare_ids(const void *a, const void *b) {
    return (*(lc_sequence *const *)a)->id - (*(lc_sequence *const *)b)->id;
}

static lc_status list_sequences(const lc_cache *cache, lc_stage stage, int32_t id,
                                lc_listing *listing) {
    const lc_table *table = &cache->sequences;
    listing->sequences = lc_allocate(id < 0 ? table->count : 1, sizeof(lc_sequence *));
    if (!listing->sequences) return lc_fail_memory();
    for (lc_sequence *each = id < 0 ? table->first : lc_table_find(table, id); each;
         each = id < 0 ? each->next : NULL)
        if (each->tokens[stage].length) listing->sequences[listing->n_sequences++] = each;
    qsort(listing->sequences, listing->n_sequences, sizeof(lc_sequence *), compare_ids);
    return number_tokens(cache, stage, listing);
}

static void save_tokens(const lc_listing *listing, lc_stage stage, lc_writer *writer) {
    lc_write(writer, &(stage_header){listing->n_sequences, listing->n_tokens},
             sizeof(stage_header));
    for (int64_t k = 0; k < listing->n_sequences; k++) {
        const lc_tokens *tokens = &listing->sequences[k]->tokens[stage];
        sequence_header header = {tokens->n_exact ? tokens->adapter_hash : 0,
                                  listing->sequences[k]->id, tokens->length, tokens->n_exact, 0};
        lc_write(writer, &header, sizeof header);
        for (int64_t i = 0; i < tokens->length; i++)
            lc_write(writer, &listing->numbers[tokens->cells[i]], sizeof(uint32_t));
    }
    for (int64_t k = 0, n_written = 0; k < listing->n_sequences; k++) {
        const lc_tokens *tokens = &listing->sequences[k]->tokens[stage];
        for (int64_t i = 0; i < tokens->length; i++) {
            if (listing->numbers[tokens->cells[i]] < n_written) continue;
            lc_write(writer, &(token_record){tokens->ids[i], tokens->positions[i]},
                     sizeof(token_record));
            n_written++;
        }
    }
}

static lc_status save(const lc_cache *cache, int32_t id, lc_listing *listings, lc_writer *writer) {
    for (lc_stage stage = 0; stage < LC_STAGES; stage++) {
        LC_TRY(list_sequences(cache, stage, id, &listings[stage]));
        save_tokens(&listings[stage], stage, writer);
    }
    for_groups (group, cache)
        if (group->api->lasts)
            LC_TRY(group->api->save(group, &listings[group->api->stage], writer));
    return LC_OK;
}

lc_status lc_cache_save(const lc_cache *cache, int32_t id, lc_writer *writer) {
    lc_listing listings[LC_STAGES] = {0};
    lc_status status = save(cache, id, listings, writer);
    free_listings(listings);
    return status;
}

// ---- Loading ----

typedef struct {
    lc_cache *cache;
    lc_load_options options;
    lc_table staged;
    lc_listing listings[LC_STAGES];
} loader;

// A distinct token that has been loaded.
typedef struct {
    int32_t cell;
    const lc_tokens *latest_list; // the last sequence's tokens that it was added to
} loaded_token;

// One stage's part of the bytes, as it is loaded.
typedef struct {
    lc_stage stage;
    stage_header header;
    lc_reader sequences;
    const char *records;
    loaded_token *loaded;
    uint32_t n_loaded;
} stage_part;

static lc_status find_part(lc_reader *reader, stage_part *part) {
    LC_TRY(lc_read(reader, &part->header, sizeof part->header));
    part->sequences = *reader;
    for (uint32_t k = 0; k < part->header.n_sequences; k++) {
        sequence_header header;
        const char *numbers;
        LC_TRY(lc_read(reader, &header, sizeof header));
        LC_TRY(lc_read_array(reader, header.length, sizeof(uint32_t), &numbers));
    }
    return lc_read_array(reader, part->header.n_tokens, sizeof(token_record), &part->records);
}

static lc_status check_room(const loader *l, const stage_part *part) {
    int32_t id = l->options.id;
    const lc_cells *cells = &l->cache->cells[part->stage];
    if (part->header.n_sequences && !l->cache->keeps[part->stage]) return lc_fail_damaged();
    if (id >= 0 && part->header.n_sequences > 1)
        return lc_fail(LC_BAD_STATE, "the state holds %u sequences, so it cannot load as one",
                       part->header.n_sequences);
    int64_t free = cells->quota;
    if (id >= 0) free -= cells->n_used - lc_cache_freed_by_drop(l->cache, part->stage, id);
    return part->header.n_tokens <= free ? LC_OK : lc_fail_full(part->header.n_tokens, free);
}

// Loads a sequence's next token. Positions must not fall, and no token may come twice in a
// sequence.
static lc_status load_token(loader *l, stage_part *part, lc_tokens *tokens) {
    uint32_t number;
    LC_TRY(lc_read(&part->sequences, &number, sizeof number));
    if (number > part->n_loaded || number >= part->header.n_tokens) return lc_fail_damaged();
    token_record record;
    memcpy(&record, part->records + number * sizeof record, sizeof record);
    loaded_token *loaded = &part->loaded[number];
    int64_t index = tokens->length;
    if (record.id < -1 || record.id >= l->options.n_vocab || loaded->latest_list == tokens ||
        record.position < (index ? tokens->positions[index - 1] : 0))
        return lc_fail_damaged();
    lc_cells *cells = &l->cache->cells[part->stage];
    LC_TRY(lc_tokens_append(tokens, cells, record.id, record.position));
    if (number == part->n_loaded) part->n_loaded++;
    else lc_tokens_share(tokens, cells, index, loaded->cell);
    *loaded = (loaded_token){tokens->cells[index], tokens};
    return LC_OK;
}

// Checks a stored `n_exact`. Exact tokens may be decoded again, so they must be valid input to a
// step.
static bool can_be_exact(const lc_tokens *tokens, uint32_t n_exact) {
    if (n_exact > tokens->length) return false;
    for (int64_t i = 0; i < n_exact; i++)
        if (tokens->ids[i] < 0 || tokens->positions[i] != i) return false;
    return true;
}

static lc_status load_sequences(loader *l, stage_part *part) {
    lc_listing *listing = &l->listings[part->stage];
    for (int32_t previous_id = -1; listing->n_sequences < part->header.n_sequences;) {
        sequence_header header;
        LC_TRY(lc_read(&part->sequences, &header, sizeof header));
        if (header.length < 1 || header.id <= previous_id) return lc_fail_damaged();
        previous_id = header.id;
        int32_t id = l->options.id < 0 ? header.id : l->options.id;
        if (id > l->options.last_id)
            return lc_fail(LC_BAD_STATE, "the state has sequence %d, beyond n_seq_max", id);
        lc_sequence **sequence = &listing->sequences[listing->n_sequences++];
        LC_TRY(lc_cache_find_or_add(l->cache, &l->staged, id, sequence));
        lc_tokens *tokens = &(*sequence)->tokens[part->stage];
        while (tokens->length < header.length) LC_TRY(load_token(l, part, tokens));
        if (!can_be_exact(tokens, header.n_exact)) return lc_fail_damaged();
        tokens->n_exact = header.n_exact;
        tokens->adapter_hash = header.adapter_hash;
    }
    if (part->n_loaded != part->header.n_tokens) return lc_fail_damaged();
    return number_tokens(l->cache, part->stage, listing);
}

static lc_status load_stage(loader *l, lc_stage stage, lc_reader *reader) {
    stage_part part = {.stage = stage};
    LC_TRY(find_part(reader, &part));
    LC_TRY(check_room(l, &part));
    l->listings[stage].sequences = lc_allocate(part.header.n_sequences, sizeof(lc_sequence *));
    part.loaded = lc_allocate(part.header.n_tokens, sizeof(loaded_token));
    lc_status status =
        l->listings[stage].sequences && part.loaded ? load_sequences(l, &part) : lc_fail_memory();
    free(part.loaded);
    return status;
}

static lc_status load(loader *l, lc_reader *reader) {
    // Even a state with no tokens replaces the sequence that it is loaded as.
    if (l->options.id >= 0) LC_TRY(lc_cache_fork(l->cache, NULL, &l->staged, l->options.id));
    for (lc_stage stage = 0; stage < LC_STAGES; stage++) LC_TRY(load_stage(l, stage, reader));
    for_groups (group, l->cache)
        if (group->api->lasts)
            LC_TRY(group->api->load(group, &l->listings[group->api->stage], reader));
    if (reader->left) return lc_fail_damaged();
    return lc_cache_install(l->cache, &l->staged, l->options.id < 0);
}

lc_status lc_cache_load(lc_cache *cache, lc_load_options options, lc_reader reader) {
    loader l = {.cache = cache, .options = options};
    lc_status status = load(&l, &reader);
    free_listings(l.listings);
    lc_cache_discard(cache, &l.staged);
    return status;
}
