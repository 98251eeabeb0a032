// A state group: what some layers remember of each sequence, behind one interface.
//
// A step calls `reserve` before each micro-batch and `commit` after it, or `abort` if it fails.
// A function that returns no status cannot fail.
#pragma once

#include "state/stream.h"

// A change to the decoder's tokens at some indices: they go, or else each position becomes
// (position + delta) / divisor.
typedef struct {
    lc_range tokens;
    bool removes;
    int64_t delta, divisor;
} lc_edit;

static inline int64_t lc_moved_position(const lc_edit *edit, const lc_tokens *tokens, int64_t i) {
    bool moves = !edit->removes && i >= edit->tokens.first && i < edit->tokens.end;
    return moves ? (tokens->positions[i] + edit->delta) / edit->divisor : tokens->positions[i];
}

typedef struct lc_group lc_group;

typedef struct {
    lc_stage stage; // whose tokens it has state for
    bool lasts;     // beyond the step that wrote it

    // Makes writable room for these tokens, which follow those that it has.
    lc_status (*reserve)(lc_group *group, lc_sequence *sequence, lc_range tokens);
    // At least `length` tokens have run. Frees what is not needed to go on from there, or from
    // where the sequence may go back to.
    void (*commit)(lc_group *group, lc_sequence *sequence, int64_t length);
    // Returns to `length`, where the open step began. With 0, it frees the sequence's whole part.
    void (*abort)(lc_group *group, lc_sequence *sequence, int64_t length);
    // Gives a new sequence the state of another.
    lc_status (*fork)(lc_group *group, const lc_sequence *from, lc_sequence *to);
    // Goes back to the greatest length that it can go on from, up to `length`, and returns that.
    int64_t (*rewind)(lc_group *group, lc_sequence *sequence, int64_t length);
    lc_status (*save)(const lc_group *group, const lc_listing *listing, lc_writer *writer);
    // The listed sequences are new, and have only their tokens.
    lc_status (*load)(lc_group *group, const lc_listing *listing, lc_reader *reader);
    void (*add_bytes)(const lc_group *group, lc_bytes *bytes);

    // The tokens whose state it would need after the edit, and has freed.
    lc_range (*lacks)(const lc_group *group, const lc_sequence *sequence, const lc_edit *edit);
    // Takes the state that it has freed from a copy of the sequence's start, decoded again.
    lc_status (*restore)(lc_group *group, lc_sequence *sequence, const lc_sequence *replayed);
    // Takes the memory for an edit. The sequence reads the same afterwards.
    lc_status (*prepare_edit)(lc_group *group, lc_sequence *sequence, const lc_edit *edit);
    // It comes before the tokens themselves change, and fails only if a device is lost.
    lc_status (*apply_edit)(lc_group *group, lc_sequence *sequence, const lc_edit *edit);
    // Makes the sequences, from `first` on, share what they have in common, and frees spare memory.
    lc_status (*defrag)(lc_group *group, lc_sequence *first);
    void (*destroy)(lc_group *group);
} lc_group_api;

struct lc_group {
    const lc_group_api *api;
    int index; // of its part in each sequence
    lc_group_kind kind;
    lc_page_pool pool;
    int window;
    bool frees_window; // whether it frees the pages that have left that
    float *frequencies;
    int n_pairs;
    bool interleaved;
    char *scratch; // for edits
};

// After a failure the group holds nothing. `device` may be NULL.
lc_status lc_group_init(lc_group *group, int index, const lc_group_params *params,
                        lc_backend *device, bool swa_full);

static inline const lc_tokens *lc_group_tokens(const lc_group *group, const lc_sequence *sequence) {
    return &sequence->tokens[group->api->stage];
}
