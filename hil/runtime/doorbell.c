/* The device's half of the doorbell. backends/doorbell.py describes the protocol. */
#include "runtime.h"

struct hil_bell {
    volatile uint32_t request, rung, host_sleeps, spins, ring_fd, answer_fd, pad[10];
    volatile uint32_t answered, sleeps_after; /* each is a value of `rung` */
    struct hil_pipe ring, answer;             /* kept here because handles outlive a reset of the core */
    uint32_t is_open;
    char bytes[28];
};

#define BARRIER() __atomic_thread_fence(__ATOMIC_SEQ_CST)
/* Enough between stores, or between loads, since only an x86 spins. */
#define IN_ORDER() __atomic_signal_fence(__ATOMIC_SEQ_CST)

uintptr_t hil_bell_request(const struct hil_bell *bell)
{
    return bell->request;
}

__attribute__((noinline)) static void open_pipes(struct hil_bell *bell)
{
    bell->ring.handle = hil_pipe_open(bell->ring_fd, false);
    bell->answer.handle = hil_pipe_open(bell->answer_fd, true);
    bell->is_open = true;
}

/* The host allows spinning only while nothing can see virtual time. Otherwise the same few instructions run
 * however it is scheduled, and the pipes' system calls order the memory accesses. */
uintptr_t hil_bell_wait(struct hil_bell *bell)
{
    uint32_t count = bell->rung;
    if (!bell->is_open)
        open_pipes(bell);
    IN_ORDER();
    if (!bell->spins) {
        bell->sleeps_after = count;
        bell->answered = count;
        hil_pipe_write(&bell->answer);
    } else {
        bell->answered = count;
        BARRIER();
        if (bell->host_sleeps)
            hil_pipe_write(&bell->answer);
        for (uint32_t spins = bell->spins; spins; spins--)
            if (bell->rung != count)
                goto rung;
        bell->sleeps_after = count;
    }
    do
        hil_pipe_read(&bell->ring);
    while (bell->rung == count);
rung:
    IN_ORDER();
    return bell->request;
}

void hil_bell_answer(struct hil_bell *bell)
{
    BARRIER();
    bell->answered = bell->rung;
}
