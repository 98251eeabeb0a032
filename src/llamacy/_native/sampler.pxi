cdef class SamplingSettings:
    """The settings of a draw. They never change, so threads may share them."""

    cdef c.lc_sampling native
    cdef Spans biases

    def __cinit__(
        self, bias_tokens, biases, float repeat_penalty, float presence_penalty,
        float frequency_penalty, float temperature, int top_k, double top_p, double min_p,
    ):
        self.biases = Spans([bias_tokens, biases])
        cdef size_t count = self.biases.spans[0].size // 4
        self.native = c.lc_sampling(
            <int32_t *>self.biases.spans[0].data, <float *>self.biases.sized(1, 4 * count), count,
            repeat_penalty, presence_penalty, frequency_penalty, temperature, top_k, top_p, min_p,
        )


cdef class Sampler(Handle):
    """Samples tokens from logits. A draw has the fields of lc_draw, in order."""

    cdef size_t row_size

    def __cinit__(self, int n_vocab):
        check(c.lc_sampler_new(n_vocab, <c.lc_sampler **>&self.pointer))
        self.row_size = 4 * <size_t>n_vocab

    cdef object to_native(self, draw, c.lc_draw *native):
        """Fills in `native`, and returns what must stay alive for as long as that is used."""
        cdef SamplingSettings settings = <SamplingSettings?>draw[0]
        cdef Spans given = Spans(draw[1:5])
        native[0] = c.lc_draw(
            &settings.native, <float *>given.sized(0, self.row_size),
            given.spans[1], given.spans[2], given.spans[3], draw[5], draw[6],
        )
        return settings, given

    def draw(self, list draws not None, Call call not None):
        """Returns a token for each draw, or -1 where its logits allow no choice."""
        cdef int count = len(draws)
        cdef bytearray memory = bytearray(count * (sizeof(c.lc_draw) + sizeof(int32_t)))
        cdef c.lc_draw *native = <c.lc_draw *><char *>memory
        cdef int32_t *tokens = <int32_t *>(native + count)
        _owners = [self.to_native(draws[i], &native[i]) for i in range(count)]
        cdef const c.lc_run_options *options = call.start()
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_sampler_draw(<c.lc_sampler *>held.pointer, native, count, options, tokens)
        call.finish(status)
        return [tokens[i] for i in range(count)]

    def probs(self, draw, out):
        cdef c.lc_draw native
        cdef Spans target = Spans([out], True)
        _owner = self.to_native(draw, &native)
        cdef float *probs = <float *>target.sized(0, self.row_size)
        check(c.lc_sampler_probs(<c.lc_sampler *>self.get(), &native, probs))


def log_sum_exp(logits, out):
    cdef size_t rows = logits.shape[0], cols = logits.shape[1]
    cdef Spans given = Spans([logits]), target = Spans([out], True)
    check(c.lc_log_sum_exp(
        <float *>given.sized(0, 4 * rows * cols), rows, cols, <double *>target.sized(0, 8 * rows)
    ))
