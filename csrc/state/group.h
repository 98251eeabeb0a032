// A state group: what some layers remember of each sequence, behind one interface.
//
// A step calls `reserve` before each micro-batch and `commit` after it, or `abort` if it fails.
// A function that returns no status cannot fail.
#pragma once

#include "state/stream.h"

// A change to a range of the decoder's tokens: they are removed, or else each position becomes
// (position + delta) / divisor.
typedef struct {
    lc_range tokens;
    bool removes;
    int64_t delta, divisor;
} lc_edit;

// Returns the position that token i will have after the edit.
static inline int64_t lc_moved_position(const lc_edit *edit, const lc_tokens *tokens, int64_t i) {
    bool moves = !edit->removes && i >= edit->tokens.first && i < edit->tokens.end;
    return moves ? (tokens->positions[i] + edit->delta) / edit->divisor : tokens->positions[i];
}

typedef struct lc_group lc_group;

typedef struct {
    lc_stage stage; // the stage whose tokens it has state for
    bool lasts;     // whether its state outlives the step that wrote it

    // Makes writable room for these tokens, which follow those that it has.
    lc_status (*reserve)(lc_group *group, lc_sequence *sequence, lc_range tokens);
    // Frees the state that is not needed to continue after `length` tokens, or from any length that
    // the sequence may rewind to. At least `length` tokens have run.
    void (*commit)(lc_group *group, lc_sequence *sequence, int64_t length);
    // Returns to `length`, where the open step began. With 0, it frees the sequence's whole part.
    void (*abort)(lc_group *group, lc_sequence *sequence, int64_t length);
    // Gives a new sequence the state of another.
    lc_status (*fork)(lc_group *group, const lc_sequence *from, lc_sequence *to);
    // Goes back to the greatest length that it can go on from, up to `length`, and returns that.
    int64_t (*rewind)(lc_group *group, lc_sequence *sequence, int64_t length);
    lc_status (*save)(const lc_group *group, const lc_listing *listing, lc_writer *writer);
    // Loads the state of the listed sequences, which are new and have only their tokens.
    lc_status (*load)(lc_group *group, const lc_listing *listing, lc_reader *reader);
    void (*add_bytes)(const lc_group *group, lc_bytes *bytes);

    // Refuses an edit that the group cannot make. It is NULL if the group makes any.
    lc_status (*check_edit)(const lc_group *group, const lc_sequence *sequence,
                            const lc_edit *edit);
    // Returns the tokens whose state the group has freed, but would need after the edit.
    lc_range (*lacks)(const lc_group *group, const lc_sequence *sequence, const lc_edit *edit);
    // Takes the state that it has freed from a copy of the sequence's start, decoded again.
    lc_status (*restore)(lc_group *group, lc_sequence *sequence, const lc_sequence *replayed);
    // Allocates the memory for an edit, without changing what the sequence holds. It may be NULL.
    lc_status (*prepare_edit)(lc_group *group, lc_sequence *sequence, const lc_edit *edit);
    // Applies an edit, before the list of tokens changes. It fails only if a device is lost.
    lc_status (*apply_edit)(lc_group *group, lc_sequence *sequence, const lc_edit *edit);
    // Makes the sequences, from `first` on, share what they have in common, and frees spare memory.
    lc_status (*defrag)(lc_group *group, lc_sequence *first);
    void (*destroy)(lc_group *group);
} lc_group_api;

struct lc_group {
    const lc_group_api *api;
    int index; // the index of its part in each sequence
    lc_group_kind kind;
    lc_page_pool pool;
    int window;
    bool frees_window;  // whether it frees the pages that have left the window
    float *frequencies; // [n_pairs]; see lc_group_params
    int n_pairs;
    bool interleaved;
    char *scratch;                  // working memory for edits
    int64_t slot_size, slot_stride; // in floats, for a recurrent group
    int64_t most_drafts;            // that one sequence has had at once, in a recurrent group
};

static inline float *lc_snapshot_slot(const lc_group *group, const lc_page *snapshot, int slot) {
    return (float *)snapshot->memory.data + slot * group->slot_stride;
}

static inline const lc_tokens *lc_group_tokens(const lc_group *group, const lc_sequence *sequence) {
    return &sequence->tokens[group->api->stage];
}
