// Calling back to the caller of a run, and stopping it.
#include "graph/run.h"

#include <pthread.h>
#include <unistd.h>

enum { POLL_NANOSECONDS = 50000000 };

lc_control lc_control_start(const lc_run_options *options, const atomic_bool *aborted) {
    int64_t next_poll = options->poll_first ? 0 : lc_nanoseconds() + POLL_NANOSECONDS;
    return (lc_control){*options, aborted, next_poll};
}

static void block_forever(void *unused) {
    (void)unused;
    for (;;) pause();
}

// Calls the patch function if there are values, and otherwise the poll function. An interpreter
// that is exiting ends a daemon thread as it takes the GIL. The workers are still reading that
// thread's stack, so it is blocked here until the process exits.
static bool call_back(const lc_run_options *options, int index, const lc_span *values) {
    volatile bool stop;
    pthread_cleanup_push(block_forever, NULL);
    stop = values ? options->patch(options->poll_data, index, *values)
                  : options->poll(options->poll_data);
    pthread_cleanup_pop(0);
    return stop;
}

bool lc_call_patch(const lc_control *control, int index, lc_span values) {
    return control->options.patch && call_back(&control->options, index, &values);
}

bool lc_should_stop(lc_control *control) {
    if (control->options.poll && lc_nanoseconds() >= control->next_poll) {
        if (call_back(&control->options, 0, NULL)) return true;
        control->next_poll = lc_nanoseconds() + POLL_NANOSECONDS;
    }
    return control->aborted && atomic_load_explicit(control->aborted, memory_order_relaxed);
}
