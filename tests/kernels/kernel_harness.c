/* Every op against plain loops, on seeded random shapes and thread counts. Each array is allocated to its exact size,
 * so AddressSanitizer sees any stray access. It needs no Python, so it also runs under qemu and Wine.
 *
 * Prints the number of each instruction set that it has proven. Arguments limit it to the sets of those numbers. */
#include "harness/common.h"

#include "harness/attention.h"
#include "harness/experts.h"
#include "harness/float_formats.h"
#include "harness/rotated_formats.h"
#include "harness/static.h"
#include "harness/tokenwise.h"

#include "harness/recurrent.h"

static int is_asked_for(int set, int count, char **arguments) {
    for (int i = 1; i < count; i++)
        if (atoi(arguments[i]) == set) return 1;
    return count == 1;
}

int main(int count, char **arguments) {
    for (int set = 0; set < INSTRUCTION_SETS; set++) {
        if (!hfquant_supports(set) || !is_asked_for(set, count, arguments)) continue;
        srand(1);
        check_rotated_formats(set);
        check_float_formats(set);
        check_static_ops(set);
        check_tokenwise_ops(set);
        check_attention(set);
        check_experts(set);
        check_recurrent_ops(set);
        printf("%d ", set);
    }
}
