#define _GNU_SOURCE
#include "base/affinity.h"

#include <sched.h>

#ifdef __linux__
static bool set_affinity(const lc_affinity *cpus) {
    return sched_setaffinity(0, sizeof *cpus, (const cpu_set_t *)cpus) == 0;
}

bool lc_pin(int cpu, lc_affinity *previous) {
    lc_affinity one = {0};
    if (cpu < 0 || cpu / 64 >= LC_COUNT(one.mask)) return false;
    one.mask[cpu / 64] = UINT64_C(1) << cpu % 64;
    if (previous && sched_getaffinity(0, sizeof *previous, (cpu_set_t *)previous)) return false;
    return set_affinity(&one);
}

void lc_unpin(const lc_affinity *previous) { set_affinity(previous); }
#else
bool lc_pin(int cpu, lc_affinity *previous) {
    (void)cpu, (void)previous;
    return false;
}

void lc_unpin(const lc_affinity *previous) { (void)previous; }
#endif
