// The kernels of backends/device/kernels, with an entry for each variant: NAME_TYPE_SIZE.
#include <stdint.h>

#include "arguments.h"
#include "base/activations.h"
#include "quant/formats.h"

#include "dialect.h"

#define LC_ARGUMENTS_OF(name, kind) typedef lc_##kind##_arguments name##_arguments;
LC_DEVICE_KERNELS(LC_ARGUMENTS_OF)

// clang-format off
#define KERNEL(name) \
    template <uint TYPE, uint SIZE> struct name##_kernel { \
        const name##_arguments &p; \
        FUNCTION name##_kernel(const name##_arguments &arguments) : p(arguments) {}

namespace {
#include "common.h"

KERNEL(copy)
#include "copy.h"
};
KERNEL(map)
#include "map.h"
};
KERNEL(take_weights)
#include "take_weights.h"
};
KERNEL(norm)
#include "norm.h"
};
KERNEL(to_halves)
#include "to_halves.h"
};
KERNEL(rope_table)
#include "rope_table.h"
};
KERNEL(rope)
#include "rope.h"
};
KERNEL(few_product)
#include "few_product.h"
};
KERNEL(tiled_product)
#include "tiled_product.h"
};
KERNEL(route)
#include "route.h"
};
KERNEL(mix_experts)
#include "mix_experts.h"
};
KERNEL(store)
#include "store.h"
};
KERNEL(attend_rows)
#include "attend_rows.h"
};
KERNEL(attend_tiles)
#include "attend_tiles.h"
};
KERNEL(merge)
#include "merge.h"
};
}

// `WAITS` is false for a kernel that has work to do before it waits for its inputs. `MIN_BLOCKS` is
// how many thread blocks must fit a multiprocessor at once; at 0 the compiler chooses, and for
// products would spill.
#define ENTRY_FOR(MIN_BLOCKS, name, TYPE, SIZE, WAITS) \
    extern "C" __global__ void __launch_bounds__(LC_GROUP_SIZE, MIN_BLOCKS) \
    name##_##TYPE##_##SIZE(const __grid_constant__ name##_arguments p) { \
        let_next_kernel_start(); \
        if (WAITS) wait_for_inputs(); \
        name##_kernel<TYPE, SIZE>(p).run(); \
    }

#define ENTRY(...) ENTRY_FOR(0, __VA_ARGS__)
#define PLAIN(name) ENTRY(name, 0, 0, true)
PLAIN(copy) PLAIN(map) PLAIN(norm) PLAIN(to_halves) PLAIN(rope_table) PLAIN(rope)
PLAIN(route) PLAIN(mix_experts) PLAIN(merge)

// Float32 weights and caches have no tiled kernels, which would round them to float16.
#define EXACT_WEIGHTS(TYPE) \
    ENTRY(take_weights, TYPE, 0, true) \
    ENTRY(few_product, TYPE, 1, false) ENTRY_FOR(1, few_product, TYPE, 4, false)
// Q3_K (11) needs a register more than two thread blocks could each have.
#define WEIGHTS(name, TYPE, ...) \
    EXACT_WEIGHTS(TYPE) ENTRY_FOR(TYPE == 11 ? 1 : 2, tiled_product, TYPE, 0, true)
EXACT_WEIGHTS(0) WEIGHTS(F16, 1, ) WEIGHTS(BF16, 30, ) LC_DEVICE_TYPES(WEIGHTS)

#define EXACT_CACHE(TYPE) ENTRY(store, TYPE, 0, true) ENTRY(attend_rows, TYPE, 0, true)
#define CACHE(TYPE) \
    EXACT_CACHE(TYPE) ENTRY(attend_tiles, TYPE, 64, true) ENTRY(attend_tiles, TYPE, 128, true)
EXACT_CACHE(0) CACHE(1) CACHE(8)
