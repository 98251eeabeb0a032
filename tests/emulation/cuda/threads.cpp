// Fibres jump between stacks, which the fortified longjmp would refuse.
#undef _FORTIFY_SOURCE
#include "threads.h"

#include <setjmp.h>
#include <ucontext.h>

index3 threadIdx, blockIdx;

namespace {
enum { N_THREADS = 256, WARP = 32, STACK_BYTES = 128 << 10 };
enum state { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };

struct fibre {
    jmp_buf resume;
    state now;
    bool started;
    alignas(64) char stack[STACK_BYTES];
} fibres[N_THREADS];

jmp_buf scheduler;
void (*body)();
bool faulted;

void pause_as(state now) {
    fibres[threadIdx.x].now = now;
    if (!_setjmp(fibres[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void fibre_main() {
    for (;; pause_as(FINISHED)) body();
}

// swapcontext makes system calls, so a context is used only to get onto each stack.
void resume(uint32_t thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    fibre &own = fibres[threadIdx.x];
    if (own.started) _longjmp(own.resume, 1);
    own.started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {own.stack, 0, STACK_BYTES};
    makecontext(&context, fibre_main, 0);
    setcontext(&context);
}

// Lets threads [first, first + count) go on if all that have not finished are at this barrier.
bool release(int first, int count, state barrier) {
    bool any = false;
    for (int i = first; i < first + count; i++) {
        if (fibres[i].now != barrier && fibres[i].now != FINISHED) return false;
        any |= fibres[i].now == barrier;
    }
    for (int i = first; i < first + count; i++)
        if (fibres[i].now == barrier) fibres[i].now = READY;
    return any;
}

// Each warp runs as far ahead as it may, and every other block goes backwards. So a missing
// barrier gives a wrong result.
void run_block() {
    int flip = blockIdx.x % 2 ? N_THREADS - 1 : 0;
    for (fibre &each : fibres) each.now = READY;
    do {
        for (int first = 0; first < N_THREADS; first += WARP) {
            do {
                for (int i = first; i < first + WARP; i++)
                    if (fibres[i ^ flip].now == READY) resume(i ^ flip);
            } while (release((first ^ flip) / WARP * WARP, WARP, AT_WARP_BARRIER));
        }
    } while (release(0, N_THREADS, AT_BLOCK_BARRIER));
    for (fibre &each : fibres) faulted |= each.now != FINISHED;
}
} // namespace

void __syncthreads() { pause_as(AT_BLOCK_BARRIER); }

void __syncwarp() { pause_as(AT_WARP_BARRIER); }

void report_fault() { faulted = true; }

bool run_grid(void (*thread)(), uint32_t n_blocks) {
    body = thread;
    for (blockIdx.x = 0; blockIdx.x < n_blocks && !faulted; blockIdx.x++) run_block();
    return !faulted;
}
