// Sequences as bytes. This is a stored format, so it says nothing of pages or kernels.
//
//   header
//   for each sequence: a sequence_header, then a uint32 for each of its tokens
//   for each distinct token: int32 id, int32 position, then a slot for each layer and head
//
// A token that sequences share is stored once. Tokens are numbered as they first appear, and a
// sequence lists those numbers. Everything is little-endian and unaligned.
//
// A context with sources stores a uint64, then that many bytes of sequences in this form, and then
// their sources in this form too.
#include <stdlib.h>
#include <string.h>

#include "memory/cache.h"

typedef struct {
    int32_t type, n_layers, n_heads, head_size;
    uint32_t n_sequences, n_tokens;
} header;

typedef struct {
    uint64_t origin;
    int32_t id;
    uint32_t length, n_exact, reserved;
} sequence_header;

typedef struct {
    int32_t id, position;
} token_header;

static size_t token_size(const lc_cache_layout *layout) {
    return sizeof(token_header) + (size_t)layout->n_layers * layout->n_heads * lc_slot_size(layout);
}

// ---- Writing ----

static bool chosen(const lc_sequence *sequence, int32_t id) { return id < 0 || sequence->id == id; }

// Returns where the tokens start.
static size_t describe(const lc_cache *cache, int32_t id, header *h) {
    const lc_cache_layout *layout = &cache->layout;
    *h = (header){layout->type, layout->n_layers, layout->n_heads, layout->head_size, 0, 0};
    size_t size = sizeof *h;
    for (int64_t s = 0; s < cache->n_sequences; s++) {
        const lc_sequence *sequence = cache->sequences[s];
        if (!chosen(sequence, id)) continue;
        h->n_sequences++;
        h->n_tokens = id < 0 ? cache->n_used : sequence->length;
        size += sizeof(sequence_header) + sequence->length * sizeof(uint32_t);
    }
    return size;
}

size_t lc_cache_state_size(const lc_cache *cache, int32_t id) {
    header h;
    size_t start = describe(cache, id, &h);
    return start + h.n_tokens * token_size(&cache->layout);
}

static char *put(char *at, const void *data, size_t size) {
    return (char *)memcpy(at, data, size) + size;
}

static char *put_token(char *at, const lc_cache_layout *layout, const lc_sequence *sequence,
                       int64_t index) {
    at = put(at, &(token_header){sequence->tokens[index], sequence->positions[index]},
             sizeof(token_header));
    for (size_t offset = 0; offset < lc_page_size(layout); offset += lc_head_size(layout)) {
        lc_slot_read(layout, sequence, offset, index, at);
        at += lc_slot_size(layout);
    }
    return at;
}

typedef struct {
    const lc_cache *cache;
    char *at, *tokens;
    uint32_t *numbers, n_written; // from 1, by cell
} writer;

static lc_status write_sequence(writer *w, const lc_sequence *sequence) {
    sequence_header about = {sequence->n_exact ? sequence->origin : 0, sequence->id,
                             sequence->length, sequence->n_exact, 0};
    w->at = put(w->at, &about, sizeof about);
    for (int64_t first = 0; first < sequence->length; first += LC_PAGE) {
        int64_t end = lc_min(first + LC_PAGE, sequence->length);
        LC_TRY(lc_cache_visit(w->cache, sequence, first, end));
        for (int64_t i = first; i < end; i++) {
            uint32_t *number = &w->numbers[sequence->cells[i]];
            if (!*number) {
                *number = ++w->n_written;
                w->tokens = put_token(w->tokens, &w->cache->layout, sequence, i);
            }
            w->at = put(w->at, &(uint32_t){*number - 1}, sizeof *number);
        }
        LC_TRY(lc_cache_leave(w->cache, sequence, first, end, false));
    }
    return LC_OK;
}

lc_status lc_cache_write_state(const lc_cache *cache, int32_t id, lc_span into) {
    writer w = {cache, .numbers = lc_allocate(cache->n_cells, sizeof(uint32_t))};
    if (!w.numbers) return lc_fail_memory();
    header h;
    w.tokens = (char *)into.data + describe(cache, id, &h);
    w.at = put(into.data, &h, sizeof h);
    lc_status status = LC_OK;
    for (int64_t s = 0; s < cache->n_sequences && status == LC_OK; s++)
        if (chosen(cache->sequences[s], id)) status = write_sequence(&w, cache->sequences[s]);
    free(w.numbers);
    return status;
}

// ---- Reading ----

// The latest place in which a stored token was put.
typedef struct {
    const lc_sequence *sequence;
    int64_t index;
    const lc_sequence *listed_by;
} home;

typedef struct {
    lc_cache *cache;
    int n_vocab;
    header header;
    const char *at, *tokens;
    home *homes;
    uint32_t n_seen;
    int32_t target, latest_id;
} reader;

static lc_status damaged(void) { return lc_fail(LC_BAD_STATE, "the state is damaged"); }

static uint32_t number_at(const char *numbers, int64_t index) {
    uint32_t number;
    memcpy(&number, numbers + index * sizeof number, sizeof number);
    return number;
}

// An earlier sequence that has tokens [first, end) in the same places, or NULL.
static const lc_sequence *find_twin(const reader *r, const char *numbers, int64_t first,
                                    int64_t end) {
    uint32_t last = number_at(numbers, end - 1);
    if (last >= r->n_seen || r->homes[last].index != end - 1) return NULL;
    const lc_sequence *twin = r->homes[last].sequence;
    for (int64_t i = first; i < end; i++) {
        uint32_t number = number_at(numbers, i);
        if (number >= r->n_seen) return NULL;
        home known = r->homes[number];
        if (known.sequence->cells[known.index] != twin->cells[i]) return NULL;
    }
    return twin;
}

