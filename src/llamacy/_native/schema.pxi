# The engine's limits and constants, so that Python repeats none of them.
MAX_THREADS = c.LC_MAX_THREADS
MAX_LAYERS = c.LC_MAX_LAYERS
MAX_DRAFTS = c.LC_MAX_DRAFTS
MAX_HEADS = c.LC_MAX_HEADS
MAX_HEAD_SIZE = c.LC_MAX_HEAD_SIZE
MAX_DEVICE_HEAD_SIZE = c.lc_device_max_head_size()
MAX_EXPERTS = c.LC_MAX_EXPERTS
MAX_TAPS = c.LC_MAX_TAPS
MAX_DIMENSION = c.LC_MAX_DIMENSION
I32 = c.LC_I32
DRIVER_VERSION = LLAMACY_DRIVER_VERSION
GROUP_KINDS = {
    "paged": c.LC_GROUP_PAGED,
    "windowed": c.LC_GROUP_WINDOWED,
    "encoder output": c.LC_GROUP_ENCODER_OUTPUT,
    "scratch": c.LC_GROUP_SCRATCH,
    "recurrent": c.LC_GROUP_RECURRENT,
}


cdef tuple in_order(dict numbered):
    return tuple([numbered[i] for i in range(len(numbered))])


MODEL_SYMBOLS = in_order({c.LC_SYMBOL_TOKENS: "tokens", c.LC_SYMBOL_WANTED: "wanted"})
# The inputs that the engine fills in, each with the symbol that counts its rows.
MODEL_INPUTS = dict(in_order({
    c.LC_INPUT_TOKENS: ("tokens", "tokens"),
    c.LC_INPUT_POSITIONS: ("positions", "tokens"),
    c.LC_INPUT_WANTED_ROWS: ("wanted_rows", "wanted"),
}))


cdef tuple read_activations():
    names = []
    while c.lc_activation_name(len(names)) != NULL:
        names.append(c.lc_activation_name(len(names)).decode())
    return tuple(names)


ACTIVATIONS = read_activations()


cdef class Op:
    """One op of csrc/graph/schema.def. A list, such as `weight`, becomes weight_0, weight_1..."""

    cdef readonly str name
    cdef readonly tuple operands, required, attributes
    cdef readonly bint on_devices
    cdef int number
    cdef dict fields  # each name's position and type

    def __cinit__(self, int number):
        self.number, self.name = number, c.lc_op_name(number).decode()
        self.on_devices = c.lc_op_on_devices(number)
        self.operands = self.required = self.attributes = ()
        self.fields = {}
        cdef const c.lc_field *field = c.lc_op_fields(number)
        while field.name != NULL:
            stem = field.name.decode()
            names = tuple([f"{stem}_{i}" for i in range(field.length)]) or (stem,)
            for name in names:
                self.fields[name] = len(self.fields), field.type
            if field.type > c.LC_FIELD_MATRIX:
                self.attributes += names
            else:
                self.operands += names
            if not field.optional:
                self.required += names
            field += 1

    cdef int fill(self, c.lc_call *call, dict arguments) except -1:
        """Writes named operands or attributes to their positions in a call."""
        cdef int position, kind
        for name, value in arguments.items():
            if name not in self.fields:
                raise TypeError(f"{self.name} has no operand or attribute named {name!r}")
            position, kind = self.fields[name]
            if kind == c.LC_FIELD_NUMBER:
                call.arguments[position].number = value
            elif kind == c.LC_FIELD_ACTIVATION:
                call.arguments[position].integer = ACTIVATIONS.index(value)
            else:
                call.arguments[position].integer = value
        return 0


cdef dict read_ops():
    ops = {}
    while c.lc_op_name(len(ops)) != NULL:
        op = Op(len(ops))
        ops[op.name] = op
    return ops


OPS = read_ops()
