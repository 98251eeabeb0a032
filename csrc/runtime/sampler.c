// Sampling a token from logits. A token's weight is its unnormalised probability, which is 1 for
// the likeliest.
#include <fenv.h>
#include <stdlib.h>

#include "backends/cpu/kernels/kernels.h"
#include "base/numbers.h"
#include "base/pool.h"
#include "graph/run.h"

// Weights are summed as floats in chunks this short, and the chunks' sums as doubles, for accuracy.
enum { SUM_CHUNK = 128 };

// A sort key with a weight's bits above the token's inverted id, so that a larger key is a likelier
// token and, of two equally likely ones, the earlier.
typedef uint64_t candidate;

static candidate candidate_of(float weight, int32_t token) {
    return (uint64_t)lc_bits(weight) << 32 | (uint32_t)~token;
}
static float weight_of(candidate c) { return lc_from_bits(c >> 32); }
static int32_t token_of(candidate c) { return (int32_t)~(uint32_t)c; }

// The working memory in which one thread makes its draws, one after another.
typedef struct {
    const lc_kernels *kernels;
    int n_vocab;
    float *scores;     // [n_vocab]: the adjusted logits, and then the weights
    float *chunk_sums; // the sum of the weights of each SUM_CHUNK tokens
    int32_t *counts;   // [n_vocab]: how often each token is among those penalised; 0 between uses
    candidate *candidates;
    int n_candidates;
} scratch;

struct lc_sampler {
    lc_object object;
    const lc_kernels *kernels;
    int n_vocab;
    atomic_bool busy;
    void *memory[LC_MAX_THREADS]; // for each thread's scratch, once it has been needed
};

static size_t lay_out(scratch *s, void *base) {
    lc_bump bump = {base, 0};
    s->scores = lc_bump_alloc(&bump, s->n_vocab * sizeof(float));
    s->chunk_sums = lc_bump_alloc(&bump, lc_ceil_div(s->n_vocab, SUM_CHUNK) * sizeof(float));
    s->counts = lc_bump_alloc(&bump, s->n_vocab * sizeof(int32_t));
    s->candidates = lc_bump_alloc(&bump, (s->n_vocab + (size_t)1) * sizeof(candidate));
    return bump.used;
}

static scratch scratch_of(const lc_sampler *sampler, int thread) {
    scratch s = {.kernels = sampler->kernels, .n_vocab = sampler->n_vocab};
    lay_out(&s, sampler->memory[thread]);
    return s;
}

static void destroy_sampler(void *object) {
    lc_sampler *sampler = object;
    for (int i = 0; i < LC_MAX_THREADS; i++) free(sampler->memory[i]);
}

lc_status lc_sampler_new(int n_vocab, lc_sampler **result) {
    if (n_vocab < 1) return lc_fail(LC_BAD_ARGUMENT, "there are no logits");
    const lc_kernels *kernels;
    LC_TRY(lc_kernels_select(&kernels));
    lc_sampler *sampler = lc_object_new(sizeof *sampler, LC_KIND_SAMPLER, destroy_sampler);
    if (!sampler) return lc_fail_memory();
    sampler->kernels = kernels;
    sampler->n_vocab = n_vocab;
    *result = sampler;
    return LC_OK;
}

// ---- Adjusting the logits ----

static void apply_mask(scratch *s, lc_span allowed) {
    const uint8_t *bytes = allowed.data;
    for (int64_t first = 0; first < s->n_vocab; first += 8) {
        unsigned bits = (size_t)first / 8 < allowed.size ? bytes[first / 8] : 0;
        for (int i = 0; bits != 0xff && i < lc_min(8, s->n_vocab - first); i++)
            if (!(bits >> i & 1)) s->scores[first + i] = -INFINITY;
    }
}

// Penalises each distinct token of the list once: by a ratio, then by a term that grows with its
// count.
static void penalise(scratch *s, lc_span list, float ratio, float presence, float frequency) {
    const int32_t *tokens = list.data, *end = tokens + list.size / sizeof *tokens;
    for (const int32_t *token = tokens; token < end; token++) s->counts[*token]++;
    for (const int32_t *token = tokens; token < end; token++) {
        if (!s->counts[*token]) continue;
        float score = s->scores[*token], term = fmaf(s->counts[*token], frequency, presence);
        s->scores[*token] = (score > 0 ? score / ratio : score * ratio) - term;
        s->counts[*token] = 0;
    }
}

static void adjust_scores(scratch *s, const lc_draw *draw) {
    const lc_sampling *settings = draw->settings;
    memcpy(s->scores, draw->logits, s->n_vocab * sizeof(float));
    if (draw->allowed.size) apply_mask(s, draw->allowed);
    for (int i = 0; i < settings->n_biases; i++)
        s->scores[settings->bias_tokens[i]] += settings->biases[i];
    if (draw->recent.size) penalise(s, draw->recent, settings->repeat_penalty, 0, 0);
    if (draw->generated.size)
        penalise(s, draw->generated, 1, settings->presence_penalty, settings->frequency_penalty);
}

