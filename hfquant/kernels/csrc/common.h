/* What every kernel shares. */
#ifndef HFQUANT_COMMON_H
#define HFQUANT_COMMON_H

#include <stddef.h>
#include <stdint.h>

/* Windows has a 32-bit `long`, so sizes are int64_t throughout. */
#if defined(_WIN32)
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

/* Marks a function of plain loops for the compiler to vectorise. None may run before hfquant_supports says yes. */
#if defined(__x86_64__)
#define VECTORISED __attribute__((target("avx2,fma,prfchw")))
#else
#define VECTORISED
#endif

/* Numbered as INSTRUCTION_SETS in library.py. */
enum { AVX2_SET, AVX_VNNI_SET, AVX512_VNNI_SET, NEON_DOT_SET, INSTRUCTION_SETS };

EXPORT int hfquant_supports(int instruction_set);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* Prefetches the byte `ahead` bytes on. That may lie past the array's end, so the sum is done in integers. */
static inline void prefetch(const void *address, int64_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + ahead));
}

/* Prefetches a cache line for a store, which must first take the line from any other core that has read it. It is
 * always inlined, since only a caller's TARGET allows the instruction. */
static inline __attribute__((always_inline)) void prefetch_to_write(const void *address, int64_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + ahead), 1);
}

/* Prefetches weights that are needed microseconds from now to L2 only, since they would crowd L1. */
static inline void prefetch_to_l2(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

#endif
