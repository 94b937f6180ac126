/* Prints the most int8 operations a second, in billions, that this machine's registers allow: peak avx2|vnni THREADS */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#define EIGHT(step) step(2) step(3) step(4) step(5) step(6) step(7) step(8) step(9)
#define VNNI(n) "vpdpbusd %%zmm0, %%zmm1, %%zmm" #n "\n"
#define AVX2(n) "vpmaddubsw %%ymm0, %%ymm1, %%ymm10\n vpaddw %%ymm10, %%ymm" #n ", %%ymm" #n "\n"

int main(int argc, char **argv) {
    const int vnni = argc > 2 && argv[1][0] == 'v', threads = atoi(argv[argc - 1]);
    const long rounds = 20000000;
    double best = 0;
    for (int attempt = 0; attempt < 8; attempt++) {
        double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
        for (long i = 0; i < rounds; i++) {
            if (vnni) __asm__ volatile(EIGHT(VNNI) ::: "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9");
            else __asm__ volatile(EIGHT(AVX2) ::: "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10");
        }
        double rate = 8. * (vnni ? 128 : 64) * rounds * threads / (omp_get_wtime() - start) / 1e9;
        best = rate > best ? rate : best;
    }
    printf("%f\n", best);
}
