/* A team of threads, and a barrier for it. */
#ifndef HFQUANT_THREADS_H
#define HFQUANT_THREADS_H

#include <stdatomic.h>

#include "common.h"

typedef void Work(void *context, int index, int count);

/* Returns once `work` has run on the caller's thread and on up to `threads - 1` others. */
void run_on_threads(Work *work, void *context, int threads);

typedef struct {
    _Alignas(64) atomic_int arrived;
    atomic_int generation;
} Barrier;

void wait_for_all(Barrier *barrier, int count);

/* Reads a monotonic clock. */
int64_t milliseconds(void);

/* Makes later teams use this OpenMP runtime's threads. Null pointers select the library's own threads again. */
typedef void Parallel(void (*function)(void *), void *data, unsigned threads, unsigned flags);
EXPORT void hfquant_use_openmp(Parallel *GOMP_parallel, int (*omp_get_thread_num)(void),
                               int (*omp_get_num_threads)(void));

#endif
