cdef class Sampler(Handle):
    """Samples tokens from logits. It keeps the GIL, which is what lets threads share one."""

    cdef size_t row_size

    def __cinit__(
        self, int n_vocab, bias_tokens, biases,
        float repeat_penalty, float temperature, int top_k, double top_p, double min_p,
    ):
        cdef Spans given = Spans([bias_tokens, biases])
        cdef size_t count = given.spans[0].size // 4
        cdef c.lc_sampling settings = c.lc_sampling(
            <int32_t *>given.spans[0].data, <float *>given.sized(1, 4 * count), count,
            repeat_penalty, temperature, top_k, top_p, min_p,
        )
        check(c.lc_sampler_new(&settings, n_vocab, <c.lc_sampler **>&self.pointer))
        self.row_size = 4 * <size_t>n_vocab

    cdef c.lc_sampler_input choice(self, Spans given) except *:
        cdef c.lc_span recent = given.spans[1]
        return c.lc_sampler_input(
            <float *>given.sized(0, self.row_size), <int32_t *>recent.data, recent.size // 4
        )

    def draw(self, logits, recent, uint64_t seed, uint64_t step):
        cdef Spans given = Spans([logits, recent])
        cdef c.lc_sampler_input choice = self.choice(given)
        cdef int32_t token
        check(c.lc_sampler_draw(<c.lc_sampler *>self.get(), &choice, seed, step, &token))
        return token

    def probs(self, logits, recent, out):
        cdef Spans given = Spans([logits, recent]), target = Spans([out], True)
        cdef c.lc_sampler_input choice = self.choice(given)
        cdef float *probs = <float *>target.sized(0, self.row_size)
        check(c.lc_sampler_probs(<c.lc_sampler *>self.get(), &choice, probs))


def log_sum_exp(logits, out):
    cdef size_t rows = logits.shape[0], cols = logits.shape[1]
    cdef Spans given = Spans([logits]), target = Spans([out], True)
    check(c.lc_log_sum_exp(
        <float *>given.sized(0, 4 * rows * cols), rows, cols, <double *>target.sized(0, 8 * rows)
    ))
