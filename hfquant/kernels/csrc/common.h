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

/* For plain loops that the compiler vectorises. Nothing calls them before hfquant_supports has said yes. */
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

/* The address may lie past the end of the array, which a prefetch allows and pointer arithmetic does not. */
static inline void prefetch(const void *address, int64_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + ahead));
}

/* A line that another core has read must be taken from it before a store, which a prefetch for reading does not do.
 * It is always inlined, since only a caller's TARGET allows the instruction. */
static inline __attribute__((always_inline)) void prefetch_to_write(const void *address, int64_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + ahead), 1);
}

/* For weights that are needed microseconds from now, and would only crowd L1. */
static inline void prefetch_to_l2(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

#endif
