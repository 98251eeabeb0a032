// For LD_PRELOAD. It counts what llamacy's extension allocates, and can make one allocation fail.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t), __libc_free(void *);

// The test sets the range of the extension's code, and how many allocations succeed before one
// fails. That count is below 0 once one has.
uintptr_t code_start, code_end;
atomic_long n_allowed = -1, n_blocks, n_mapped_bytes;

#define OURS ((uintptr_t)__builtin_return_address(0) - code_start < code_end - code_start)

static bool fails(void) {
    if (atomic_fetch_sub(&n_allowed, 1) != 0) return false;
    errno = ENOMEM;
    return true;
}

void *calloc(size_t count, size_t size) {
    if (OURS && fails()) return NULL;
    n_blocks += OURS;
    return __libc_calloc(count, size);
}

void *realloc(void *block, size_t size) {
    if (OURS && fails()) return NULL;
    n_blocks += OURS && !block;
    return __libc_realloc(block, size);
}

void free(void *block) {
    if (OURS && block) n_blocks--;
    __libc_free(block);
}

void *mmap64(void *at, size_t size, int protection, int flags, int fd, off64_t offset) {
    if (OURS && fails()) return MAP_FAILED;
    n_mapped_bytes += OURS * size;
    return (void *)syscall(SYS_mmap, at, size, protection, flags, fd, offset);
}

int munmap(void *at, size_t size) {
    n_mapped_bytes -= OURS * size;
    return syscall(SYS_munmap, at, size);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *data) {
    if (OURS && fails()) return EAGAIN;
    return ((__typeof__(pthread_create) *)dlsym(RTLD_NEXT, __func__))(thread, how, run, data);
}
