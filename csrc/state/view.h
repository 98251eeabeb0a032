// The cache as a backend sees it: where the tokens of one micro-batch stand in their sequences.
#pragma once

#include "graph/run.h"
#include "state/group.h"

// Consecutive rows of a micro-batch that are consecutive tokens of one sequence.
enum { LC_MAX_QUERY_RUN = 24 };
typedef struct {
    const lc_sequence *sequence;
    int64_t first_index;
    int first_row, n_rows;
} lc_query_run;

struct lc_cache_view {
    const lc_group *groups;
    int n_groups;
    lc_stage stage;
    bool causal;
    const lc_query_run *runs;
    int n_runs, n_tokens;
    bool one_run_each; // no run attends to what another one writes
};

// The tokens, by index, that a run's token `t` sees among those of its own stage.
lc_range lc_own_keys_seen(const lc_cache_view *view, int window, const lc_query_run *run, int t);

// The same for an attention op, whose group may have the encoder's tokens.
static inline lc_range lc_keys_seen(const lc_cache_view *view, const lc_attention_op *op,
                                    const lc_query_run *run, int t) {
    const lc_group *group = &view->groups[op->group];
    if (group->api->stage == view->stage) return lc_own_keys_seen(view, op->window, run, t);
    return (lc_range){0, lc_group_tokens(group, run->sequence)->length};
}

// Checks that each op which uses state fits the run's view. Kernels rely on this.
lc_status lc_view_check(const lc_run *run);
