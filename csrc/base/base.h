// What every part of the engine uses: errors, reference counts, memory and time.
#pragma once

#include <stdatomic.h>

#include "base/os.h"
#include "llamacy.h"

#define LC_INLINE static inline __attribute__((always_inline))
// Unrolls a loop whose length is a constant after inlining, so that an array of vectors can stay in
// registers. Clang has its own pragma: with GCC's, clang 14 leaves the array in memory.
#ifdef __clang__
#define for_unrolled(...) _Pragma("clang loop unroll(full)") for (__VA_ARGS__)
#else
#define for_unrolled(...) _Pragma("GCC unroll 64") for (__VA_ARGS__)
#endif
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

// Prefetches the cache line `distance` bytes from `base`, which may be outside any allocation.
LC_INLINE void lc_prefetch_line(const void *base, intptr_t distance) {
    __builtin_prefetch((const void *)((uintptr_t)base + distance));
}

// Each of these records a message for lc_last_error() and returns the status.
lc_status lc_fail(lc_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
lc_status lc_fail_memory(void);
lc_status lc_fail_aborted(void);
lc_status lc_fail_index(void);
lc_status lc_fail_full(int64_t needed, int64_t free);

// The first member of every reference-counted object.
typedef struct {
    atomic_long references;
    lc_kind kind;
    void (*destroy)(void *object);
} lc_object;

// Allocates a zeroed object with one reference, or returns NULL. `destroy` frees its members, and
// must accept one that a failed constructor left half built.
void *lc_object_new(size_t size, lc_kind kind, void (*destroy)(void *object));

// Adds a reference and returns true, unless the object is already being destroyed.
bool lc_retain_if_alive(void *object);

// Allocates zeroed heap memory for `count` elements (perhaps none), or returns NULL. Release it
// with free().
void *lc_allocate(size_t count, size_t size);
// Makes *array hold at least `needed` elements, growing *capacity geometrically.
lc_status lc_grow(void *array, int64_t *capacity, int64_t needed, size_t size);

// A half-open range of indices. It is empty unless `first` is below `end`.
typedef struct {
    int64_t first, end;
} lc_range;

int lc_file_descriptor(const lc_file *file);

// A bump allocator, which hands out aligned pieces of one block. With a NULL base it only measures,
// so the same code can size a block and then lay it out.
typedef struct {
    char *base;
    size_t used;
} lc_bump;

static inline void *lc_bump_alloc(lc_bump *bump, size_t size) {
    size_t start = bump->used;
    bump->used += lc_round_up(size, LC_ALIGNMENT);
    return bump->base ? bump->base + start : NULL;
}
