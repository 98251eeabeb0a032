// The operating system, on Windows.
#define WIN32_LEAN_AND_MEAN
#include <io.h>
#include <process.h>
#include <stdlib.h>
#include <windows.h>

#include "base/base.h"

// ---- Memory and files ----

enum { PAGE = 4096 };

void *lc_map(size_t size) {
    return VirtualAlloc(NULL, size ? size : 1, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void lc_unmap(void *memory, size_t size) {
    (void)size;
    if (memory) VirtualFree(memory, 0, MEM_RELEASE);
}

void lc_discard(void *memory, size_t size) {
    size_t head = -(uintptr_t)memory % PAGE;
    if (size < head + PAGE) return;
    // The pages stay committed, so using them again cannot fail. Unlocking takes them out of the
    // working set, though they were never locked.
    void *start = (char *)memory + head;
    VirtualAlloc(start, (size - head) / PAGE * PAGE, MEM_RESET, PAGE_READWRITE);
    VirtualUnlock(start, (size - head) / PAGE * PAGE);
}

static HANDLE handle_of(int fd) { return (HANDLE)_get_osfhandle(fd); }

void *lc_map_file(int fd, size_t size) {
    HANDLE mapping = CreateFileMappingW(handle_of(fd), NULL, PAGE_READONLY, 0, 0, NULL);
    if (!mapping) return NULL;
    void *memory = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, size);
    CloseHandle(mapping); // The view keeps it.
    return memory;
}

void lc_unmap_file(void *memory, size_t size) {
    (void)size;
    UnmapViewOfFile(memory);
}

lc_status lc_read_at(int fd, int64_t offset, size_t *size, void *into) {
    OVERLAPPED place = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD count = 0;
    if (!ReadFile(handle_of(fd), into, (DWORD)*size, &count, &place) &&
        GetLastError() != ERROR_HANDLE_EOF)
        return lc_fail(LC_BAD_FILE, "cannot read: Windows error %lu", GetLastError());
    *size = count;
    return LC_OK;
}

void lc_close(int fd) { _close(fd); }

void *lc_load_library(const char *on_linux, const char *on_macos, const char *on_windows) {
    (void)on_linux, (void)on_macos;
    return LoadLibraryExA(on_windows, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

void *lc_find_symbol(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}

// ---- Time and threads ----

int64_t lc_nanoseconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return now.QuadPart / rate.QuadPart * 1000000000 +
           now.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

// Windows sleeps for a whole tick of its clock, so a shorter time only yields.
void lc_sleep(int64_t nanoseconds) { Sleep((DWORD)(nanoseconds / 1000000)); }

void lc_yield(void) { SwitchToThread(); }

int lc_fork_count(void) { return 0; }

void lc_mutex_init(lc_mutex *mutex) { InitializeSRWLock((SRWLOCK *)mutex); }
void lc_mutex_destroy(lc_mutex *mutex) { (void)mutex; }
void lc_lock(lc_mutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
void lc_unlock(lc_mutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }

void lc_condition_init(lc_condition *condition) {
    InitializeConditionVariable((CONDITION_VARIABLE *)condition);
}

void lc_condition_destroy(lc_condition *condition) { (void)condition; }

void lc_wake_all(lc_condition *condition) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}

void lc_wait(lc_condition *condition, lc_mutex *mutex, int milliseconds) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex,
                              milliseconds < 0 ? INFINITE : (DWORD)milliseconds, 0);
}

void lc_call_once(lc_once *once, void (*function)(void)) {
    BOOL is_first;
    if (!InitOnceBeginInitialize((INIT_ONCE *)once, 0, &is_first, NULL) || !is_first) return;
    function();
    InitOnceComplete((INIT_ONCE *)once, 0, NULL);
}

static unsigned __stdcall thread_main(void *argument) {
    lc_thread *thread = argument;
    thread->function(thread->argument);
    return 0;
}

lc_status lc_thread_start(lc_thread *thread, void (*function)(void *), void *argument) {
    thread->function = function;
    thread->argument = argument;
    thread->handle = (HANDLE)_beginthreadex(NULL, 0, thread_main, thread, 0, NULL);
    return thread->handle ? LC_OK : lc_fail(LC_NO_MEMORY, "cannot start a thread");
}

void lc_thread_join(lc_thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
}

const void *lc_this_thread(void) { return (const void *)(uintptr_t)GetCurrentThreadId(); }

// Windows cannot catch a thread's exit. The interpreter's functions first check that it is alive.
void lc_call_guarded(void (*function)(void *), void *argument) { function(argument); }

// ---- The processor ----

bool lc_pin(int cpu, lc_affinity *previous) {
    if (cpu < 0 || cpu >= 64) return false;
    DWORD_PTR before = SetThreadAffinityMask(GetCurrentThread(), (DWORD_PTR)1 << cpu);
    if (previous) previous->mask[0] = before;
    return before;
}

void lc_unpin(const lc_affinity *previous) {
    SetThreadAffinityMask(GetCurrentThread(), previous->mask[0]);
}

bool lc_arm_has(lc_arm_feature feature) {
    // These are PF_ARM_V82_DP and PF_ARM_V82_I8MM, which older headers lack.
    return IsProcessorFeaturePresent(feature == LC_ARM_DOT_PRODUCT ? 43 : 66);
}

lc_cores lc_count_cores(void) {
    DWORD size = 0;
    GetLogicalProcessorInformationEx(RelationAll, NULL, &size);
    char *all = lc_allocate(size, 1);
    if (!all || !GetLogicalProcessorInformationEx(RelationAll, (void *)all, &size)) size = 0;
    lc_cores cores = {0};
    int fastest = 0, n_nodes = 0;
    for (DWORD at = 0; at < size;) {
        const SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *each = (void *)(all + at);
        at += each->Size;
        cores.n_sockets += each->Relationship == RelationProcessorPackage;
        n_nodes += each->Relationship == RelationNumaNode;
        if (each->Relationship != RelationProcessorCore) continue;
        // A higher class is a faster and less efficient core.
        int kind = each->Processor.EfficiencyClass;
        if (kind > fastest) fastest = kind, cores.n_fast = 0;
        cores.n_all++;
        cores.n_fast += kind == fastest;
    }
    free(all);
    cores.n_sockets = lc_max(lc_min(cores.n_sockets, n_nodes), 1);
    return cores;
}

int64_t lc_most_free_memory(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    return GlobalMemoryStatusEx(&status) ? (int64_t)status.ullAvailPhys : INT64_MAX;
}
