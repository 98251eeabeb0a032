// Pinning the calling thread to one CPU, where the system allows it.
#pragma once

#include "base/base.h"

typedef struct {
    uint64_t mask[64];
} lc_affinity;

// Pins the calling thread, and returns whether it worked. `previous`, if set, receives the mask for
// lc_unpin to restore.
bool lc_pin(int cpu, lc_affinity *previous);
void lc_unpin(const lc_affinity *previous);
