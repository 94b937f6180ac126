/* Every op, for the instruction set whose file includes this. That file first defines:
 *
 *   WIDTH                       floats in a vector, and the types Floats and Words of that size
 *   TARGET, INLINE              the attributes of a function that uses the instruction set
 *   multiply_add, maximum, minimum, swap_lanes, transpose, load_some, store_some, gather, bytes_as_floats,
 *   shorts_as_floats, as_bytes  the float primitives, which x86/avx512.h documents
 *   FLOAT_VECTORS               the width of a tile of float products, in vectors
 *   the integer primitives      listed at the top of the *_tiles.h files and static_rounding.h
 *   OP_TABLE                    the name of its table of ops
 */
#include "../ops.h"
#include "vectors.h"

#include "activations.h"
#include "attention.h"
#include "float_product.h"
#include "images.h"
#include "kv_cache.h"
#include "rotated_product.h"
#include "rounding.h"
#include "static_rounding.h"
#include "tokenwise.h"

#include "experts.h"
#include "recurrent.h"
#include "static_product.h"

#define AS_ENTRY(name) name,
Op *const OP_TABLE[OP_KINDS] = {OPS(AS_ENTRY)};
