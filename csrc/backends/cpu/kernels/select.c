// Which kernel sets this processor can run.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/kernels/kernels.h"

// A build may leave any set out.
#define DETECTOR __attribute__((unused)) static bool

static bool always(void) { return true; }

#ifdef __x86_64__
#include <cpuid.h>

typedef struct {
    unsigned a, b, c, d;
} registers;

static registers cpuid_part(unsigned leaf, unsigned part) {
    registers r = {0};
    __get_cpuid_count(leaf, part, &r.a, &r.b, &r.c, &r.d);
    return r;
}

static registers cpuid(unsigned leaf) { return cpuid_part(leaf, 0); }

static bool all_of(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Returns a bit for each kind of register that the operating system saves when it switches threads.
static unsigned read_xcr0(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

DETECTOR has_avx2(void) {
    return all_of(cpuid(1).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) &&
           all_of(read_xcr0(), 0x6) && all_of(cpuid(7).b, bit_AVX2);
}

DETECTOR has_avxvnni(void) {
    enum { AVX_VNNI = 1 << 4 };
    return has_avx2() && cpuid(7).a >= 1 && all_of(cpuid_part(7, 1).a, AVX_VNNI);
}

DETECTOR has_avx512bw(void) {
    return has_avx2() && all_of(read_xcr0(), 0xe6) &&
           all_of(cpuid(7).b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

DETECTOR has_avx512(void) { return has_avx512bw() && all_of(cpuid(7).c, bit_AVX512VNNI); }

enum { ZEN_3_AND_4 = 0x19, ZEN_5 = 0x1a };

static unsigned cpu_family(void) {
    unsigned signature = cpuid(1).a;
    return (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
}
#elif defined(__aarch64__)
DETECTOR has_dot_product(void) { return lc_arm_has(LC_ARM_DOT_PRODUCT); }

DETECTOR has_i8mm(void) { return has_dot_product() && lc_arm_has(LC_ARM_I8MM); }
#endif

// The kernel sets of this build, slowest first. An emulated set is for tests, and runs only when it
// is named.
static const struct {
    const lc_kernels *kernels;
    bool (*detect)(void);
    bool emulated;
} SETS[] = {
    {&lc_scalar_kernels, always, false},
#ifdef LC_HAVE_AVX2
    {&lc_avx2_kernels, has_avx2, false},
#endif
#ifdef LC_HAVE_AVXVNNI
    {&lc_avxvnni_kernels, has_avxvnni, false},
#endif
#ifdef LC_HAVE_AVX512BW
    {&lc_avx512bw_kernels, has_avx512bw, false},
#endif
#ifdef LC_HAVE_AVX512
    {&lc_avx512_kernels, has_avx512, false},
#endif
#ifdef LC_HAVE_EMULATED_AVX512
    {&lc_emulated_avx512_kernels, has_avx2, true},
#endif
#ifdef LC_HAVE_EMULATED_AVXVNNI
    {&lc_emulated_avxvnni_kernels, has_avx2, true},
#endif
#ifdef LC_HAVE_NEON
    {&lc_neon_kernels, has_dot_product, false},
#endif
#ifdef LC_HAVE_I8MM
    {&lc_i8mm_kernels, has_i8mm, false},
#endif
};

// CPUID is slow in a virtual machine, so each answer is kept: 1 for no, 2 for yes.
static bool runs_here(int set) {
    static atomic_char known[LC_COUNT(SETS)];
    if (!atomic_load(&known[set])) atomic_store(&known[set], 1 + SETS[set].detect());
    return atomic_load(&known[set]) == 2;
}

const char *lc_cpu_available(int index) {
    for (int set = 0; set < LC_COUNT(SETS); set++)
        if (runs_here(set) && index-- == 0) return SETS[set].kernels->name;
    return NULL;
}

lc_prefetch_tuning lc_cpu_prefetch;

static void tune_prefetch(void) {
#ifdef __x86_64__
    static atomic_bool known;
    if (atomic_exchange(&known, true) || cpuid(0).b != signature_AMD_ebx) return;
    atomic_store(&lc_cpu_prefetch.sequential, true);
    atomic_store(&lc_cpu_prefetch.hardware_only, cpu_family() == ZEN_3_AND_4 && has_avx512());
    atomic_store(&lc_cpu_prefetch.distance, cpu_family() == ZEN_5 ? 6 << 10 : 0);
#endif
}

lc_status lc_kernels_select(const lc_kernels **kernels) {
    tune_prefetch();
    const char *wanted = getenv("LLAMACY_ISA");
    for (int set = LC_COUNT(SETS) - 1; set >= 0; set--) {
        *kernels = SETS[set].kernels;
        bool fits = wanted && *wanted ? strcmp(wanted, (*kernels)->name) == 0 : !SETS[set].emulated;
        if (fits && runs_here(set)) return LC_OK;
    }
    char names[128];
    for (int i = 0, used = 0; lc_cpu_available(i); i++)
        used +=
            snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "", lc_cpu_available(i));
    return lc_fail(LC_UNSUPPORTED, "LLAMACY_ISA is '%.32s', but this machine runs: %s", wanted,
                   names);
}

lc_status lc_cpu_selected(const char **name) {
    const lc_kernels *kernels;
    LC_TRY(lc_kernels_select(&kernels));
    *name = kernels->name;
    return LC_OK;
}
