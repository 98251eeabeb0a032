def read_strings(bytearray data not None, Py_ssize_t at, Py_ssize_t count, list out not None):
    """Append GGUF strings to `out` until it has `count` or `data` runs out, and return where.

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
