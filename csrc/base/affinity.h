// Keeping the calling thread on one CPU, where the system allows it.
#pragma once

#include "base/base.h"

typedef struct {
    uint64_t mask[64];
} lc_affinity;

// Returns whether it worked. `previous`, if set, receives what lc_unpin needs.
bool lc_pin(int cpu, lc_affinity *previous);
void lc_unpin(const lc_affinity *previous);
