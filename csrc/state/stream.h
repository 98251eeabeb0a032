// Writing and reading the bytes of saved state, and the order in which it lists sequences.
#pragma once

#include <string.h>

#include "state/sequence.h"

// Appends bytes to `base`. If that is NULL, it only measures them.
typedef struct {
    char *base;
    size_t used;
} lc_writer;

// Returns where the next `size` bytes go, or NULL if it only measures.
static inline char *lc_write_room(lc_writer *writer, size_t size) {
    writer->used += size;
    return writer->base ? writer->base + writer->used - size : NULL;
}

static inline void lc_write(lc_writer *writer, const void *data, size_t size) {
    char *room = lc_write_room(writer, size);
    if (room) memcpy(room, data, size);
}

typedef struct {
    const char *at;
    size_t left;
} lc_reader;

static inline lc_status lc_fail_damaged(void) {
    return lc_fail(LC_BAD_STATE, "the state is damaged");
}

// Skips over an array, which need not be aligned, and sets *start to its first byte.
static inline lc_status lc_read_array(lc_reader *reader, size_t count, size_t size,
                                      const char **start) {
    *start = reader->at;
    if (count > reader->left / size) return lc_fail_damaged();
    reader->at += count * size;
    reader->left -= count * size;
    return LC_OK;
}

static inline lc_status lc_read(lc_reader *reader, void *into, size_t size) {
    const char *start;
    LC_TRY(lc_read_array(reader, 1, size, &start));
    memcpy(into, start, size);
    return LC_OK;
}

// The sequences that have tokens of one stage, by rising id. Their distinct tokens are numbered
// from 0, as they first appear.
typedef struct {
    lc_sequence **sequences;
    int64_t n_sequences;
    uint32_t *numbers; // each token's number, indexed by its cell
    uint32_t n_tokens;
} lc_listing;
