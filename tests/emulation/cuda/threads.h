// A CUDA block on one CPU thread: each of its threads is a fibre, which runs until it must wait.
#pragma once

#include <stdint.h>

struct index3 {
    uint32_t x;
};
extern index3 threadIdx, blockIdx;

void __syncthreads();
void __syncwarp();
// Makes the launch fail, as it would on a GPU.
void report_fault();
// Runs `thread` as every thread of `n_blocks` blocks. Returns false after a fault or a deadlock.
bool run_grid(void (*thread)(), uint32_t n_blocks);
