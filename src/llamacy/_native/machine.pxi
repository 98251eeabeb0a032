# What the machine has, and what built this module.

cdef extern from *:
    """
    #ifdef __clang__
    #define LLAMACY_COMPILER "clang " __clang_version__
    #else
    #define LLAMACY_COMPILER "GCC " __VERSION__
    #endif
    """
    const char *LLAMACY_COMPILER

COMPILER = LLAMACY_COMPILER.decode().strip()


def count_cores():
    cdef c.lc_cores cores = c.lc_count_cores()
    return cores.n_all, cores.n_fast, cores.n_sockets


def most_free_memory():
    return c.lc_most_free_memory()


def measure_bandwidth(Call call not None):
    cdef const c.lc_run_options *options = call.start()
    cdef double result = 0
    with nogil:
        status = c.lc_measure_bandwidth(options, &result)
    call.finish(status)
    return result
