// All that the engine asks of the operating system. os_posix.c and os_windows.c each provide it.
#pragma once

#include "llamacy.h"

// ---- Memory and files ----

// Maps zeroed pages straight from the system, so that unmapping returns them at once. Large ranges
// use huge pages where allowed. Returns NULL on failure.
void *lc_map(size_t size);
void lc_unmap(void *memory, size_t size);
// Returns to the system the whole pages within part of a mapping, whose contents are then
// unspecified.
void lc_discard(void *memory, size_t size);

// Maps the start of a file for reading, in pages that processes share. Returns NULL on failure.
void *lc_map_file(int fd, size_t size);
void lc_unmap_file(void *memory, size_t size);
// Reads at most `size` bytes, and sets it to their number, which is 0 at the file's end. Threads
// may share the file.
lc_status lc_read_at(int fd, int64_t offset, size_t *size, void *into);
void lc_close(int fd);

// Loads a shared library by its name on this system, and never unloads it. Returns NULL on failure.
void *lc_load_library(const char *on_linux, const char *on_macos, const char *on_windows);
void *lc_find_symbol(void *library, const char *name);

// ---- Time and threads ----

// Reads a monotonic clock.
int64_t lc_nanoseconds(void);
void lc_sleep(int64_t nanoseconds);
void lc_yield(void);
// Returns a number that changes in a forked child, where the parent's other threads no longer
// exist.
int lc_fork_count(void);

#ifdef _WIN32
// These are an SRWLOCK, a CONDITION_VARIABLE and an INIT_ONCE, without all of windows.h.
typedef void *lc_mutex, *lc_condition, *lc_once, *lc_thread_handle;
#define LC_MUTEX_INIT NULL
#define LC_ONCE_INIT NULL
#else
#include <pthread.h>
typedef pthread_mutex_t lc_mutex;
typedef pthread_cond_t lc_condition;
typedef pthread_once_t lc_once;
typedef pthread_t lc_thread_handle;
#define LC_MUTEX_INIT PTHREAD_MUTEX_INITIALIZER
#define LC_ONCE_INIT PTHREAD_ONCE_INIT
#endif

void lc_mutex_init(lc_mutex *mutex);
void lc_mutex_destroy(lc_mutex *mutex);
void lc_lock(lc_mutex *mutex);
void lc_unlock(lc_mutex *mutex);

void lc_condition_init(lc_condition *condition);
void lc_condition_destroy(lc_condition *condition);
// Waits to be woken, for at most so many milliseconds unless that is negative. It may end early.
void lc_wait(lc_condition *condition, lc_mutex *mutex, int milliseconds);
void lc_wake_all(lc_condition *condition);

void lc_call_once(lc_once *once, void (*function)(void));

typedef struct {
    lc_thread_handle handle;
    void (*function)(void *argument);
    void *argument;
} lc_thread;

// Starts a thread that takes no signals. The structure must stay where it is until it is joined.
lc_status lc_thread_start(lc_thread *thread, void (*function)(void *argument), void *argument);
void lc_thread_join(lc_thread *thread);

// Returns an id for the calling thread, which no other live thread has.
const void *lc_this_thread(void);

// Calls a function that may end its thread, as an interpreter that is exiting does to a daemon
// thread. Other threads may be reading its stack, so it is blocked instead, where the system
// allows.
void lc_call_guarded(void (*function)(void *argument), void *argument);

// ---- The processor ----

typedef struct {
    uint64_t mask[64];
} lc_affinity;

// Pins the calling thread, and returns whether it worked. `previous`, if set, receives the mask for
// lc_unpin to restore.
bool lc_pin(int cpu, lc_affinity *previous);
void lc_unpin(const lc_affinity *previous);

// Only the system can say what an Arm processor has.
typedef enum { LC_ARM_DOT_PRODUCT, LC_ARM_I8MM } lc_arm_feature;
bool lc_arm_has(lc_arm_feature feature);
