def read_strings(bytearray data not None, Py_ssize_t at, Py_ssize_t count, list out not None):
    """Appends GGUF strings to `out` until it has `count` or `data` ends, and returns the offset.

    A vocabulary makes this the hot loop of opening a file.
    """
    cdef uint64_t length
    while len(out) < count and 0 <= at <= len(data) - 8:
        memcpy(&length, <char *>data + at, 8)
        if length > <uint64_t>(len(data) - at - 8):
            break
        out.append(PyUnicode_DecodeUTF8(<char *>data + at + 8, length, "replace"))
        at += 8 + length
    return at


cdef Py_ssize_t copy_code_points(str text, Py_UCS4 *key_buffer, Py_ssize_t at) noexcept:
    """Copies a text to `key_buffer` from index `at` on, and returns where it ends."""
    cdef Py_UCS4 character
    for character in text:
        key_buffer[at] = character
        at += 1
    return at


@cython.final
cdef class StringTable:
    """Finds a string's index in a tuple: the last, if it is there more than once.

    It is built in a fifth of the time of a dict, and a search makes no Python object.
    """

    cdef tuple strings
    cdef int32_t[::1] slots  # open addressing; -1 where empty
    cdef Py_UCS4 *key_buffer  # the key of a search, with room for the longest string and a space
    cdef Py_ssize_t longest
    cdef uint64_t seed

    def __cinit__(self, tuple strings not None):
        cdef int32_t index = 0
        self.strings = strings
        for string in strings:
            if not isinstance(string, str):
                raise errors.ModelFileError(f"a token or merge is no string: {string!r:.80}")
            self.longest = max(self.longest, len(<str>string))
        # Python's hashes differ from process to process, so no file can be made to collide.
        self.seed = <uint64_t><int64_t>hash("seed")
        self.slots = array("i", [-1]) * (1 << (2 * <object>len(strings)).bit_length())
        self.key_buffer = <Py_UCS4 *>PyMem_Malloc((self.longest + 1) * sizeof(Py_UCS4))
        if self.key_buffer == NULL:
            raise MemoryError
        for string in strings:
            length = copy_code_points(<str>string, self.key_buffer, 0)
            self.slot(self.key_buffer, length)[0] = index
            index += 1

    def __dealloc__(self):
        PyMem_Free(self.key_buffer)

    @cython.boundscheck(False)
    @cython.wraparound(False)
    @cython.initializedcheck(False)
    cdef int32_t *slot(self, const Py_UCS4 *key, Py_ssize_t length) noexcept:
        """Returns the slot that holds a key's index, or the empty one where it belongs."""
        cdef uint64_t at = self.seed
        cdef Py_ssize_t i
        cdef str found
        for i in range(length):
            at = (at ^ <uint64_t>key[i]) * 0x9E3779B97F4A7C15ULL
            at ^= at >> 32
        while True:
            at &= self.slots.shape[0] - 1
            if self.slots[at] < 0:
                return &self.slots[at]
            found = <str>self.strings[self.slots[at]]
            if len(found) == length:
                for i in range(length):
                    if <Py_UCS4>found[i] != key[i]:
                        break
                else:
                    return &self.slots[at]
            at += 1

    cpdef int32_t find(self, str text) except -2:
        """Returns the index of a text, or -1."""
        if len(text) > self.longest:
            return -1
        return self.slot(self.key_buffer, copy_code_points(text, self.key_buffer, 0))[0]
