// Small allocations and growing arrays.
#include <stdlib.h>
#include <string.h>

#include "base/base.h"

void *lc_allocate(size_t count, size_t size) { return calloc(count ? count : 1, size); }

lc_status lc_grow(void *array, int64_t *capacity, int64_t needed, size_t size) {
    if (needed <= *capacity) return LC_OK;
    int64_t larger = lc_max(needed, 2 * *capacity);
    void *elements;
    memcpy(&elements, array, sizeof elements);
    elements = realloc(elements, larger * size);
    if (!elements) return lc_fail_memory();
    memcpy(array, &elements, sizeof elements);
    *capacity = larger;
    return LC_OK;
}
