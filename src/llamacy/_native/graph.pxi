cdef c.lc_bindings bindings_of(Spans inputs, Spans outputs, symbols) except *:
    if len(symbols) > c.LC_MAX_SYMBOLS:
        raise ValueError(f"a graph has at most {c.LC_MAX_SYMBOLS} open row counts")
    cdef c.lc_bindings bindings
    for i in range(c.LC_MAX_SYMBOLS):
        bindings.symbols[i] = symbols[i] if i < len(symbols) else 0
    bindings.inputs, bindings.n_inputs = inputs.spans, inputs.count
    bindings.outputs, bindings.n_outputs = outputs.spans, outputs.count
    return bindings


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

    def placeholder(self, shape):
        cdef c.lc_shape native = to_shape(shape)
        cdef int value
        check(c.lc_graph_placeholder(<c.lc_graph *>self.get(), native, &value))
        return value

    def output(self, int value):
        check(c.lc_graph_output(<c.lc_graph *>self.get(), value))

    def shape(self, int value):
        cdef c.lc_shape shape
        check(c.lc_graph_shape(<c.lc_graph *>self.get(), value, &shape))
        return shape.type, <bint>shape.packed, shape.rows, shape.cols

    def apply(self, str name not None, dict operands, dict attributes, bint on_device):
        cdef Op op = OPS[name]
        cdef c.lc_call call
        memset(&call, 0, sizeof(call))
        call.op, call.on_device = op.number, on_device
        op.fill(&call, operands)
        op.fill(&call, attributes)
        check(c.lc_graph_apply(<c.lc_graph *>self.get(), &call))
        return tuple([call.results[i] for i in range(call.n_results)])


cdef class Plan(Handle):
    def __cinit__(self, Graph graph not None, symbols):
        cdef c.lc_bindings bindings = bindings_of(Spans(()), Spans(()), symbols)
        check(c.lc_plan_new(
            <c.lc_graph *>graph.get(), bindings.symbols, <c.lc_plan **>&self.pointer
        ))

    @property
    def size(self):
        return c.lc_plan_size(<c.lc_plan *>self.get())


cdef class Scheduler(Handle):
    def __cinit__(self, Backend host not None, Backend device):
        check(c.lc_scheduler_new(
            <c.lc_backend *>host.get(), NULL if device is None else <c.lc_backend *>device.get(),
            <c.lc_scheduler **>&self.pointer,
        ))

    def run(self, Graph graph not None, symbols, inputs, outputs, Call call not None):
        cdef Spans given = Spans(inputs), results = Spans(outputs, True)
        cdef c.lc_bindings bindings = bindings_of(given, results, symbols)
        cdef const c.lc_run_options *options = call.start()
        cdef Handle held = self.hold(), held_graph = graph.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_scheduler_run(
                <c.lc_scheduler *>held.pointer, <c.lc_graph *>held_graph.pointer,
                &bindings, options,
            )
        call.finish(status)

    def reserve(self, Graph graph not None, symbols):
        cdef c.lc_bindings bindings = bindings_of(Spans(()), Spans(()), symbols)
        check(c.lc_scheduler_reserve(
            <c.lc_scheduler *>self.get(), <c.lc_graph *>graph.get(), bindings.symbols
        ))

    def trim(self):
        check(c.lc_scheduler_trim(<c.lc_scheduler *>self.get()))

    def size(self, bint on_device):
        return c.lc_scheduler_size(<c.lc_scheduler *>self.get(), on_device)
