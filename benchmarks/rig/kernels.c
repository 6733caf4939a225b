/* What every contender calls. */
int add(int a, int b)
{
    return a + b;
}

void add_floats(const float *a, const float *b, float *out, int count)
{
    for (int i = 0; i < count; i++)
        out[i] = a[i] + b[i];
}
