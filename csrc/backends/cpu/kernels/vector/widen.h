// Decoding the opaque types, a row to a lane.
#pragma once

#include "quant/opaque_types.h"

static void widen(const lc_type *type, const uint8_t *panel, int64_t cols, uint8_t *wide) {
    widen_rows(type, panel, 0, LC_PANEL, cols, wide);
}
