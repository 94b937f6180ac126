/* What this CPU can run. */
#include "common.h"

EXPORT int hfquant_supports(int instruction_set) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    if (instruction_set == AVX512_VNNI_SET) return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
    return instruction_set == AVX2_SET;
#else
    (void)instruction_set;
    return 0;
#endif
}
