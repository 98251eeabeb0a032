// Choosing a token from logits.
#include <fenv.h>
#include <stdlib.h>

#include "backends/cpu/kernels/kernels.h"
#include "base/numbers.h"

// Sums of many weights are kept in doubles, over runs that a float sums accurately.
enum { RUN = 128 };

// A weight's bits above the token's id inverted, so that a larger key is a likelier token, and
// of two equally likely ones the earlier.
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
    float *biases, *scores;
    float *run_totals; // of the weights of each RUN tokens
    bool *penalised;
    candidate *candidates;
    int n_candidates;
};

static size_t lay_out(lc_sampler *s, void *base) {
    lc_carver carver = {base, 0};
    s->bias_tokens = lc_carve(&carver, s->settings.n_biases * sizeof(int32_t));
    s->biases = lc_carve(&carver, s->settings.n_biases * sizeof(float));
    s->scores = lc_carve(&carver, s->n_vocab * sizeof(float));
    s->run_totals = lc_carve(&carver, lc_ceil_div(s->n_vocab, RUN) * sizeof(float));
    s->penalised = lc_carve(&carver, s->n_vocab * sizeof(bool));
    s->candidates = lc_carve(&carver, (s->n_vocab + (size_t)1) * sizeof(candidate));
    return carver.used;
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

static void adjust_scores(lc_sampler *s, const lc_choice *choice) {
    memcpy(s->scores, choice->logits, s->n_vocab * sizeof(float));
    for (int i = 0; i < s->settings.n_biases; i++) s->scores[s->bias_tokens[i]] += s->biases[i];
    float penalty = s->settings.repeat_penalty;
    for (int64_t i = 0; i < choice->n_recent; i++) {
        int32_t token = choice->recent[i];
        float score = s->scores[token];
        if (!s->penalised[token]) s->scores[token] = score > 0 ? score / penalty : score * penalty;
        s->penalised[token] = true;
    }
    for (int64_t i = 0; i < choice->n_recent; i++) s->penalised[choice->recent[i]] = false;
}

static double sum_weights(const candidate *candidates, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += weight_of(candidates[i]);
    return sum;
}

// Keeps the fewest likeliest candidates whose count, or else whose weight, reaches `goal`.
// A quickselect: nothing is sorted.
static void keep_likeliest(lc_sampler *s, bool by_count, double goal) {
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

static void gather_candidates(lc_sampler *s, float least) {
    int count = 0;
    for (int first = 0; first < s->n_vocab; first += RUN) {
        if (s->run_totals[first / RUN] < least) continue;
        for (int token = first; token < lc_min(first + RUN, s->n_vocab); token++) {
            s->candidates[count] = candidate_of(s->scores[token], token);
            count += s->scores[token] >= least;
        }
    }
    s->n_candidates = count;
}

// Most of a vocabulary is far too unlikely to matter. So the bar is lowered in steps, until enough
// tokens are over it to reach the goal.
static void gather_likeliest(lc_sampler *s, bool by_count, double goal, float least) {
    for (float bar = 0x1p-8f;; bar = bar > 0x1p-20f ? bar / 16 : 0) {
        gather_candidates(s, fmaxf(bar, least));
        if (bar <= least ||
            (by_count ? s->n_candidates : sum_weights(s->candidates, s->n_candidates)) >= goal)
            break;
    }
    keep_likeliest(s, by_count, goal);
}

static void filter(lc_sampler *s, double total) {
    const lc_sampling *settings = &s->settings;
    // The likeliest token weighs 1, so this is just under min-p's own bar.
    float least = fmaxf(0.99 * settings->min_p, 0x1p-126f);
    if (settings->top_k > 0 && settings->top_k < s->n_vocab) {
        gather_likeliest(s, true, settings->top_k, 0x1p-126f);
        if (settings->top_p < 1)
            keep_likeliest(s, false, settings->top_p * sum_weights(s->candidates, s->n_candidates));
    } else if (settings->top_p < 1) {
        gather_likeliest(s, false, settings->top_p * total, least);
    } else {
        gather_candidates(s, least);
    }
    // In order of id, so that a draw does not depend on how the candidates were found.
    candidate weakest = UINT64_MAX;
    for (int i = 0; i < s->n_candidates; i++)
        if (s->candidates[i] < weakest && weight_of(s->candidates[i]) >= settings->min_p)
            weakest = s->candidates[i];
    gather_candidates(s, weight_of(weakest));
    int kept = 0;
    for (int i = 0; i < s->n_candidates; i++)
        if (s->candidates[i] >= weakest) s->candidates[kept++] = s->candidates[i];
    s->n_candidates = kept;
}

// Leaves at least one candidate.
static lc_status find_candidates(lc_sampler *s, const lc_choice *choice) {
    LC_TRY(check_tokens(choice->recent, choice->n_recent, s->n_vocab));
    adjust_scores(s, choice);
    float best = s->kernels->maximum(s->scores, s->n_vocab);
    bool greedy = s->settings.temperature < 0x1p-126f;
    int first_best = 0;
    if (greedy)
        while (first_best < s->n_vocab && s->scores[first_best] != best) first_best++;
    // Greedy choices sum the weights too, because the sum is what shows a NaN.
    float scale = greedy ? 1 : 1 / s->settings.temperature;
    double total = 0;
    for (int i = 0; i < s->n_vocab; i += RUN)
        total += s->run_totals[i / RUN] = s->kernels->exponentials(
            s->scores + i, lc_min(RUN, s->n_vocab - i), best, scale, s->scores + i);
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

lc_status lc_sampler_draw(lc_sampler *s, const lc_choice *choice, uint64_t seed, uint64_t step,
                          int32_t *token) {
    fenv_t callers = lc_default_float_modes();
    lc_status status = find_candidates(s, choice);
    if (status == LC_OK) {
        uint64_t random = lc_scramble(lc_scramble(seed) + (step + 1) * 0x9e3779b97f4a7c15u);
        double left = (random >> 11) * 0x1p-53 * sum_weights(s->candidates, s->n_candidates);
        int i = 0;
        while (i + 1 < s->n_candidates && (left -= weight_of(s->candidates[i])) >= 0) i++;
        *token = token_of(s->candidates[i]);
    }
    fesetenv(&callers);
    return status;
}

lc_status lc_sampler_probs(lc_sampler *s, const lc_choice *choice, float *probs) {
    fenv_t callers = lc_default_float_modes();
    lc_status status = find_candidates(s, choice);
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
        float best = kernels->maximum(logits, n_cols), weights[RUN];
        double total = 0;
        for (int64_t i = 0; i < n_cols; i += RUN)
            total += kernels->exponentials(logits + i, lc_min(RUN, n_cols - i), best, 1, weights);
        results[row] = total >= 1 ? best + lc_log(total) : NAN;
    }
    fesetenv(&callers);
    return LC_OK;
}