static lc_status read_token(reader *r, lc_sequence *sequence, uint32_t number) {
    const lc_cache_layout *layout = &r->cache->layout;
    if (number > r->n_seen || number >= r->header.n_tokens) return damaged();
    const char *at = r->tokens + number * token_size(layout);
    token_header token;
    memcpy(&token, at, sizeof token);
    at += sizeof token;
    if (token.id < -1 || token.id >= r->n_vocab) return damaged();
    int64_t index = sequence->length;
    LC_TRY(lc_cache_append(r->cache, sequence, token.id, token.position));
    for (size_t offset = 0; offset < lc_page_size(layout); offset += lc_head_size(layout)) {
        lc_slot_write(layout, sequence, offset, index, at);
        at += lc_slot_size(layout);
    }
    home *known = &r->homes[number];
    if (number == r->n_seen) r->n_seen++;
    else lc_cache_share_cell(r->cache, sequence, index, known->sequence->cells[known->index]);
    *known = (home){sequence, index, NULL};
    return LC_OK;
}

// Positions must not fall, and no token may come twice.
static bool in_order(reader *r, const lc_sequence *sequence, const char *numbers) {
    for (int64_t i = 0; i < sequence->length; i++) {
        home *known = &r->homes[number_at(numbers, i)];
        if (sequence->positions[i] < (i ? sequence->positions[i - 1] : 0) ||
            known->listed_by == sequence)
            return false;
        known->listed_by = sequence;
    }
    return true;
}

static lc_status read_sequence(reader *r) {
    sequence_header about;
    if ((size_t)(r->tokens - r->at) < sizeof about) return damaged();
    memcpy(&about, r->at, sizeof about);
    const char *numbers = r->at + sizeof about;
    if (about.length < 1 || about.length > (r->tokens - numbers) / sizeof(uint32_t) ||
        about.n_exact > about.length || about.id <= r->latest_id)
        return damaged();
    r->at = numbers + about.length * sizeof(uint32_t);
    r->latest_id = about.id;

    lc_sequence *sequence;
    LC_TRY(lc_cache_open(r->cache, lc_staged_id(r->target < 0 ? about.id : r->target), &sequence));
    for (int64_t first = 0; first < about.length; first += LC_PAGE) {
        int64_t end = lc_min(first + LC_PAGE, about.length);
        const lc_sequence *twin = find_twin(r, numbers, first, end);
        if (twin) LC_TRY(lc_cache_append_shared(r->cache, sequence, twin, end));
        while (sequence->length < end)
            LC_TRY(read_token(r, sequence, number_at(numbers, sequence->length)));
        LC_TRY(lc_cache_leave(r->cache, sequence, first, end, !twin));
    }
    sequence->origin = about.origin;
    sequence->n_exact = about.n_exact;
    return in_order(r, sequence, numbers) ? LC_OK : damaged();
}

static lc_status read_header(reader *r, lc_span from) {
    const lc_cache_layout *layout = &r->cache->layout;
    header *h = &r->header;
    if (from.size < sizeof *h) return damaged();
    memcpy(h, from.data, sizeof *h);
    if (h->n_layers != layout->n_layers || h->n_heads != layout->n_heads ||
        h->head_size != layout->head_size)
        return lc_fail(LC_BAD_STATE, "the state is of a model with other sizes");
    if (h->type != layout->type) {
        const lc_type *type = lc_type_find(h->type);
        return lc_fail(LC_BAD_STATE, "the state's kv_type is %s, and the context's is %s",
                       type ? type->name : "unknown", lc_type_find(layout->type)->name);
    }
    size_t rest = from.size - sizeof *h;
    if (h->n_tokens > rest / token_size(layout) ||
        h->n_sequences > lc_min(rest / sizeof(sequence_header), INT32_MAX))
        return damaged();
    r->at = (const char *)from.data + sizeof *h;
    r->tokens = r->at + (rest - h->n_tokens * token_size(layout));
    return LC_OK;
}

static lc_status check_room(const reader *r, int32_t id) {
    const lc_cache *cache = r->cache;
    if (id >= 0 && r->header.n_sequences > 1)
        return lc_fail(LC_BAD_STATE, "the state holds %u sequences, so it cannot load as one",
                       r->header.n_sequences);
    int64_t free = cache->quota - (id < 0 ? 0 : cache->n_used - lc_cache_own_count(cache, id));
    return r->header.n_tokens <= free ? LC_OK : lc_fail_full(r->header.n_tokens, free);
}

static lc_status stage(reader *r, int32_t last_id) {
    for (uint32_t rank = 0; rank < r->header.n_sequences; rank++) LC_TRY(read_sequence(r));
    if (r->at != r->tokens || r->n_seen != r->header.n_tokens) return damaged();
    if (r->target < 0 && r->latest_id > last_id)
        return lc_fail(LC_BAD_STATE, "the state has sequence %d, beyond n_seq_max", r->latest_id);
    return LC_OK;
}

lc_status lc_cache_stage_state(lc_cache *cache, int32_t id, int32_t last_id, int n_vocab,
                               lc_span from) {
    reader r = {cache, .n_vocab = n_vocab, .target = id, .latest_id = -1};
    LC_TRY(read_header(&r, from));
    LC_TRY(check_room(&r, id));
    if (!(r.homes = lc_allocate(r.header.n_tokens, sizeof *r.homes))) return lc_fail_memory();
    lc_status status = stage(&r, last_id);
    free(r.homes);
    return status;
}
