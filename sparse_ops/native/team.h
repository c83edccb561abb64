// One thread's view of the threads that run a program. They are torch's own OpenMP threads: a second pool
// would fight torch's spinning workers for the cores.
#pragma once

#include <sched.h>

#include <atomic>

#include "kernels.h"

namespace samebits {

struct Barrier {
    alignas(64) std::atomic<Index> arrivals{0};
};

class Team {
public:
    const int rank, size;

    // `tickets` has a zeroed counter for each call of `share`.
    Team(int rank, int size, Barrier& barrier, std::atomic<Index>* tickets)
        : rank(rank), size(size), barrier(barrier), tickets(tickets) {}

    // Waits for all threads, calling `idle` meanwhile. OpenMP's barrier makes a system call each time.
    template <class Idle> void wait(Idle idle) {
        if (size == 1) return;
        expected += size;
        barrier.arrivals.fetch_add(1, std::memory_order_acq_rel);
        for (int spins = 0; barrier.arrivals.load(std::memory_order_acquire) < expected; spins++) {
            if (spins < 4096) idle();
            else sched_yield();
        }
    }

    void wait() { wait([] {}); }

    // Runs each task once. A thread starts with the task of its own rank, then takes what is left.
    template <class F> void share(Index tasks, F f) {
        std::atomic<Index>& ticket = *tickets++;
        for (Index task = rank; task < tasks; task = size + ticket.fetch_add(1, std::memory_order_relaxed)) {
            f(task);
            if (tasks <= size) break;
        }
    }

    // The same for many small items, in a few runs a thread.
    template <class F> void share_items(Index items, F f) {
        const Index step = ceil_div(items, 4 * size);
        share(ceil_div(items, step), [&](Index task) {
            for (Index item = task * step; item < items && item < (task + 1) * step; item++) f(item);
        });
    }

private:
    Barrier& barrier;
    std::atomic<Index>* tickets;
    Index expected = 0;
};

}  // namespace samebits
