/* The engine runs a program: a flat list of ops over numbered tensors, in one parallel region, as ggml does.
 *
 * Every thread runs every op, and takes its own part of that op's work. An op allocates nothing and never waits for
 * another thread: the program says before which ops all threads must meet. hfquant/engine/program.py mirrors the
 * structs of this file.
 *
 * The arithmetic of a token never depends on how the work is divided, nor on which other tokens are beside it. That is
 * why the library is compiled with -ffp-contract=off and spells out each fused multiply-add, and why the last, short
 * vector of a row goes through the same instructions as a full one.
 */
#ifndef HFQUANT_ENGINE_H
#define HFQUANT_ENGINE_H

#include <stdatomic.h>

#include "common.h"
#include "interpreter.h"

/* A tensor's number in its program, or NONE for an operand that is left out. */
typedef int64_t Slot;
enum { NONE = -1 };

/* [batch, length, width], contiguous, and float32 unless an op says otherwise. A token is one row of `width`. */
typedef struct {
    void *data;
    int64_t batch, length, width;
} Tensor;

/* What an op is given, beside its arguments. */
typedef struct {
    const Tensor *tensors;
    void *scratch;             /* this thread's own, aligned to 64 bytes */
    int index, count;          /* this thread's index, and the number of threads */
    int turn;                  /* the op's place in the program */
    atomic_int_least64_t *next_task;
    atomic_int *failed;        /* set for a bad input, such as an id that is no row */
    Caller *caller;
    int is_caller;             /* whether this is the thread that called the engine */
} Thread;

typedef void Op(const void *arguments, const Thread *thread);

typedef struct {
    int64_t kind;  /* a place in OPS, in ops.h */
    int64_t waits; /* whether all threads must finish the earlier ops first */
    const void *arguments;
} Step;

/* A tensor as a program describes it, before the sizes of a call are known. */
typedef struct {
    int64_t extent; /* which of the call's pairs of batch and length it has */
    int64_t width;
    int64_t home;  /* below `external_count`, one of the call's pointers; from there on, a buffer in the arena */
    int64_t block; /* in the arena, each sequence has room for a multiple of this many tokens */
    int64_t spare; /* in the arena, the tensor has room for this many further tokens */
} Value;

typedef struct {
    const Step *steps;
    const Value *values;
    int64_t step_count, value_count, external_count, home_count;
} Program;

/* Runs the program. `extents` is [extents, 2], and `externals` are the addresses of its inputs and outputs.
 * Returns 0 when it has run, BAD_INPUT if an op refused a value, INTERRUPTED if a signal's handler raised an exception,
 * or the bytes that the arena needs if it has fewer. */
enum { BAD_INPUT = -1, OUT_OF_MEMORY = -2, INTERRUPTED = -3 };
EXPORT int64_t hfquant_run(const Program *program, const int64_t *extents, void *const *externals, void *arena,
                           int64_t arena_bytes, int instruction_set, int threads);

/* Runs hfquant_run with an arena from malloc, for the programs of a single layer. */
int64_t run_in_fresh_arena(const Program *program, const int64_t *extents, void *const *externals, int instruction_set,
                           int threads);

static inline int64_t tokens_in(const Tensor *tensor) { return tensor->batch * tensor->length; }
static inline void *data_of(const Thread *thread, Slot slot) {
    return slot == NONE ? NULL : thread->tensors[slot].data;
}

typedef struct {
    int64_t first, end;
} Range;

/* Returns this thread's equal share of `count` items. The first share goes to another thread in each op, so that small
 * ops with no barrier between them, such as the roundings for Q, K and V of one token, run side by side. */
static inline Range share_of(const Thread *thread, int64_t count) {
    const int place = (thread->index + thread->turn) % thread->count;
    return (Range){ceil_div(count * place, thread->count), ceil_div(count * (place + 1), thread->count)};
}

/* Returns whether a signal has ended the call. An op that may run for long asks as it goes, and then just returns. */
static inline int is_interrupted(const Thread *thread) {
    if (thread->is_caller) check_signals(thread->caller);
    return thread->caller->is_interrupted;
}

/* Claims the op's next free task, and returns its index. This suits large work, on cores of uneven speed. Once the call
 * is interrupted, the index is past every op's last. */
static inline int64_t take_task(const Thread *thread) {
    if (is_interrupted(thread)) return INT32_MAX;
    return atomic_fetch_add_explicit(thread->next_task, 1, memory_order_relaxed);
}

#endif
