/* What a kernel prints must not wait in a buffer, where a crash would lose it. */
#include <stdio.h>

__attribute__((constructor(101))) static void hil_unbuffer(void)
{
    setvbuf(stdout, NULL, _IONBF, 0);
}
