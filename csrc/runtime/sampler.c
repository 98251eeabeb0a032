// Sampling a token from logits. A token's weight is its unnormalised probability, which is 1 for
// the likeliest.
#include <fenv.h>
#include <stdlib.h>

#include "backends/cpu/kernels/kernels.h"
#include "base/numbers.h"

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

struct lc_sampler {
    lc_object object;
    const lc_kernels *kernels;
    lc_sampling settings;
    int n_vocab;
    void *memory;
    int32_t *bias_tokens;
    float *biases, *scores; // `scores` is [n_vocab]: the adjusted logits, and then the weights
    float *chunk_sums;      // the sum of the weights of each SUM_CHUNK tokens
    bool *penalised;        // [n_vocab], all false between calls
    candidate *candidates;
    int n_candidates;
};

static size_t lay_out(lc_sampler *s, void *base) {
    lc_bump bump = {base, 0};
    s->bias_tokens = lc_bump_alloc(&bump, s->settings.n_biases * sizeof(int32_t));
    s->biases = lc_bump_alloc(&bump, s->settings.n_biases * sizeof(float));
    s->scores = lc_bump_alloc(&bump, s->n_vocab * sizeof(float));
    s->chunk_sums = lc_bump_alloc(&bump, lc_ceil_div(s->n_vocab, SUM_CHUNK) * sizeof(float));
    s->penalised = lc_bump_alloc(&bump, s->n_vocab * sizeof(bool));
    s->candidates = lc_bump_alloc(&bump, (s->n_vocab + (size_t)1) * sizeof(candidate));
    return bump.used;
}

static lc_status check_tokens(const int32_t *tokens, int64_t count, int n_vocab) {
    for (int64_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= n_vocab)
            return lc_fail(LC_BAD_ARGUMENT, "token id %d is outside the vocabulary of %d",
                           tokens[i], n_vocab);
    return LC_OK;
}

static void destroy_sampler(void *sampler) { free(((lc_sampler *)sampler)->memory); }

lc_status lc_sampler_new(const lc_sampling *settings, int n_vocab, lc_sampler **result) {
    if (n_vocab < 1) return lc_fail(LC_BAD_ARGUMENT, "there are no logits");
    if (!(settings->temperature >= 0 && settings->repeat_penalty > 0 && settings->top_k >= 0 &&
          settings->top_p >= 0 && settings->top_p <= 1 && settings->min_p <= 1 &&
          settings->n_biases >= 0))
        return lc_fail(LC_BAD_ARGUMENT, "a sampling setting is out of range");
    LC_TRY(check_tokens(settings->bias_tokens, settings->n_biases, n_vocab));
    const lc_kernels *kernels;
    LC_TRY(lc_kernels_select(&kernels));
    lc_sampler *s = lc_object_new(sizeof *s, LC_KIND_SAMPLER, destroy_sampler);
    if (!s) return lc_fail_memory();
    s->kernels = kernels;
    s->settings = *settings;
    s->n_vocab = n_vocab;
    if (!(s->memory = lc_allocate(1, lay_out(s, NULL)))) {
        lc_release(s);
        return lc_fail_memory();
    }
    lay_out(s, s->memory);
    for (int i = 0; i < settings->n_biases; i++) {
        s->bias_tokens[i] = settings->bias_tokens[i];
        s->biases[i] = settings->biases[i];
    }
    *result = s;
    return LC_OK;
}

// Copies the logits to `scores`, and applies the biases and the repetition penalty.
static void adjust_scores(lc_sampler *s, const lc_sampler_input *input) {
    memcpy(s->scores, input->logits, s->n_vocab * sizeof(float));
    for (int i = 0; i < s->settings.n_biases; i++) s->scores[s->bias_tokens[i]] += s->biases[i];
    float penalty = s->settings.repeat_penalty;
    for (int64_t i = 0; i < input->n_recent; i++) {
        int32_t token = input->recent[i];
        float score = s->scores[token];
        if (!s->penalised[token]) s->scores[token] = score > 0 ? score / penalty : score * penalty;
        s->penalised[token] = true;
    }
    for (int64_t i = 0; i < input->n_recent; i++) s->penalised[input->recent[i]] = false;
}

