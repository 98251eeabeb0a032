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

static bool fits_group(const lc_run *run, const lc_node *node) {
    const lc_cache_view *view = run->cache;
    const lc_attention_op *op = &node->attention;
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
    return sizes_fit && slot_fits && window_fits && stage_fits;
}

// Tells whether attention_backward can run: it needs whole causal sequences, each in consecutive
// rows.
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
        if (node->op == LC_OP_attention_backward && !can_go_backward(run, node))
            return lc_fail(LC_BAD_ARGUMENT,
                           "attention's gradients need whole causal sequences, each in a row");
        if (!lc_op_uses_state(node->op)) continue;
        if (!run->cache) return lc_fail(LC_BAD_ARGUMENT, "attention runs only in a context");
        if (!fits_group(run, node))
            return lc_fail(LC_BAD_ARGUMENT, "the graph's attention does not fit the cache");
    }
    return LC_OK;
}
