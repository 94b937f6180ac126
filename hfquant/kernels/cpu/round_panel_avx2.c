/* round_panel.h, eight tokens wide. */
#include "rotated.h"

#if defined(__x86_64__)
#include "avx2.h"

enum { WIDTH = 8 };
typedef __m256 Floats;
typedef uint32_t Words __attribute__((vector_size(32)));

INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats square_root(Floats v) { return _mm256_sqrt_ps(v); }

INLINE void load_columns(const float *const rows[WIDTH], int64_t k, Floats v[8]) {
    UNROLL for (int t = 0; t < 8; t++) v[t] = _mm256_loadu_ps(rows[t] + k);
    transpose(v);
}

#include "round_panel.h"

AVX2 void round_panel_avx2(const Matrix *w, const float *x, int tokens, PanelGroup *panel, float *shifts) {
    round_panel(w, x, tokens, panel, shifts);
}

#endif
