def available_isas():
    names = []
    while c.lc_cpu_available(len(names)) != NULL:
        names.append(c.lc_cpu_available(len(names)).decode())
    return tuple(names)


def selected_isa():
    cdef const char *name
    check(c.lc_cpu_selected(&name))
    return name.decode()


def platform_names():
    names = []
    while c.lc_platform_name(len(names)):
        names.append(c.lc_platform_name(len(names)).decode())
    return names


def device_names():
    cdef char name[<int>c.LC_NAME_SIZE]
    names = []
    while c.lc_device_name(len(names), name):
        names.append(name.decode())
    return names


def packed_types():
    """Lists each type's number, name, block length and size, codebook size and device support."""
    cdef c.lc_type_info info
    cdef const char *name
    types = []
    while True:
        name = c.lc_packed_type(len(types), &info)
        if name == NULL:
            return tuple(types)
        types.append((
            info.id, name.decode().lower(), info.length, info.size, info.codebook_size,
            <bint>info.on_devices,
        ))


def set_codebook(int type, entries):
    cdef Spans given = Spans([entries])
    check(c.lc_set_codebook(type, given.spans[0]))


def round_to_type(int type, values, out):
    cdef Spans given = Spans([values]), target = Spans([out], True)
    cdef c.lc_status status
    with nogil:
        status = c.lc_round_to_type(type, given.spans[0], target.spans[0])
    check(status)


cdef c.lc_shape to_shape(shape) except *:
    """Converts a tuple of type, packed, rows and columns."""
    return c.lc_shape(shape[0], shape[1], shape[2], shape[3])


def tensor_size(shape):
    cdef size_t size
    check(c.lc_tensor_size(to_shape(shape), &size))
    return size


cdef class Pool(Handle):
    def __cinit__(self, int n_cpus, pinned=b""):
        cdef Spans given = Spans([pinned])
        cdef c.lc_span cpus = given.spans[0]
        check(c.lc_pool_new(
            n_cpus, <int32_t *>cpus.data, cpus.size // 4, <c.lc_pool **>&self.pointer
        ))


cdef class File(Handle):
    def __cinit__(self, int fd):
        check(c.lc_file_new(fd, <c.lc_file **>&self.pointer))

    def read(self, int64_t offset, out):
        cdef Spans pinned = Spans([out], True)
        cdef c.lc_span span = pinned.spans[0]
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_file_read(<c.lc_file *>held.pointer, offset, span.size, span.data)
        check(status)


cdef class Backend(Handle):
    def __cinit__(self, str name not None):
        cdef bytes encoded = name.replace("\0", "?").encode(errors="replace")
        cdef const char *text = encoded
        cdef c.lc_status status
        with nogil:
            status = c.lc_backend_open(text, <c.lc_backend **>&self.pointer)
        check(status)

    @property
    def description(self):
        return c.lc_backend_description(<c.lc_backend *>self.get()).decode(errors="replace")


cdef class Buffer(Handle):
    def __cinit__(self, Backend backend not None, size_t size, File mapped=None):
        cdef c.lc_backend *native = <c.lc_backend *>backend.get()
        cdef c.lc_buffer **result = <c.lc_buffer **>&self.pointer
        if mapped is None:
            check(c.lc_buffer_new(native, size, result))
        else:
            check(c.lc_buffer_map(native, <c.lc_file *>mapped.get(), size, result))

    def write(self, data):
        cdef Spans pinned = Spans([data])
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_buffer_write(<c.lc_buffer *>held.pointer, pinned.spans[0])
        check(status)

    def read(self, out):
        cdef Spans pinned = Spans([out], True)
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_buffer_read(<c.lc_buffer *>held.pointer, pinned.spans[0])
        check(status)


cdef class BufferBytes:
    """A buffer's memory, for NumPy. It cannot be closed, so a view never dangles."""

    cdef Handle held

    def __cinit__(self, Buffer buffer not None):
        self.held = buffer.hold()

    def __getbuffer__(self, Py_buffer *view, int flags):
        cdef c.lc_span span = c.lc_buffer_span(<c.lc_buffer *>self.held.pointer)
        PyBuffer_FillInfo(view, self, span.data, span.size, False, flags)


cdef class Event(Handle):
    def __cinit__(self, Backend backend not None):
        check(c.lc_event_new(<c.lc_backend *>backend.get(), <c.lc_event **>&self.pointer))

    def record(self):
        c.lc_event_record(<c.lc_event *>self.get())

    def done(self):
        cdef c.flag done
        check(c.lc_event_done(<c.lc_event *>self.get(), &done))
        return <bint>done


cdef class Tensor(Handle):
    cdef size_t n_values

    def __cinit__(self, Buffer buffer not None, size_t offset, shape):
        cdef c.lc_shape native = to_shape(shape)
        check(c.lc_tensor_new(
            <c.lc_buffer *>buffer.get(), offset, native, <c.lc_tensor **>&self.pointer
        ))
        self.n_values = native.rows * native.cols

    cdef fill_from(self, c.lc_tensor_bytes data, Call call):
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_tensor_fill(
                <c.lc_tensor *>held.pointer, &data, call.options.pool, call.options.n_threads
            )
        call.finish(status)

    def fill(self, data, Pool pool, int n_threads):
        cdef Spans pinned = Spans([data])
        cdef c.lc_span span = pinned.spans[0]
        self.fill_from(c.lc_tensor_bytes(span.data, NULL, 0, span.size), Call(pool, n_threads))

    def load(self, File file not None, int64_t offset, size_t size, Pool pool, int n_threads):
        cdef Handle held = file.hold()
        self.fill_from(
            c.lc_tensor_bytes(NULL, <c.lc_file *>held.pointer, offset, size), Call(pool, n_threads)
        )

    @property
    def on_device(self):
        return <bint>c.lc_tensor_on_device(<c.lc_tensor *>self.get())

    @property
    def checksum(self):
        return c.lc_tensor_checksum(<c.lc_tensor *>self.get())

    def read(self, out):
        cdef Spans pinned = Spans([out], True)
        cdef void *values = pinned.sized(0, 4 * self.n_values)
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_tensor_read(<c.lc_tensor *>held.pointer, values)
        check(status)

    def restore(self, out):
        cdef Spans pinned = Spans([out], True)
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_tensor_restore(<c.lc_tensor *>held.pointer, pinned.spans[0])
        check(status)
