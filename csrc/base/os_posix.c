// The operating system, on Linux and macOS.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "base/base.h"

// ---- Memory and files ----

// AddressSanitizer does not know where a mapping's contents end unless it is told.
#ifndef __has_feature
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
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
#ifdef __APPLE__
    int advice = MADV_FREE; // There MADV_DONTNEED only makes pages the first to be swapped out.
#else
    int advice = MADV_DONTNEED;
#endif
    size_t head = -(uintptr_t)memory % getpagesize();
    if (size > head)
        madvise((char *)memory + head, (size - head) / getpagesize() * getpagesize(), advice);
}

lc_status lc_read_at(int fd, int64_t offset, size_t *size, void *into) {
    ssize_t count;
    while ((count = pread(fd, into, *size, offset)) < 0)
        if (errno != EINTR) return lc_fail(LC_BAD_FILE, "cannot read: %s", strerror(errno));
    *size = count;
    return LC_OK;
}

void lc_close(int fd) { close(fd); }

void *lc_load_library(const char *on_linux, const char *on_macos, const char *on_windows) {
    (void)on_linux, (void)on_macos, (void)on_windows;
#ifdef __APPLE__
    return dlopen(on_macos, RTLD_NOW | RTLD_LOCAL);
#else
    return dlopen(on_linux, RTLD_NOW | RTLD_LOCAL);
#endif
}

void *lc_find_symbol(void *library, const char *name) { return dlsym(library, name); }

// ---- Time and threads ----

int64_t lc_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static struct timespec as_timespec(int64_t nanoseconds) {
    return (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000};
}

void lc_sleep(int64_t nanoseconds) {
    struct timespec time = as_timespec(nanoseconds);
    nanosleep(&time, NULL);
}

void lc_yield(void) { sched_yield(); }

static int fork_count;

static void count_fork(void) { fork_count++; }

static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

int lc_fork_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    return fork_count;
}

void lc_mutex_init(lc_mutex *mutex) { pthread_mutex_init(mutex, NULL); }
void lc_mutex_destroy(lc_mutex *mutex) { pthread_mutex_destroy(mutex); }
void lc_lock(lc_mutex *mutex) { pthread_mutex_lock(mutex); }
void lc_unlock(lc_mutex *mutex) { pthread_mutex_unlock(mutex); }

void lc_condition_init(lc_condition *condition) { pthread_cond_init(condition, NULL); }
void lc_condition_destroy(lc_condition *condition) { pthread_cond_destroy(condition); }
void lc_wake_all(lc_condition *condition) { pthread_cond_broadcast(condition); }

void lc_wait(lc_condition *condition, lc_mutex *mutex, int milliseconds) {
    if (milliseconds < 0) {
        pthread_cond_wait(condition, mutex);
        return;
    }
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    time = as_timespec((time.tv_sec * INT64_C(1000) + milliseconds) * 1000000 + time.tv_nsec);
    pthread_cond_timedwait(condition, mutex, &time);
}

void lc_call_once(lc_once *once, void (*function)(void)) { pthread_once(once, function); }

static void *thread_main(void *argument) {
    lc_thread *thread = argument;
    thread->function(thread->argument);
    return NULL;
}

lc_status lc_thread_start(lc_thread *thread, void (*function)(void *), void *argument) {
    thread->function = function;
    thread->argument = argument;
    // Signals belong to the interpreter's threads.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(&thread->handle, NULL, thread_main, thread);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error ? lc_fail(LC_NO_MEMORY, "cannot start a thread: %s", strerror(error)) : LC_OK;
}

void lc_thread_join(lc_thread *thread) { pthread_join(thread->handle, NULL); }

const void *lc_this_thread(void) {
    static _Thread_local char marker;
    return &marker;
}

static void block_forever(void *unused) {
    (void)unused;
    for (;;) pause();
}

void lc_call_guarded(void (*function)(void *), void *argument) {
    pthread_cleanup_push(block_forever, NULL);
    function(argument);
    pthread_cleanup_pop(0);
}

// ---- The processor ----

#ifdef __linux__
static bool set_affinity(const lc_affinity *cpus) {
    return sched_setaffinity(0, sizeof *cpus, (const cpu_set_t *)cpus) == 0;
}

bool lc_pin(int cpu, lc_affinity *previous) {
    lc_affinity one = {0};
    if (cpu < 0 || cpu / 64 >= LC_COUNT(one.mask)) return false;
    one.mask[cpu / 64] = UINT64_C(1) << cpu % 64;
    if (previous && sched_getaffinity(0, sizeof *previous, (cpu_set_t *)previous)) return false;
    return set_affinity(&one);
}

void lc_unpin(const lc_affinity *previous) { set_affinity(previous); }

bool lc_arm_has(lc_arm_feature feature) {
    // These are HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack.
    return feature == LC_ARM_DOT_PRODUCT ? getauxval(AT_HWCAP) >> 20 & 1
                                         : getauxval(AT_HWCAP2) >> 13 & 1;
}
#else
bool lc_pin(int cpu, lc_affinity *previous) {
    (void)cpu, (void)previous;
    return false;
}

void lc_unpin(const lc_affinity *previous) { (void)previous; }
#endif

#ifdef __APPLE__
static int setting(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}

// Every Apple processor has dot products, though macOS 11 does not say so.
bool lc_arm_has(lc_arm_feature feature) {
    return feature == LC_ARM_DOT_PRODUCT || setting("hw.optional.arm.FEAT_I8MM");
}

lc_cores lc_count_cores(void) {
    int all = setting("hw.physicalcpu"), fast = setting("hw.perflevel0.physicalcpu");
    return (lc_cores){all, fast ? fast : all, 1};
}
#else
lc_cores lc_count_cores(void) { return (lc_cores){0}; }
#endif

int64_t lc_most_free_memory(void) { return (int64_t)sysconf(_SC_PHYS_PAGES) * getpagesize(); }
