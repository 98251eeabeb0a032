#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/base.h"

static _Thread_local lc_error last_error;

const lc_error *lc_last_error(void) { return &last_error; }

lc_status lc_fail(lc_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error.message, sizeof last_error.message, format, arguments);
    va_end(arguments);
    return status;
}

lc_status lc_fail_memory(void) { return lc_fail(LC_NO_MEMORY, "out of memory"); }

lc_status lc_fail_aborted(void) { return lc_fail(LC_ABORTED, "the call was aborted"); }

lc_status lc_fail_index(void) {
    return lc_fail(LC_BAD_ARGUMENT, "an index or a label is out of range");
}

lc_status lc_fail_full(int64_t needed, int64_t free) {
    last_error.needed = needed;
    last_error.free = free;
    return lc_fail(LC_CONTEXT_FULL,
                   "the context is full: %" PRId64 " tokens needed, %" PRId64 " free", needed,
                   free);
}
