// The PTX instructions that CUDA C++ has no intrinsics for.
#pragma once

#define FUNCTION __device__ __forceinline__
#define for_unrolled _Pragma("unroll") for

// From sm_90, a kernel may start while the one before it is still running.
FUNCTION void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FUNCTION void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// These loads are volatile, so that each stays where it was written, well ahead of its use.
FUNCTION void load_constant(uint64_t at, uint32_t (&x)[2]) {
    asm volatile("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "l"(at));
}

FUNCTION void load_constant(uint64_t at, uint32_t (&x)[4]) {
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "l"(at));
}

template <class T> FUNCTION T *pointer_to(uint64_t at) {
    return static_cast<T *>(__cvta_global_to_generic(at));
}

FUNCTION uint32_t pack_halves(float low, float high) {
    uint32_t word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(word)
        : "f"(low), "f"(high));
#endif
    return word;
}

FUNCTION void unpack_halves(uint32_t word, float (&x)[2]) {
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(x[0]), "=f"(x[1])
        : "r"(word));
}

// Loads matrices of 8 by 8 float16s from shared memory. Lane 8 * i + r passes row r of matrix i.
FUNCTION void load_matrices(const void *row, uint32_t (&x)[2]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(x[0]), "=r"(x[1])
                 : "r"(uint32_t(__cvta_generic_to_shared(row)))
                 : "memory");
}

FUNCTION void load_matrices(const void *row, uint32_t (&x)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(uint32_t(__cvta_generic_to_shared(row)))
                 : "memory");
}

// Adds to `sums` the product of the warp's 16 by 16 fragment `a` and its 16 by 8 fragment `b`.
FUNCTION void multiply_matrices(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    for_unrolled (int i = 0; i < 2; i++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
            "{%0, "
            "%1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
#endif
}
