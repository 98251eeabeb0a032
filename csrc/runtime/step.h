// Running tokens through a model, within a call on a context.
#pragma once

#include "runtime/context.h"

// Restores the freed state of the `lacking` tokens, by decoding the sequence's start again.
lc_status lc_step_restore(lc_context *context, lc_sequence *sequence, lc_range lacking,
                          const lc_forward *replay);
