// Updating parameters in place. Each element is its own, so threads change nothing.
#include <math.h>
#include <stdlib.h>

#include "base/pool.h"

enum { PIECE = 1 << 14, LANES = 8 };

typedef struct {
    const float *values;
    int64_t count;
    double *sums; // one for each piece, to be added in order
} squaring;

static void square_pieces(lc_worker *worker, void *data) {
    const squaring *s = data;
    for (int64_t piece; lc_claim(worker, lc_ceil_div(s->count, PIECE), &piece);) {
        const float *x = s->values + piece * PIECE;
        int64_t count = lc_min(PIECE, s->count - piece * PIECE), i = 0;
        double lanes[LANES] = {0};
        for (; i + LANES <= count; i += LANES)
            for (int lane = 0; lane < LANES; lane++)
                lanes[lane] += (double)x[i + lane] * x[i + lane];
        for (; i < count; i++) lanes[0] += (double)x[i] * x[i];
        for (int lane = 0; lane < LANES; lane++) s->sums[piece] += lanes[lane];
    }
}

lc_status lc_sum_of_squares(lc_span values, const lc_run_options *options, double *sum) {
    int64_t count = values.size / sizeof(float), n_pieces = lc_ceil_div(count, PIECE);
    squaring s = {values.data, count, lc_allocate(n_pieces, sizeof(double))};
    if (!s.sums) return lc_fail_memory();
    lc_status status = lc_pool_run(options->pool, options->n_threads, square_pieces, NULL, &s);
    *sum = 0;
    for (int64_t piece = 0; piece < n_pieces; piece++) *sum += s.sums[piece];
    free(s.sums);
    return status;
}

typedef struct {
    lc_update rule;
    int64_t count;
    float *values, *gradients, *moments[2];
} updating;

// An average that only decays would end among the subnormal numbers, which are slow.
static inline float flushed(float x) { return fabsf(x) < 0x1p-110f ? 0 : x; }

static void adam(lc_update r, int count, float *restrict values, const float *restrict gradients,
                 float *restrict means, float *restrict squares) {
    for (int i = 0; i < count; i++) {
        float g = gradients[i] * r.gradient_scale;
        means[i] = flushed(means[i] * r.keep[0] + g * r.take[0]);
        squares[i] = flushed(squares[i] * r.keep[1] + g * g * r.take[1]);
        values[i] = values[i] * r.shrink -
                    r.rate * means[i] / (sqrtf(squares[i]) * r.root_scale + r.epsilon);
    }
}

static void descend(lc_update r, int count, float *restrict values, const float *restrict gradients,
                    float *restrict velocities) {
    for (int i = 0; i < count; i++) {
        float g = gradients[i] * r.gradient_scale + values[i] * r.decay;
        if (velocities) g = velocities[i] = flushed(velocities[i] * r.keep[0] + g);
        values[i] -= r.rate * g;
    }
}

static void update_pieces(lc_worker *worker, void *data) {
    const updating *u = data;
    for (int64_t piece; lc_claim(worker, lc_ceil_div(u->count, PIECE), &piece);) {
        int64_t at = piece * PIECE, count = lc_min(PIECE, u->count - at);
        if (u->moments[1])
            adam(u->rule, count, u->values + at, u->gradients + at, u->moments[0] + at,
                 u->moments[1] + at);
        else
            descend(u->rule, count, u->values + at, u->gradients + at,
                    u->moments[0] ? u->moments[0] + at : NULL);
    }
}

lc_status lc_update_parameters(const lc_update *rule, const lc_span *arrays, int n_arrays,
                               const lc_run_options *options) {
    bool alike = n_arrays >= 2 && n_arrays <= 4;
    for (int i = 1; alike && i < n_arrays; i++) alike = arrays[i].size == arrays[0].size;
    if (!alike) return lc_fail(LC_BAD_ARGUMENT, "an update takes two to four arrays of one size");
    updating u = {*rule, arrays[0].size / sizeof(float), arrays[0].data, arrays[1].data, {NULL}};
    for (int i = 2; i < n_arrays; i++) u.moments[i - 2] = arrays[i].data;
    return lc_pool_run(options->pool, options->n_threads, update_pieces, NULL, &u);
}
