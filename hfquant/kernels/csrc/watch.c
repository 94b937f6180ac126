/* Tells whether some words of memory, or some Python dicts, still hold what they held before.
 *
 * The engine asks this of thousands at every call, just after a model's weights have flushed them from the cache.
 * Python's own comparison also visits every value, to count a reference to it, and takes several times as long.
 * The library is not linked to Python: the caller passes PyDict_Next, which is in the stable ABI, and holds the GIL. */
#include "common.h"

/* Stops at the first word that differs, so a word may guard the memory of later ones. */
EXPORT int hfquant_words_hold(const uint64_t *const *addresses, int64_t count, const uint64_t *words) {
    for (int64_t i = 0; i < count; i++) {
        if (i + 32 < count) prefetch(addresses[i + 32], 0);
        if (*addresses[i] != words[i]) return 0;
    }
    return 1;
}

typedef int DictNext(void *dict, ptrdiff_t *position, void **key, void **value);

/* `entries` has each dict's keys and values in turn, and then a NULL. */
EXPORT int hfquant_dicts_hold(DictNext *next, void *const *dicts, int64_t count, void *const *entries) {
    for (int64_t i = 0; i < count; i++, entries++) {
        if (i + 8 < count) prefetch(dicts[i + 8], 32);
        void *key, *value;
        for (ptrdiff_t position = 0; next(dicts[i], &position, &key, &value); entries += 2)
            if (key != entries[0] || value != entries[1]) return 0;
        if (*entries) return 0;
    }
    return 1;
}
