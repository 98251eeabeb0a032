def sum_of_squares(values, Call call not None):
    cdef Spans given = Spans([values])
    cdef const c.lc_run_options *options = call.start()
    cdef double total = 0
    cdef c.lc_status status
    with nogil:
        status = c.lc_sum_of_squares(given.spans[0], options, &total)
    call.finish(status)
    return total


def update_parameters(rule, arrays, Call call not None):
    cdef c.lc_update native = rule
    cdef Spans given = Spans(arrays, True)
    cdef const c.lc_run_options *options = call.start()
    cdef c.lc_status status
    with nogil:
        status = c.lc_update_parameters(&native, given.spans, given.count, options)
    call.finish(status)
