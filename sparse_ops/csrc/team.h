// One thread's view of the threads that run a program. They are torch's own OpenMP threads: a second pool
// would fight torch's spinning workers for the cores.
#pragma once

#include <sched.h>

#include <atomic>

#include "kernels.h"

namespace samebits {

struct alignas(128) Counter {
    std::atomic<uint64_t> value{0};
};

class Team {
public:
    const int rank, size;

    // `counters` are zeroed: one for each thread's next task, and then one for the barrier.
    Team(int rank, int size, Counter* counters) : rank(rank), size(size), counters(counters) {}

    // Waits for all threads. `useful()` does a little work meanwhile, or returns false.
    // OpenMP's own barrier makes a system call each time.
    template <class Useful> void wait(Useful useful) {
        std::atomic<uint64_t>& arrivals = counters[size].value;
        expected += size;
        arrivals.fetch_add(1, std::memory_order_acq_rel);
        for (int spins = 0; arrivals.load(std::memory_order_acquire) < expected;)
            if (!useful()) spins++ < 1000 ? relax() : void(sched_yield());
    }

    void wait() {
        wait([] { return false; });
    }

    Index first_task(Index tasks, int thread) const { return ceil_div(tasks * thread, size); }

    // Runs each task once. A thread goes through its own run of them in order, which keeps its memory streams
    // unbroken, and then helps any thread that is still in the same round.
    template <class F> void share(Index tasks, F f) {
        if (tasks <= size) {
            if (rank < tasks) f(rank);
            return;
        }
        round += uint64_t(1) << 32;
        counters[rank].value.store(round + first_task(tasks, rank), std::memory_order_relaxed);
        for (int turn = 0; turn < size; turn++) {
            const int owner = (rank + turn) % size;
            std::atomic<uint64_t>& next = counters[owner].value;
            const uint64_t end = first_task(tasks, owner + 1);
            for (uint64_t seen; (seen = next.load(std::memory_order_relaxed)) - round < end;)
                if (next.compare_exchange_weak(seen, seen + 1, std::memory_order_relaxed)) f(Index(seen - round));
        }
    }

    // The same for many small items, in a few tasks a thread.
    template <class F> void share_items(Index items, F f) {
        const Index step = ceil_div(items, 16 * size);
        share(ceil_div(items, step), [&](Index task) {
            for (Index item = task * step; item < items && item < (task + 1) * step; item++) f(item);
        });
    }

private:
    Counter* counters;
    uint64_t expected = 0, round = 0;

    static void relax() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }
};

}  // namespace samebits
