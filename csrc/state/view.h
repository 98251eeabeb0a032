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
} lc_query_run;

struct lc_cache_view {
    const lc_group *groups;
    int n_groups;
    lc_stage stage;
    bool causal;
    const lc_query_run *runs;
    int n_runs, n_tokens;
    bool one_run_each; // each sequence has one query run, so none reads what another writes
};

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

// Checks that each op which uses state fits the run's view. Kernels rely on this.
lc_status lc_view_check(const lc_run *run);
