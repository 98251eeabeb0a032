#include "state/view.h"

lc_range lc_visible_self_keys(const lc_cache_view *view, int window, const lc_query_run *run,
                              int t) {
    const lc_tokens *tokens = &run->sequence->tokens[view->stage];
    int64_t own = run->first_index + t, position = tokens->positions[own];
    return (lc_range){window ? lc_tokens_search(tokens, position - window + 1) : 0,
                      view->causal ? own + 1
                      : window     ? lc_tokens_search(tokens, position + window)
                                   : tokens->length};
}

static float *state_in(const lc_walk *walk, const lc_page *snapshot) {
    return lc_snapshot_slot(walk->group, snapshot, walk->slot) + walk->offset;
}

lc_walk lc_walk_start(const lc_cache_view *view, int sequence, int group, int slot, int64_t offset,
                      float *scratch) {
    lc_walk walk = {view, &view->runs[view->first_runs[sequence]], .slot = slot, .offset = offset,
                    .scratch = scratch};
    if (view->stage == LC_ENCODER) return walk;
    walk.group = &view->groups[group];
    lc_page *const *snapshots = walk.run->sequence->parts[group].pages;
    while (!snapshots[walk.snapshot]->unwritten) walk.snapshot++;
    if (walk.snapshot > 0) walk.state = state_in(&walk, snapshots[walk.snapshot - 1]);
    return walk;
}

bool lc_walk_next(lc_walk *walk, lc_stretch *stretch) {
    const lc_query_run *run = walk->run;
    if (!run) return false;
    *stretch = (lc_stretch){run->first_row + walk->n_done, run->n_rows - walk->n_done, walk->state,
                            walk->scratch};
    if (walk->group) {
        const lc_page *snapshot = run->sequence->parts[walk->group->index].pages[walk->snapshot];
        int64_t n_left = snapshot->length - (run->first_index + walk->n_done);
        stretch->to = state_in(walk, snapshot);
        stretch->n_rows = lc_min(stretch->n_rows, n_left);
        walk->snapshot += stretch->n_rows == n_left;
    }
    walk->state = stretch->to;
    walk->n_done += stretch->n_rows;
    if (walk->n_done == run->n_rows) {
        walk->run = run->next ? &walk->view->runs[run->next] : NULL;
        walk->n_done = 0;
    }
    return true;
}

static bool recurrence_fits(const lc_run *run, const lc_node *node) {
    const lc_cache_view *view = run->cache;
    lc_matrix out = lc_value_matrix(run, node->results[0]);
    bool convolves = node->op == LC_OP_causal_conv;
    int index = convolves ? node->causal_conv.group : node->recurrence.group;
    int slot = convolves ? node->causal_conv.slot : node->recurrence.slot;
    int64_t depth = convolves ? lc_value_matrix(run, node->causal_conv.weight).cols - 1
                              : node->recurrence.key_size;
    if (index >= view->n_groups || out.rows != view->n_tokens || !view->causal) return false;
    const lc_group *group = &view->groups[index];
    return group->slot_size == depth * out.cols && slot < group->pool.layout.n_slots;
}

static bool attention_fits(const lc_run *run, const lc_node *node) {
    const lc_attention_op *op = &node->attention;
    const lc_cache_view *view = lc_view_of_queries(run->cache, op);
    if (op->group >= view->n_groups) return false;
    const lc_group *group = &view->groups[op->group];
    const lc_page_layout *layout = &group->pool.layout;
    int64_t width = (int64_t)layout->n_heads * layout->head_size;
    bool sizes_fit = lc_node_rows(run, node) == view->n_tokens &&
                     op->head_size == layout->head_size &&
                     lc_value_matrix(run, op->q).cols % width == 0 &&
                     (!op->k || lc_value_matrix(run, op->k).cols == width);
    bool slot_fits =
        op->slot < layout->n_slots && node->on_device == (op->slot >= layout->n_host_slots);
    bool window_fits = !group->window || op->window == group->window;
    // Across stages, the decoder may only read what the encoder has left.
    bool stage_fits = group->api->stage == view->stage ||
                      (view->stage == LC_DECODER && group->api->lasts && !op->k && !op->bias);
    for (int i = 0; op->n_keys && i < view->n_runs; i++)
        sizes_fit &= lc_group_tokens(group, view->runs[i].sequence)->length <= op->n_keys;
    return sizes_fit && slot_fits && window_fits && stage_fits;
}

// Tells whether the view has only whole causal sequences, each in consecutive rows.
static bool can_go_backward(const lc_run *run, const lc_node *node) {
    const lc_cache_view *view = run->cache;
    if (!view || view->stage != LC_ENCODER || !view->causal ||
        lc_node_rows(run, node) != view->n_tokens)
        return false;
    for (int i = 1; i < view->n_runs; i++)
        if (view->runs[i].first_index && view->runs[i].sequence != view->runs[i - 1].sequence)
            return false;
    return true;
}

lc_status lc_view_check(const lc_run *run) {
    for (int n = 0; n < run->graph->n_nodes; n++) {
        const lc_node *node = &run->graph->nodes[n];
        if (lc_op_goes_back(node->op) && !can_go_backward(run, node))
            return lc_fail(LC_BAD_ARGUMENT, "%s needs whole causal sequences, each in a row",
                           lc_op_name(node->op));
        if (!lc_op_attends(node->op) && !lc_op_recurs(node->op)) continue;
        const char *name = lc_op_name(node->op);
        if (!run->cache) return lc_fail(LC_BAD_ARGUMENT, "%s runs only in a context", name);
        if (!(lc_op_attends(node->op) ? attention_fits : recurrence_fits)(run, node))
            return lc_fail(LC_BAD_ARGUMENT, "the graph's %s does not fit the cache", name);
    }
    return LC_OK;
}