// ---- Finding the candidates ----

static double sum_weights(const candidate *candidates, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += weight_of(candidates[i]);
    return sum;
}

// Keeps the fewest likeliest candidates whose count, or else whose weight, reaches `goal`. It is a
// quickselect, so nothing is sorted.
static void keep_top(scratch *s, bool by_count, double goal) {
    candidate *all = s->candidates;
    int low = 0, high = s->n_candidates; // all below `low` stay, and the cut is in (low, high]
    for (uint64_t random = 1; high - low > 1;) {
        random = random * 6364136223846793005u + 1;
        int chosen = low + (random >> 33) % (high - low), split = low;
        candidate pivot = all[chosen];
        for (int i = low; i < high; i++) {
            candidate c = all[i];
            all[i] = all[split];
            all[split] = c;
            split += c > pivot;
        }
        if (split == low) continue;
        double above = by_count ? split - low : sum_weights(all + low, split - low);
        if (above >= goal) high = split;
        else goal -= above, low = split;
    }
    s->n_candidates = high;
}

// Makes a candidate of each token whose weight is at least `min_weight`, in order of id.
static void gather_candidates(scratch *s, float min_weight) {
    int count = 0;
    for (int first = 0; first < s->n_vocab; first += SUM_CHUNK) {
        if (s->chunk_sums[first / SUM_CHUNK] < min_weight) continue;
        for (int token = first; token < lc_min(first + SUM_CHUNK, s->n_vocab); token++) {
            s->candidates[count] = candidate_of(s->scores[token], token);
            count += s->scores[token] >= min_weight;
        }
    }
    s->n_candidates = count;
}

// Gathers the top-k or top-p candidates. Most of a vocabulary is far too unlikely to matter, so a
// threshold is lowered in steps until enough tokens pass it to reach the goal.
static void gather_top(scratch *s, bool by_count, double goal, float min_weight) {
    for (float threshold = 0x1p-8f;; threshold = threshold > 0x1p-20f ? threshold / 16 : 0) {
        gather_candidates(s, fmaxf(threshold, min_weight));
        if (threshold <= min_weight ||
            (by_count ? s->n_candidates : sum_weights(s->candidates, s->n_candidates)) >= goal)
            break;
    }
    keep_top(s, by_count, goal);
}

// Leaves the candidates that pass top-k, top-p and min-p. `total` is the sum of all the weights.
static void filter(scratch *s, const lc_sampling *settings, double total) {
    // The likeliest token weighs 1, so this is just under min-p's own threshold.
    float min_weight = fmaxf(0.99 * settings->min_p, 0x1p-126f);
    if (settings->top_k > 0 && settings->top_k < s->n_vocab) {
        gather_top(s, true, settings->top_k, 0x1p-126f);
        if (settings->top_p < 1)
            keep_top(s, false, settings->top_p * sum_weights(s->candidates, s->n_candidates));
    } else if (settings->top_p < 1) {
        gather_top(s, false, settings->top_p * total, min_weight);
    } else {
        gather_candidates(s, min_weight);
    }
    // The survivors are gathered again in order of id, so that a draw does not depend on how the
    // candidates were found.
    candidate cutoff = UINT64_MAX;
    for (int i = 0; i < s->n_candidates; i++)
        if (s->candidates[i] < cutoff && weight_of(s->candidates[i]) >= settings->min_p)
            cutoff = s->candidates[i];
    gather_candidates(s, weight_of(cutoff));
    int kept = 0;
    for (int i = 0; i < s->n_candidates; i++)
        if (s->candidates[i] >= cutoff) s->candidates[kept++] = s->candidates[i];
    s->n_candidates = kept;
}

// Finds the tokens that may be drawn, with their weights, and tells whether there are any.
static bool find_candidates(scratch *s, const lc_draw *draw) {
    adjust_scores(s, draw);
    float best = s->kernels->maximum(s->scores, s->n_vocab);
    bool greedy = draw->settings->temperature < 0x1p-126f;
    int first_best = 0;
    if (greedy)
        while (first_best < s->n_vocab && s->scores[first_best] != best) first_best++;
    // Greedy choices sum the weights too, because the sum is what shows a NaN.
    float scale = greedy ? 1 : 1 / draw->settings->temperature;
    double total = 0;
    for (int i = 0; i < s->n_vocab; i += SUM_CHUNK)
        total += s->chunk_sums[i / SUM_CHUNK] = s->kernels->exponentials(
            s->scores + i, lc_min(SUM_CHUNK, s->n_vocab - i), best, scale, s->scores + i);
    if (!(total >= 1)) return false;
    if (greedy) {
        s->candidates[0] = candidate_of(1, first_best);
        s->n_candidates = 1;
    } else {
        filter(s, draw->settings, total);
    }
    return true;
}

// ---- Drawing ----

