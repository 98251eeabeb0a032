// A sequence: its tokens, and each state group's part of it.
#pragma once

#include "state/pages.h"
#include "state/tokens.h"

enum { LC_MAX_CHECKPOINTS = 8 };

typedef struct lc_sequence {
    int32_t id;
    lc_tokens tokens[LC_STAGES];

    // A group that frees state keeps enough for the decoder to go back to each of these.
    int64_t n_open;                          // the tokens at the end that an open step added
    int64_t checkpoints[LC_MAX_CHECKPOINTS]; // the lengths that it can rewind to, ascending
    int n_checkpoints;
    int64_t n_drafts;  // the tokens at the end that are drafts, any number of which may be cut
    int64_t keep_from; // nothing is freed from this index on

    struct lc_sequence *next, **link, *next_in_bucket; // see table.h
    struct lc_sequence *next_open;                     // the next sequence of its open step
    int latest_run;        // its last query run so far, while a micro-batch is laid out
    lc_page_table parts[]; // [n_groups]
} lc_sequence;
