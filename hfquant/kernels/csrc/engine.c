/* Lays a call's tensors out in the arena, and takes a team of threads through the program. */
#include "engine.h"

#include <stdlib.h>
#include <string.h>

#include "ops.h"
#include "threads.h"

static Op *const *const OPS_BY_SET[INSTRUCTION_SETS] = {
#if defined(__x86_64__)
    [AVX2_SET] = ops_avx2, [AVX_VNNI_SET] = ops_avx_vnni, [AVX512_VNNI_SET] = ops_avx512_vnni,
#elif defined(__aarch64__)
    [NEON_DOT_SET] = ops_neon_dot,
#endif
};

typedef struct {
    const Program *program;
    Op *const *ops;
    const Tensor *tensors;
    atomic_int_least64_t *next_tasks; /* one for each step, since a thread may be several steps ahead of another */
    char *scratch;
    int64_t scratch_bytes; /* for each thread */
    atomic_int failed;
    Caller caller;
    Barrier barrier;
} Run;

static void run_steps(void *context, int index, int count) {
    Run *run = context;
    const Program *program = run->program;
    Thread thread = {run->tensors, run->scratch + index * run->scratch_bytes, index, count,
                     .failed = &run->failed, .caller = &run->caller, .is_caller = index == 0};
    for (int64_t i = 0; i < program->step_count; i++) {
        const Step step = program->steps[i];
        if (step.waits) wait_for_all(&run->barrier, count);
        if (thread.is_caller && i % 8 == 0) check_signals(&run->caller);
        if (run->caller.is_interrupted) continue; /* but not break, since the others may wait at a later barrier */
        thread.turn = i, thread.next_task = run->next_tasks + i;
        run->ops[step.kind](step.arguments, &thread);
    }
}

/* Hands out aligned places in the arena, as offsets from its start. */
static int64_t reserve(int64_t *used, int64_t bytes) {
    const int64_t start = *used;
    *used += round_up(bytes, 64);
    return start;
}

EXPORT int64_t hfquant_run(const Program *program, const int64_t *extents, void *const *externals, void *arena,
                           int64_t arena_bytes, int instruction_set, int threads) {
    char *const base = (char *)round_up((uintptr_t)arena, 64);
    int64_t used = 0;
    const int64_t tensors_at = reserve(&used, program->value_count * sizeof(Tensor));
    const int64_t homes_at = reserve(&used, program->home_count * sizeof(int64_t));
    const int64_t tasks_at = reserve(&used, program->step_count * sizeof(atomic_int_least64_t));
    if (used + 64 > arena_bytes) return used + 64;
    memset(base, 0, used);

    Tensor *tensors = (Tensor *)(base + tensors_at);
    int64_t *homes = (int64_t *)(base + homes_at); /* first each buffer's bytes, then its offset */
    for (int64_t i = 0; i < program->value_count; i++) {
        const Value value = program->values[i];
        tensors[i] = (Tensor){NULL, extents[2 * value.extent], extents[2 * value.extent + 1], value.width};
        const int64_t room = tensors[i].batch * round_up(tensors[i].length, value.block) + value.spare;
        homes[value.home] = larger(homes[value.home], room * value.width * sizeof(float));
    }
    for (int64_t home = program->external_count; home < program->home_count; home++)
        homes[home] = reserve(&used, homes[home]);

    int64_t scratch_bytes = 0;
    for (const Step *step = program->steps; step < program->steps + program->step_count; step++)
        scratch_bytes = larger(scratch_bytes, round_up(scratch_for(step, tensors), 64));
    const int64_t scratch_at = reserve(&used, threads * scratch_bytes);
    if (used + 64 > arena_bytes) return used + 64;

    for (int64_t i = 0; i < program->value_count; i++) {
        const int64_t home = program->values[i].home;
        tensors[i].data = home < program->external_count ? externals[home] : base + homes[home];
    }
    Run run = {program, OPS_BY_SET[instruction_set], tensors, (void *)(base + tasks_at),
               base + scratch_at, scratch_bytes};
    release_gil(&run.caller);
    run_on_threads(run_steps, &run, threads);
    acquire_gil(&run.caller);
    return run.caller.is_interrupted ? INTERRUPTED : run.failed ? BAD_INPUT : 0;
}

int64_t run_in_fresh_arena(const Program *program, const int64_t *extents, void *const *externals, int instruction_set,
                           int threads) {
    for (int64_t status = 1024;;) {
        void *arena = malloc(status);
        if (!arena) return OUT_OF_MEMORY;
        status = hfquant_run(program, extents, externals, arena, status, instruction_set, threads);
        free(arena);
        if (status <= 0) return status;
    }
}
