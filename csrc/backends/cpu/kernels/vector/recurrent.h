// The kernels of recurrent layers. A channel, or a column of the state, is a vector lane.
#pragma once

#include "backends/cpu/kernels/vector/rows.h"

static void convolve(const float *const *inputs, const float *taps, int n_taps, const float *bias,
                     int count, float *out) {
    for (int i = 0; i < count; i += LANES) {
        const float *own_taps = taps + i / LC_PANEL * LC_PANEL * n_taps + i % LC_PANEL;
        vf sum = load_some(bias + i, count - i, 0);
        for (int k = 0; k < n_taps; k++)
            sum = vf_fma(load_some(inputs[k] + i, count - i, 0), vf_load(own_taps + k * LC_PANEL),
                         sum);
        store_some(out + i, count - i, sum);
    }
}

// This many vectors of columns at once hide the latency of the sums, and fit in the registers.
enum { RECUR_VECTORS = LANES == 4 ? 4 : 2, RECUR_COLUMNS = RECUR_VECTORS * LANES };

// Runs the columns from `first`, of which `count` exist. One pass over the state updates it, reads
// it with the query, and reads it with the next token's key.
LC_INLINE void recur_columns(const lc_recurrence *r, bool corrects, int width, int first,
                             int count) {
    const float *from = r->from + first;
    float *to = r->to + first;
    const int depth = r->depth;
    vf recalled[RECUR_VECTORS], change[RECUR_VECTORS], out[RECUR_VECTORS];
    for_unrolled (int v = 0; v < RECUR_VECTORS; v++) recalled[v] = vf_set(0);
    for (int k = 0; corrects && k < depth; k++)
        for_unrolled (int v = 0; v < RECUR_VECTORS; v++)
            recalled[v] = vf_fma(load_some(from + k * width + v * LANES, count - v * LANES, 0),
                                 vf_set(r->keys.data[k]), recalled[v]);
    for (int t = 0; t < r->n_tokens; t++, from = to) {
        const float *key = r->keys.data + t * r->keys.stride;
        const float *next_key = t + 1 < r->n_tokens ? key + r->keys.stride : key;
        const float *query = r->queries.data + t * r->queries.stride;
        const float *values = r->values.data + t * r->values.stride + first;
        vf decay = vf_set(r->decays[t]);
        for_unrolled (int v = 0; v < RECUR_VECTORS; v++) {
            vf value = load_some(values + v * LANES, count - v * LANES, 0);
            if (corrects) value = vf_sub(value, vf_mul(recalled[v], decay));
            change[v] = vf_mul(value, vf_set(r->rates[t]));
            recalled[v] = out[v] = vf_set(0);
        }
        for (int k = 0; k < depth; k++) {
            vf key_k = vf_set(key[k]), query_k = vf_set(query[k]), next_k = vf_set(next_key[k]);
            for_unrolled (int v = 0; v < RECUR_VECTORS; v++) {
                vf state = load_some(from + k * width + v * LANES, count - v * LANES, 0);
                state = vf_fma(key_k, change[v], vf_mul(state, decay));
                store_some(to + k * width + v * LANES, count - v * LANES, state);
                out[v] = vf_fma(state, query_k, out[v]);
                if (corrects) recalled[v] = vf_fma(state, next_k, recalled[v]);
            }
        }
        for_unrolled (int v = 0; v < RECUR_VECTORS; v++)
            store_some(r->out.data + t * r->out.stride + first + v * LANES, count - v * LANES,
                       out[v]);
    }
}

static void recur(const lc_recurrence *r) {
    for (int first = 0; first < r->width; first += RECUR_COLUMNS)
        if (r->width < LC_PANEL) recur_columns(r, r->corrects, r->width, first, r->width - first);
        else if (r->corrects) recur_columns(r, true, LC_PANEL, first, RECUR_COLUMNS);
        else recur_columns(r, false, LC_PANEL, first, RECUR_COLUMNS);
}
