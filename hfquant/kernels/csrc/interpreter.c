/* The engine's few dealings with the Python interpreter, which interpreter.h explains. */
#include "interpreter.h"

#include "threads.h"

enum { CHECK_EVERY = 100 }; /* milliseconds. Taking the GIL from a busy thread takes five */

static struct {
    void *(*save_thread)(void);
    void (*restore_thread)(void *);
    int (*check_signals)(void);
    unsigned long (*this_thread)(void), main_thread;
} python;

EXPORT void hfquant_use_interpreter(void *(*save_thread)(void), void (*restore_thread)(void *), int (*check)(void),
                                    unsigned long (*this_thread)(void), unsigned long main_thread) {
    python.restore_thread = restore_thread, python.check_signals = check;
    python.this_thread = this_thread, python.main_thread = main_thread, python.save_thread = save_thread;
}

void release_gil(Caller *caller) {
    if (!python.save_thread) return;
    caller->handles_signals = python.this_thread() == python.main_thread;
    caller->next_check = milliseconds() + CHECK_EVERY;
    caller->thread_state = python.save_thread();
}

void acquire_gil(Caller *caller) {
    if (caller->thread_state) python.restore_thread(caller->thread_state);
}

void check_signals(Caller *caller) {
    if (!caller->handles_signals || caller->is_interrupted || milliseconds() < caller->next_check) return;
    acquire_gil(caller);
    if (python.check_signals()) caller->is_interrupted = 1;
    release_gil(caller);
}
