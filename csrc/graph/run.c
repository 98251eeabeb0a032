// Calling back to the caller of a run, and stopping it.
#include "graph/run.h"

enum { POLL_NANOSECONDS = 50000000 };

lc_control lc_control_start(const lc_run_options *options, const atomic_bool *aborted) {
    int64_t next_poll = options->poll_first ? 0 : lc_nanoseconds() + POLL_NANOSECONDS;
    return (lc_control){*options, aborted, next_poll};
}

// A call of the patch function if it has values, and otherwise of the poll function.
typedef struct {
    const lc_run_options *options;
    int index;
    const lc_span *values;
    bool stop;
} callback;

static void make_call(void *argument) {
    callback *c = argument;
    c->stop = c->values ? c->options->patch(c->options->poll_data, c->index, *c->values)
                        : c->options->poll(c->options->poll_data);
}

static bool call_back(const lc_run_options *options, int index, const lc_span *values) {
    callback c = {options, index, values, false};
    lc_call_guarded(make_call, &c);
    return c.stop;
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
