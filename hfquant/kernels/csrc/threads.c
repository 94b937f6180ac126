/* The library is not linked to OpenMP, and needs no compiler support for it. It borrows the runtime that torch has
 * loaded, whose idle threads spin between torch's ops and would otherwise compete with a second pool for the cores.
 * Where there is none to borrow, it starts threads for the length of one call, so none is left running. */
#include "threads.h"

#if defined(_WIN32)
#include <windows.h>
typedef HANDLE Handle;
#define THREAD_FUNCTION DWORD WINAPI
#define start_thread(handle, function, argument) \
    ((*(handle) = CreateThread(NULL, 0, function, argument, 0, NULL)) != NULL)
#define join_thread(handle) (WaitForSingleObject(handle, INFINITE), CloseHandle(handle))
#define yield_core() SwitchToThread()

int64_t milliseconds(void) { return GetTickCount64(); }
#else
#include <pthread.h>
#include <sched.h>
#include <time.h>
typedef pthread_t Handle;
#define THREAD_FUNCTION void *
#define start_thread(handle, function, argument) (pthread_create(handle, NULL, function, argument) == 0)
#define join_thread(handle) pthread_join(handle, NULL)
#define yield_core() sched_yield()

int64_t milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}
#endif

enum { MAX_THREADS = 256, SPINS = 2000 };

static struct {
    Parallel *parallel;
    int (*index)(void), (*count)(void);
} openmp;

EXPORT void hfquant_use_openmp(Parallel *parallel, int (*index)(void), int (*count)(void)) {
    openmp.index = index, openmp.count = count, openmp.parallel = parallel;
}

/* Spins, since most waits are shorter than a system call, then yields in case the awaited thread needs the core. */
static void wait_while_equal(atomic_int *word, int value) {
    for (int spins = 0; atomic_load_explicit(word, memory_order_acquire) == value;) {
        if (spins == SPINS) yield_core();
        else spins++;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
}

void wait_for_all(Barrier *barrier, int count) {
    if (count == 1) return;
    const int generation = atomic_load_explicit(&barrier->generation, memory_order_relaxed);
    if (atomic_fetch_add_explicit(&barrier->arrived, 1, memory_order_acq_rel) < count - 1)
        return wait_while_equal(&barrier->generation, generation);
    atomic_store_explicit(&barrier->arrived, 0, memory_order_relaxed);
    atomic_store_explicit(&barrier->generation, generation + 1, memory_order_release);
}

typedef struct {
    Work *work;
    void *context;
    atomic_int joined, count; /* the count is zero until it is known how many threads could be started */
} Team;

static void openmp_member(void *argument) {
    Team *team = argument;
    team->work(team->context, openmp.index(), openmp.count());
}

static THREAD_FUNCTION own_member(void *argument) {
    Team *team = argument;
    wait_while_equal(&team->count, 0);
    team->work(team->context, ++team->joined, team->count);
    return 0;
}

void run_on_threads(Work *work, void *context, int threads) {
    Team team = {work, context};
    if (threads > 1 && openmp.parallel) return openmp.parallel(openmp_member, &team, threads, 0);

    Handle others[MAX_THREADS];
    int started = 0;
    while (started < smaller(threads - 1, MAX_THREADS) && start_thread(others + started, own_member, &team)) started++;
    team.count = started + 1;
    work(context, 0, started + 1);
    for (int i = 0; i < started; i++) join_thread(others[i]);
}
