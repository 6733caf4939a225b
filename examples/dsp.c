#include <stddef.h>
#include <stdint.h>

int32_t dot(const int16_t *a, const int16_t *b, size_t n)
{
    int32_t sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += a[i] * b[i];
    return sum;
}

void scale(float *x, size_t n, float gain)
{
    for (size_t i = 0; i < n; i++)
        x[i] *= gain;
}

/* The bug: <= writes one element too many. */
void clear(int32_t *x, size_t n)
{
    for (size_t i = 0; i <= n; i++)
        x[i] = 0;
}

int32_t mean(const int32_t *x, int32_t n)
{
    int32_t sum = 0;
    for (int32_t i = 0; i < n; i++)
        sum += x[i];
    return sum / n;
}

int32_t first(const int32_t *x)
{
    return x[0];
}
