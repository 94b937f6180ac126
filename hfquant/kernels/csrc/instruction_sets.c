/* Detects which instruction sets this CPU can run. */
#include "common.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* Which registers the system saves on a switch of threads. Only a CPU that reports OSXSAVE may be asked. */
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static int has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* This reads CPUID itself, since __builtin_cpu_supports needs a library that Clang does not link on Windows. */
EXPORT int hfquant_supports(int instruction_set) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6, AVX_VNNI_BIT = 1 << 4 };
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
    if (!has(saved_registers(), YMM_STATE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return 0;
#ifdef HFQUANT_EMULATE
    return instruction_set != NEON_DOT_SET;
#endif
    if (instruction_set == AVX_VNNI_SET) return __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, AVX_VNNI_BIT);
    if (instruction_set == AVX512_VNNI_SET)
        return has(saved_registers(), ZMM_STATE) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ) &&
               has(c, bit_AVX512VNNI);
    return instruction_set == AVX2_SET;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

EXPORT int hfquant_supports(int instruction_set) {
    return instruction_set == NEON_DOT_SET && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

#elif defined(__aarch64__) && defined(__APPLE__)
/* Every Apple Silicon Mac has the dot product instructions. */
EXPORT int hfquant_supports(int instruction_set) { return instruction_set == NEON_DOT_SET; }

#else
EXPORT int hfquant_supports(int instruction_set) { return (void)instruction_set, 0; }
#endif
