// The cache as a backend sees it: where the tokens of one micro-batch stand in their sequences.
#pragma once

#include "graph/run.h"
#include "state/group.h"

enum { LC_MAX_QUERY_RUN = 24 };
// Consecutive rows of a micro-batch that are consecutive tokens of one sequence.
typedef struct {
    const lc_sequence *sequence;
    int64_t first_index; // the index of its first token in the sequence
    int first_row, n_rows;
    int next; // the index of its sequence's next run, or 0 if it is the last
} lc_query_run;

struct lc_cache_view {
    const lc_group *groups;
    int n_groups;
    lc_stage stage;
    bool causal;
    const lc_query_run *runs;
    int n_runs, n_tokens;
    bool one_run_each;     // each sequence has one query run, so none reads what another writes
    const int *first_runs; // [n_sequences]: the index of each sequence's first run
    int n_sequences;
    const lc_cache_view *wanted; // the same, of only the tokens that get outputs
};

static inline const lc_cache_view *lc_view_of_queries(const lc_cache_view *view,
                                                      const lc_attention_op *op) {
    return op->wanted ? view->wanted : view;
}

// Returns the indices of the keys that token `t` of a query run sees in self-attention.
lc_range lc_visible_self_keys(const lc_cache_view *view, int window, const lc_query_run *run,
                              int t);

// Returns the indices of the keys that token `t` of a query run sees in an attention op. In
// cross-attention those are all the encoder's tokens.
static inline lc_range lc_visible_keys(const lc_cache_view *view, const lc_attention_op *op,
                                       const lc_query_run *run, int t) {
    const lc_group *group = &view->groups[op->group];
    if (group->api->stage == view->stage) return lc_visible_self_keys(view, op->window, run, t);
    return (lc_range){0, lc_group_tokens(group, run->sequence)->length};
}

// Rows of one query run, over which a recurrence goes from one state to the next. `from` is NULL at
// the start of a sequence, and may be the same as `to`.
typedef struct {
    int first_row, n_rows;
    const float *from;
    float *to;
} lc_stretch;

// A way through one sequence's tokens of a micro-batch, for one part of its recurrent state.
typedef struct {
    const lc_cache_view *view;
    const lc_query_run *run; // NULL at the end
    int n_done;              // of the run's rows
    const lc_group *group;   // NULL if nothing is cached
    int slot;
    int64_t offset;
    float *state, *scratch;
    int64_t snapshot; // the index of the one that is being written
} lc_walk;

// Starts a walk for the state from float `offset` of a slot. In a step of the encoder, the state is
// in `scratch` instead.
lc_walk lc_walk_start(const lc_cache_view *view, int sequence, int group, int slot, int64_t offset,
                      float *scratch);
bool lc_walk_next(lc_walk *walk, lc_stretch *stretch);

// Returns the rows of a sequence, in a view where lc_op_goes_back's ops can run.
static inline lc_range lc_sequence_rows(const lc_cache_view *view, int sequence) {
    const lc_query_run *run = &view->runs[view->first_runs[sequence]];
    return (lc_range){run->first_row, run->first_row + run->sequence->tokens[LC_ENCODER].length};
}

// Checks that each op which uses state fits the run's view. Kernels rely on this.
lc_status lc_view_check(const lc_run *run);
