// Prints the bytes a second that N threads can read from memory: the best of several ways.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

// Reading one word of a cache line moves all of it.
typedef struct {
    uint64_t words[8];
} line;

enum { N_LINES = 1 << 24, MAX_THREADS = 1024 };

static line *lines;
static size_t share, prefetch_distance, n_streams;

// Reads one thread's share of the memory. Several streams at once keep more reads in flight than
// one does.
static void *read_share(void *index) {
    const line *from = lines + (size_t)index * share;
    // An odd length keeps the streams out of each other's cache sets.
    size_t length = (share / n_streams - 67) | 1;
    uint64_t sum = 0;
    for (size_t i = 0; i < length; i++)
        for (const line *at = from + i; at < from + n_streams * length; at += length) {
            if (prefetch_distance) __builtin_prefetch(at + prefetch_distance);
            sum += at->words[0];
        }
    return (void *)sum;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    size_t n_threads = argc == 2 ? atoi(argv[1]) : 0;
    lines = aligned_alloc(2 << 20, N_LINES * sizeof(line));
    if (n_threads < 1 || n_threads > MAX_THREADS || !lines) return 1;
#ifdef MADV_HUGEPAGE
    madvise(lines, N_LINES * sizeof(line), MADV_HUGEPAGE);
#endif
    memset(lines, 1, N_LINES * sizeof(line));
    share = N_LINES / n_threads;
    double best = 0;
    for (int attempt = 0; attempt < 12; attempt++) {
        pthread_t threads[MAX_THREADS];
        prefetch_distance = (size_t[]){0, 16, 64}[attempt % 3];
        n_streams = (size_t[]){1, 4, 8, 12}[attempt / 3];
        double start = seconds();
        for (size_t i = 0; i < n_threads; i++)
            if (pthread_create(&threads[i], NULL, read_share, (void *)i)) return 1;
        for (size_t i = 0; i < n_threads; i++) pthread_join(threads[i], NULL);
        double rate = N_LINES * sizeof(line) / (seconds() - start);
        if (rate > best) best = rate;
    }
    printf("%.0f\n", best);
    return 0;
}
