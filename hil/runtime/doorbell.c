/* The device's half of the doorbell. backends/doorbell.py describes the protocol. */
#include "runtime.h"

enum { AWAKE, MAY_SLEEP, WILL_SLEEP };

struct hil_bell {
    volatile uint32_t request, rung, host_sleeps, spins, ring_fd, answer_fd, pad[10];
    volatile uint32_t answered, device_sleeps;
    uint32_t opened, ring, answer; /* kept here because handles outlive a reset of the core */
};

#define BARRIER() __atomic_thread_fence(__ATOMIC_SEQ_CST)

uintptr_t hil_bell_request(const struct hil_bell *bell)
{
    return bell->request;
}

/* The same instructions run however the host is scheduled, which keeps virtual time repeatable. */
static void answer_and_sleep(struct hil_bell *bell, uint32_t count)
{
    bell->device_sleeps = WILL_SLEEP;
    bell->answered = count;
    hil_pipe_write(bell->answer);
    do
        hil_pipe_read(bell->ring);
    while (bell->rung == count);
}

static void answer_and_spin(struct hil_bell *bell, uint32_t count)
{
    bell->answered = count;
    BARRIER();
    if (bell->host_sleeps)
        hil_pipe_write(bell->answer);
    for (uint32_t spins = bell->spins; spins; spins--)
        if (bell->rung != count)
            return;
    bell->device_sleeps = MAY_SLEEP;
    BARRIER();
    while (bell->rung == count)
        hil_pipe_read(bell->ring);
}

void hil_bell_answer(struct hil_bell *bell, bool stay)
{
    uint32_t count = bell->rung;
    if (!bell->opened) {
        bell->ring = hil_pipe_open(bell->ring_fd, false);
        bell->answer = hil_pipe_open(bell->answer_fd, true);
        bell->opened = true;
    }
    BARRIER();
    if (!stay)
        bell->answered = count;
    else if (bell->spins && hil_mailbox.may_spin && !hil_cpu_timers_run())
        answer_and_spin(bell, count);
    else
        answer_and_sleep(bell, count);
    bell->device_sleeps = AWAKE;
    BARRIER();
}
