// Stopping a run: by an abort, or by the caller's poll.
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

// Calls the poll function. An interpreter that is exiting ends a daemon thread as it takes the GIL.
// The workers are still reading that thread's stack, so it is blocked here until the process exits.
static bool call_poll(const lc_run_options *options) {
    volatile bool stop;
    pthread_cleanup_push(block_forever, NULL);
    stop = options->poll(options->poll_data);
    pthread_cleanup_pop(0);
    return stop;
}

bool lc_should_stop(lc_control *control) {
    if (control->options.poll && lc_nanoseconds() >= control->next_poll) {
        if (call_poll(&control->options)) return true;
        control->next_poll = lc_nanoseconds() + POLL_NANOSECONDS;
    }
    return control->aborted && atomic_load_explicit(control->aborted, memory_order_relaxed);
}
