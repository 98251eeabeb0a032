#include <stdlib.h>

#include "base/base.h"

static const char *const KIND_NAMES[LC_KIND_COUNT] = {
    [LC_KIND_POOL] = "thread_pool",    [LC_KIND_BACKEND] = "backend",
    [LC_KIND_BUFFER] = "buffer",       [LC_KIND_TENSOR] = "tensor",
    [LC_KIND_GRAPH] = "graph",         [LC_KIND_PLAN] = "graph_allocator",
    [LC_KIND_SCHEDULER] = "scheduler", [LC_KIND_CONTEXT] = "context",
    [LC_KIND_SAMPLER] = "sampler",     [LC_KIND_FILE] = "file",
    [LC_KIND_EVENT] = "event",
};

static atomic_long live[LC_KIND_COUNT];

const char *lc_kind_name(lc_kind kind) { return KIND_NAMES[kind]; }

int64_t lc_live_count(lc_kind kind) { return atomic_load(&live[kind]); }

void *lc_object_new(size_t size, lc_kind kind, void (*destroy)(void *)) {
    lc_object *object = lc_allocate(1, size);
    if (!object) return NULL;
    atomic_init(&object->references, 1);
    object->kind = kind;
    object->destroy = destroy;
    atomic_fetch_add(&live[kind], 1);
    return object;
}

void *lc_retain(void *pointer) {
    lc_object *object = pointer;
    if (object) atomic_fetch_add(&object->references, 1);
    return object;
}

bool lc_retain_if_alive(void *pointer) {
    lc_object *object = pointer;
    long count = atomic_load(&object->references);
    while (count > 0 && !atomic_compare_exchange_weak(&object->references, &count, count + 1)) {
    }
    return count > 0;
}

void lc_release(void *pointer) {
    lc_object *object = pointer;
    if (!object || atomic_fetch_sub(&object->references, 1) > 1) return;
    if (object->destroy) object->destroy(object);
    atomic_fetch_sub(&live[object->kind], 1);
    free(object);
}
