// Running tokens through a model, within a call on a context.
#pragma once

#include "runtime/context.h"

// Decodes the sequence's start again, so that its groups hold these tokens, which they had freed.
lc_status lc_step_restore(lc_context *context, lc_sequence *sequence, lc_range lacking,
                          const lc_forward *replay);
