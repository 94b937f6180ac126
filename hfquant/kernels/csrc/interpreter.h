/* Lets other Python threads run during a call, and lets a signal such as Ctrl-C stop it.
 *
 * The library is not linked to Python, and is handed the few functions that it needs. Python calls the engine with the
 * GIL held, so that ctypes raises any exception that a signal's handler has left behind.
 */
#ifndef HFQUANT_INTERPRETER_H
#define HFQUANT_INTERPRETER_H

#include <stdatomic.h>

#include "common.h"

/* Until this is called, the functions below do nothing. */
EXPORT void hfquant_use_interpreter(void *(*PyEval_SaveThread)(void), void (*PyEval_RestoreThread)(void *),
                                    int (*PyErr_CheckSignals)(void), unsigned long (*PyThread_get_thread_ident)(void),
                                    unsigned long main_thread);

/* The thread that called the engine, while it does not hold the GIL. */
typedef struct {
    void *thread_state;
    int handles_signals; /* only Python's main thread does */
    int64_t next_check;  /* in milliseconds */
    atomic_int is_interrupted;
} Caller;

void release_gil(Caller *caller);
void acquire_gil(Caller *caller);

/* Runs any pending signal handlers, ten times a second at most. Only the caller's own thread may call this. */
void check_signals(Caller *caller);

#endif
