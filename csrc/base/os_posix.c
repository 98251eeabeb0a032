// Memory, time and fork detection from the operating system.
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "base/base.h"

// AddressSanitizer does not know where a mapping's contents end unless it is told.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
enum { GUARD_BYTES = 4096 };
#else
#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
enum { GUARD_BYTES = 0 };
#endif

enum { HUGE_PAGE = 2 << 20 };

static size_t whole_pages(size_t size) {
    return lc_round_up((size ? size : 1) + GUARD_BYTES, getpagesize());
}

// Maps memory. A large range is mapped with slack and trimmed, so that it starts on a huge page.
static char *map_pages(size_t size) {
    size_t slack = size >= HUGE_PAGE ? HUGE_PAGE : 0;
    char *mapped =
        mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    if (!slack) return mapped;

    size_t head = -(uintptr_t)mapped % HUGE_PAGE;
    if (head) munmap(mapped, head);
    munmap(mapped + head + size, slack - head);
#ifdef MADV_HUGEPAGE
    madvise(mapped + head, size, MADV_HUGEPAGE);
#endif
    return mapped + head;
}

void *lc_map(size_t size) {
    char *memory = size > INT64_MAX / 2 ? NULL : map_pages(whole_pages(size));
    if (!memory) return NULL;
    ASAN_POISON_MEMORY_REGION(memory + size, whole_pages(size) - size);
    return memory;
}

void lc_unmap(void *memory, size_t size) {
    if (!memory) return;
    ASAN_UNPOISON_MEMORY_REGION((char *)memory + size, whole_pages(size) - size);
    munmap(memory, whole_pages(size));
}

void *lc_map_file(int fd, size_t size) {
    void *memory = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    return memory;
}

void lc_unmap_file(void *memory, size_t size) { munmap(memory, size); }

void lc_discard(void *memory, size_t size) {
    size_t head = -(uintptr_t)memory % getpagesize();
    if (size > head)
        madvise((char *)memory + head, (size - head) / getpagesize() * getpagesize(),
                MADV_DONTNEED);
}

int64_t lc_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int fork_count;

static void count_fork(void) { fork_count++; }

static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

int lc_fork_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    return fork_count;
}

const void *lc_this_thread(void) {
    static _Thread_local char marker;
    return &marker;
}
