// The optimizers' updates, in place. Elements are independent, so the thread count changes no
// result.
#include <math.h>
#include <stdlib.h>

#include "base/pool.h"

enum { CHUNK = 1 << 14, LANES = 8 };

typedef struct {
    const float *values;
    int64_t count;
    double *sums; // one for each chunk, to be added in order
} squares_job;

static void sum_chunks(lc_worker *worker, void *data) {
    const squares_job *s = data;
    for (int64_t chunk; lc_claim(worker, lc_ceil_div(s->count, CHUNK), &chunk);) {
        const float *x = s->values + chunk * CHUNK;
        int64_t count = lc_min(CHUNK, s->count - chunk * CHUNK), i = 0;
        double lanes[LANES] = {0};
        for (; i + LANES <= count; i += LANES)
            for (int lane = 0; lane < LANES; lane++)
                lanes[lane] += (double)x[i + lane] * x[i + lane];
        for (; i < count; i++) lanes[0] += (double)x[i] * x[i];
        for (int lane = 0; lane < LANES; lane++) s->sums[chunk] += lanes[lane];
    }
}

lc_status lc_sum_of_squares(lc_span values, const lc_run_options *options, double *sum) {
    int64_t count = values.size / sizeof(float), n_chunks = lc_ceil_div(count, CHUNK);
    squares_job s = {values.data, count, lc_allocate(n_chunks, sizeof(double))};
    if (!s.sums) return lc_fail_memory();
    lc_status status = lc_pool_run(options->pool, options->n_threads, sum_chunks, NULL, &s);
    *sum = 0;
    for (int64_t chunk = 0; chunk < n_chunks; chunk++) *sum += s.sums[chunk];
    free(s.sums);
    return status;
}

typedef struct {
    lc_update rule;
    int64_t count;
    float *values, *gradients, *moments[2];
} update_job;

// Flushes tiny values to 0. A moment that only decays would otherwise end among the subnormal
// numbers, which are slow.
static inline float flush_to_zero(float x) { return fabsf(x) < 0x1p-110f ? 0 : x; }

static void adamw(lc_update r, int count, float *restrict values, const float *restrict gradients,
                  float *restrict means, float *restrict squares) {
    for (int i = 0; i < count; i++) {
        float g = gradients[i] * r.gradient_scale;
        means[i] = flush_to_zero(means[i] * r.keep[0] + g * r.take[0]);
        squares[i] = flush_to_zero(squares[i] * r.keep[1] + g * g * r.take[1]);
        values[i] = values[i] * r.shrink -
                    r.rate * means[i] / (sqrtf(squares[i]) * r.root_scale + r.epsilon);
    }
}

static void sgd(lc_update r, int count, float *restrict values, const float *restrict gradients,
                float *restrict velocities) {
    for (int i = 0; i < count; i++) {
        float g = gradients[i] * r.gradient_scale + values[i] * r.decay;
        if (velocities) g = velocities[i] = flush_to_zero(velocities[i] * r.keep[0] + g);
        values[i] -= r.rate * g;
    }
}

static void update_chunks(lc_worker *worker, void *data) {
    const update_job *u = data;
    for (int64_t chunk; lc_claim(worker, lc_ceil_div(u->count, CHUNK), &chunk);) {
        int64_t at = chunk * CHUNK, count = lc_min(CHUNK, u->count - at);
        if (u->moments[1])
            adamw(u->rule, count, u->values + at, u->gradients + at, u->moments[0] + at,
                  u->moments[1] + at);
        else
            sgd(u->rule, count, u->values + at, u->gradients + at,
                u->moments[0] ? u->moments[0] + at : NULL);
    }
}

lc_status lc_update_parameters(const lc_update *rule, const lc_span *arrays, int n_arrays,
                               const lc_run_options *options) {
    bool valid = n_arrays >= 2 && n_arrays <= 4;
    for (int i = 1; valid && i < n_arrays; i++) valid = arrays[i].size == arrays[0].size;
    if (!valid) return lc_fail(LC_BAD_ARGUMENT, "an update takes two to four arrays of one size");
    update_job u = {*rule, arrays[0].size / sizeof(float), arrays[0].data, arrays[1].data, {NULL}};
    for (int i = 2; i < n_arrays; i++) u.moments[i - 2] = arrays[i].data;
    return lc_pool_run(options->pool, options->n_threads, update_chunks, NULL, &u);
}
