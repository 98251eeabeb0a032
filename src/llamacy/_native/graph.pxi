cdef int set_symbols(int64_t *symbols, values) except -1:
    if len(values) > c.LC_MAX_SYMBOLS:
        raise ValueError(f"a graph has at most {c.LC_MAX_SYMBOLS} open row counts")
    for i in range(c.LC_MAX_SYMBOLS):
        symbols[i] = values[i] if i < len(values) else 0
    return 0


cdef class Graph(Handle):
    def __cinit__(self):
        check(c.lc_graph_new(<c.lc_graph **>&self.pointer))

    def input(self, shape):
        cdef c.lc_shape native = to_shape(shape)
        cdef int value
        check(c.lc_graph_input(<c.lc_graph *>self.get(), native, &value))
        return value

    def constant(self, Tensor tensor not None):
        cdef int value
        check(c.lc_graph_constant(<c.lc_graph *>self.get(), <c.lc_tensor *>tensor.get(), &value))
        return value

    def output(self, int value):
        check(c.lc_graph_output(<c.lc_graph *>self.get(), value))

    def shape(self, int value):
        cdef c.lc_shape shape
        check(c.lc_graph_shape(<c.lc_graph *>self.get(), value, &shape))
        return shape.type, <bint>shape.packed, shape.rows, shape.cols

    def apply(self, str op not None, operands, params):
        if len(operands) > c.LC_MAX_OPERANDS or len(params) > c.LC_MAX_PARAMS:
            raise ValueError(f"{op}: too many operands or parameters")
        cdef c.lc_call call
        for i in range(c.LC_MAX_OPERANDS):
            absent = i >= len(operands) or operands[i] is None
            call.operands[i] = c.LC_ABSENT if absent else operands[i]
        for i in range(c.LC_MAX_PARAMS):
            call.params[i] = params[i] if i < len(params) else 0
        name = op.encode()
        check(c.lc_graph_apply(<c.lc_graph *>self.get(), name, &call))
        return tuple([call.results[i] for i in range(call.n_results)])


cdef class Plan(Handle):
    def __cinit__(self, Graph graph not None, symbols):
        cdef c.lc_bindings bindings
        set_symbols(bindings.symbols, symbols)
        check(c.lc_plan_new(
            <c.lc_graph *>graph.get(), bindings.symbols, <c.lc_plan **>&self.pointer
        ))

    @property
    def size(self):
        return c.lc_plan_size(<c.lc_plan *>self.get())


cdef class Scheduler(Handle):
    def __cinit__(self, Backend backend not None):
        check(c.lc_scheduler_new(<c.lc_backend *>backend.get(), <c.lc_scheduler **>&self.pointer))

    def run(self, Graph graph not None, symbols, inputs, outputs, Pool pool, int n_threads):
        cdef Spans sources = Spans(inputs), targets = Spans(outputs, True)
        cdef c.lc_bindings bindings
        set_symbols(bindings.symbols, symbols)
        bindings.inputs, bindings.n_inputs = sources.spans, sources.count
        bindings.outputs, bindings.n_outputs = targets.spans, targets.count
        cdef Call call = Call(pool, n_threads)
        cdef Handle held = self.hold(), held_graph = graph.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_scheduler_run(
                <c.lc_scheduler *>held.pointer, <c.lc_graph *>held_graph.pointer,
                &bindings, &call.workers,
            )
        call.finish(status)