static int32_t draw_token(scratch *s, const lc_draw *draw) {
    if (!find_candidates(s, draw)) return -1;
    uint64_t random = lc_mix64(lc_mix64(draw->seed) + (draw->step + 1) * 0x9e3779b97f4a7c15u);
    double left = (random >> 11) * 0x1p-53 * sum_weights(s->candidates, s->n_candidates);
    int i = 0;
    while (i + 1 < s->n_candidates && (left -= weight_of(s->candidates[i])) >= 0) i++;
    return token_of(s->candidates[i]);
}

static lc_status check_tokens(const int32_t *tokens, int64_t count, int n_vocab) {
    for (int64_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= n_vocab)
            return lc_fail(LC_BAD_ARGUMENT, "token id %d is outside the vocabulary of %d",
                           tokens[i], n_vocab);
    return LC_OK;
}

static lc_status check_draw(const lc_draw *draw, int n_vocab) {
    const lc_sampling *settings = draw->settings;
    if (!(settings->temperature >= 0 && settings->repeat_penalty > 0 && settings->top_k >= 0 &&
          settings->top_p >= 0 && settings->top_p <= 1 && settings->min_p <= 1 &&
          settings->n_biases >= 0))
        return lc_fail(LC_BAD_ARGUMENT, "a sampling setting is out of range");
    LC_TRY(check_tokens(settings->bias_tokens, settings->n_biases, n_vocab));
    LC_TRY(check_tokens(draw->recent.data, draw->recent.size / sizeof(int32_t), n_vocab));
    return check_tokens(draw->generated.data, draw->generated.size / sizeof(int32_t), n_vocab);
}

// Checks the draws, and marks the sampler busy, with scratch for so many threads.
static lc_status enter(lc_sampler *sampler, const lc_draw *draws, int n_draws, int n_threads) {
    for (int i = 0; i < n_draws; i++) LC_TRY(check_draw(&draws[i], sampler->n_vocab));
    if (atomic_exchange(&sampler->busy, true))
        return lc_fail(LC_BUSY, "the sampler is inside another call");
    size_t size = lay_out(&(scratch){.n_vocab = sampler->n_vocab}, NULL);
    for (int i = 0; i < lc_min(n_threads, LC_MAX_THREADS); i++) {
        if (sampler->memory[i] || (sampler->memory[i] = lc_allocate(1, size))) continue;
        atomic_store(&sampler->busy, false);
        return lc_fail_memory();
    }
    return LC_OK;
}

typedef struct {
    const lc_sampler *sampler;
    const lc_draw *draws;
    int n_draws;
    int32_t *tokens;
    lc_control control;
} draw_job;

static void draw_share(lc_worker *worker, void *data) {
    const draw_job *job = data;
    scratch s = scratch_of(job->sampler, worker->index);
    for (int64_t i; lc_claim(worker, job->n_draws, &i);)
        job->tokens[i] = draw_token(&s, &job->draws[i]);
}

static bool should_stop_waiting(void *data) { return lc_should_stop(&((draw_job *)data)->control); }

lc_status lc_sampler_draw(lc_sampler *sampler, const lc_draw *draws, int n_draws,
                          const lc_run_options *options, int32_t *tokens) {
    int n_threads = lc_max(1, lc_min(options->n_threads, n_draws));
    LC_TRY(enter(sampler, draws, n_draws, n_threads));
    draw_job job = {sampler, draws, n_draws, tokens, lc_control_start(options, NULL)};
    lc_status status = lc_pool_run(options->pool, n_threads, draw_share, should_stop_waiting, &job);
    atomic_store(&sampler->busy, false);
    return status;
}

lc_status lc_sampler_probs(lc_sampler *sampler, const lc_draw *draw, float *probs) {
    LC_TRY(enter(sampler, draw, 1, 1));
    fenv_t callers = lc_default_float_modes();
    scratch s = scratch_of(sampler, 0);
    memset(probs, 0, s.n_vocab * sizeof(float));
    if (find_candidates(&s, draw)) {
        double total = sum_weights(s.candidates, s.n_candidates);
        for (int i = 0; i < s.n_candidates; i++)
            probs[token_of(s.candidates[i])] = weight_of(s.candidates[i]) / total;
    }
    fesetenv(&callers);
    atomic_store(&sampler->busy, false);
    return LC_OK;
}

lc_status lc_log_sum_exp(const float *logits, int64_t n_rows, int64_t n_cols, double *results) {
    const lc_kernels *kernels;
    LC_TRY(lc_kernels_select(&kernels));
    fenv_t callers = lc_default_float_modes();
    for (int64_t row = 0; row < n_rows; row++, logits += n_cols) {
        float best = kernels->maximum(logits, n_cols), weights[SUM_CHUNK];
        double total = 0;
        for (int64_t i = 0; i < n_cols; i += SUM_CHUNK)
            total +=
                kernels->exponentials(logits + i, lc_min(SUM_CHUNK, n_cols - i), best, 1, weights);
        results[row] = total >= 1 ? best + lc_log(total) : NAN;
    }
    fesetenv(&callers);
    return LC_OK;
}