static double sum_weights(const candidate *candidates, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += weight_of(candidates[i]);
    return sum;
}

// Keeps the fewest likeliest candidates whose count, or else whose weight, reaches `goal`. It is a
// quickselect, so nothing is sorted.
static void keep_top(lc_sampler *s, bool by_count, double goal) {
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
static void gather_candidates(lc_sampler *s, float min_weight) {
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
static void gather_top(lc_sampler *s, bool by_count, double goal, float min_weight) {
    for (float threshold = 0x1p-8f;; threshold = threshold > 0x1p-20f ? threshold / 16 : 0) {
        gather_candidates(s, fmaxf(threshold, min_weight));
        if (threshold <= min_weight ||
            (by_count ? s->n_candidates : sum_weights(s->candidates, s->n_candidates)) >= goal)
            break;
    }
    keep_top(s, by_count, goal);
}

// Leaves the candidates that pass top-k, top-p and min-p. `total` is the sum of all the weights.
static void filter(lc_sampler *s, double total) {
    const lc_sampling *settings = &s->settings;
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

// Finds the tokens that may be drawn, with their weights. There is at least one.
static lc_status find_candidates(lc_sampler *s, const lc_sampler_input *input) {
    LC_TRY(check_tokens(input->recent, input->n_recent, s->n_vocab));
    adjust_scores(s, input);
    float best = s->kernels->maximum(s->scores, s->n_vocab);
    bool greedy = s->settings.temperature < 0x1p-126f;
    int first_best = 0;
    if (greedy)
        while (first_best < s->n_vocab && s->scores[first_best] != best) first_best++;
    // Greedy choices sum the weights too, because the sum is what shows a NaN.
    float scale = greedy ? 1 : 1 / s->settings.temperature;
    double total = 0;
    for (int i = 0; i < s->n_vocab; i += SUM_CHUNK)
        total += s->chunk_sums[i / SUM_CHUNK] = s->kernels->exponentials(
            s->scores + i, lc_min(SUM_CHUNK, s->n_vocab - i), best, scale, s->scores + i);
    if (!(total >= 1))
        return lc_fail(LC_BAD_ARGUMENT, "cannot sample: the logits hold NaN or infinity, or every "
                                        "token is ruled out");
    if (greedy) {
        s->candidates[0] = candidate_of(1, first_best);
        s->n_candidates = 1;
    } else {
        filter(s, total);
    }
    return LC_OK;
}

lc_status lc_sampler_draw(lc_sampler *s, const lc_sampler_input *input, uint64_t seed,
                          uint64_t step, int32_t *token) {
    fenv_t callers = lc_default_float_modes();
    lc_status status = find_candidates(s, input);
    if (status == LC_OK) {
        uint64_t random = lc_mix64(lc_mix64(seed) + (step + 1) * 0x9e3779b97f4a7c15u);
        double left = (random >> 11) * 0x1p-53 * sum_weights(s->candidates, s->n_candidates);
        int i = 0;
        while (i + 1 < s->n_candidates && (left -= weight_of(s->candidates[i])) >= 0) i++;
        *token = token_of(s->candidates[i]);
    }
    fesetenv(&callers);
    return status;
}

lc_status lc_sampler_probs(lc_sampler *s, const lc_sampler_input *input, float *probs) {
    fenv_t callers = lc_default_float_modes();
    lc_status status = find_candidates(s, input);
    if (status == LC_OK) {
        double total = sum_weights(s->candidates, s->n_candidates);
        memset(probs, 0, s->n_vocab * sizeof(float));
        for (int i = 0; i < s->n_candidates; i++)
            probs[token_of(s->candidates[i])] = weight_of(s->candidates[i]) / total;
    }
    fesetenv(&callers);
    return status;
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
