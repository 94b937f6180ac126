/* Activations and normalisation, as plain loops that vectorise. Each is within 1e-6 of its exact value. */
#include "elementwise.h"

#include <math.h>
#include <string.h>

#define SCALAR VECTORISED static inline __attribute__((always_inline))

/* 2^n times a Taylor series for what is left. The result stays a normal number, since subnormals are slow. */
SCALAR float exponential(float x) {
    x = x > -60 ? x : -60;
    x = x < 60 ? x : 60;
    float n = nearest_integer(x * 1.44269504f), r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    int32_t bits = ((int32_t)n + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return series * power;
}

SCALAR float times_sigmoid(float x, float of) { return x * (of < -60 ? 0 : 1 / (1 + exponential(-of))); }

/* The normal distribution's tail, by Abramowitz and Stegun's 7.1.26. */
SCALAR float gelu(float x) {
    float t = 1 / (1 + 0.23164189f * fabsf(x));
    float series = t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
    float tail = fabsf(x) > 10 ? 0 : series * exponential(-0.5f * x * x);
    return x * (x > 0 ? 1 - tail : tail);
}

#define EACH(expression) \
    for (int64_t i = 0; i < count; i++) y[i] = (expression)

VECTORISED void apply_epilogue(const Epilogue *epilogue, float *restrict y, int64_t count) {
    const float *residual = epilogue->residual, *factor = epilogue->factor;
    int64_t start = y - epilogue->y;
    if (residual) EACH(y[i] + residual[start + i]);
    switch (epilogue->activation) {
    case RELU: EACH(y[i] < 0 ? 0 : y[i]); break;
    case GELU: EACH(gelu(y[i])); break;
    case GELU_TANH: EACH(times_sigmoid(y[i], y[i] * (1.59576912f + 0.0713548163f * y[i] * y[i]))); break;
    case SILU: EACH(times_sigmoid(y[i], y[i])); break;
    }
    if (factor) EACH(y[i] * factor[start + i]);
}

VECTORISED static void normalise_row(const float *x, const float *weight, float *restrict y, int64_t count, float epsilon) {
    enum { LANES = 32 };
    float sums[LANES] = {0}, total = 0;
    int64_t k = 0;
    for (; k + LANES <= count; k += LANES)
        for (int i = 0; i < LANES; i++) sums[i] += x[k + i] * x[k + i];
    for (; k < count; k++) total += x[k] * x[k];
    for (int i = 0; i < LANES; i++) total += sums[i];
    float gain = 1 / sqrtf(total / count + epsilon);
    EACH(x[i] * gain * weight[i]);
}

EXPORT void hfquant_rms_norm(const float *x, const float *weight, float *y, int64_t rows, int64_t columns, float epsilon, int threads) {
#pragma omp parallel for num_threads(rows * columns < WORK_PER_THREAD ? 1 : threads) schedule(static)
    for (int64_t row = 0; row < rows; row++) normalise_row(x + row * columns, weight, y + row * columns, columns, epsilon);
}
