// A CUDA block on one CPU thread: each of its threads is a fibre, which runs until it must wait.
#pragma once

#include <stdint.h>

struct index3 {
    uint32_t x;
};
extern index3 threadIdx, blockIdx;

void __syncthreads();
void __syncwarp();
// Has the launch fail, as it would on a GPU.
void report_fault();
// Returns false after a fault, or if threads wait for each other for ever.
bool run_grid(void (*thread)(), uint32_t n_blocks);
