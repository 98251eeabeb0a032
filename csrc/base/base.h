// What every part of the engine uses: failures, counted objects, memory and time.
#pragma once

#include <stdatomic.h>

#include "llamacy.h"

#define LC_INLINE static inline __attribute__((always_inline))
#define LC_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

#define LC_TRY(call)                                                                               \
    do {                                                                                           \
        lc_status status_ = (call);                                                                \
        if (status_ != LC_OK) return status_;                                                      \
    } while (0)

static inline int64_t lc_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t lc_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t lc_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t lc_round_up(int64_t a, int64_t b) { return lc_ceil_div(a, b) * b; }

// The address may be past the end of any allocation.
LC_INLINE void lc_prefetch_line(const void *base, intptr_t distance) {
    __builtin_prefetch((const void *)((uintptr_t)base + distance));
}

// Each records a message for lc_last_error() and returns the status.
lc_status lc_fail(lc_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
lc_status lc_fail_memory(void);
lc_status lc_fail_aborted(void);
lc_status lc_fail_index(void);
lc_status lc_fail_full(int64_t needed, int64_t free);

// The first member of every counted object.
typedef struct {
    atomic_long references;
    lc_kind kind;
    void (*destroy)(void *object);
} lc_object;

// A zeroed object with one reference, or NULL. `destroy` frees its members, and must accept one
// that a failed constructor left half built.
void *lc_object_new(size_t size, lc_kind kind, void (*destroy)(void *object));

// lc_retain, unless the last reference has gone and the object is being destroyed.
bool lc_retain_if_alive(void *object);

// Zeroed heap memory for `count` elements (perhaps none), or NULL. Release it with free().
void *lc_allocate(size_t count, size_t size);
// Makes *array hold at least `needed` elements, growing *capacity geometrically.
lc_status lc_grow(void *array, int64_t *capacity, int64_t needed, size_t size);

// A half-open range of indices. It is empty unless `first` is below `end`.
typedef struct {
    int64_t first, end;
} lc_range;

// Zeroed pages straight from the system, so that unmapping returns them at once. Large ranges sit
// on huge pages where allowed.
void *lc_map(size_t size);
void lc_unmap(void *memory, size_t size);
// Gives back the whole pages in a part of such a range, whose contents are then unspecified.
void lc_discard(void *memory, size_t size);

// Hands out aligned pieces of one block. With a NULL base it only measures.
typedef struct {
    char *base;
    size_t used;
} lc_carver;

static inline void *lc_carve(lc_carver *carver, size_t size) {
    size_t start = carver->used;
    carver->used += lc_round_up(size, LC_ALIGNMENT);
    return carver->base ? carver->base + start : NULL;
}

int64_t lc_nanoseconds(void);
// Changes in a forked child, whose other threads no longer exist.
int lc_fork_count(void);
// Differs between any two live threads.
const void *lc_this_thread(void);
