// Runs a checked program on a team of threads.
#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "step.h"

namespace samebits {
namespace {

struct alignas(64) CacheLine {
    char bytes[64];
};

// OpenMP's threads do not survive a fork, and waiting for them would hang the child.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

const Kernels& find_kernels(const char* isa) {
    static const std::vector<const Kernels*> present = instruction_sets();
    for (const Kernels* kernels : present)
        if (!strcmp(kernels->name, isa)) return *kernels;
    throw std::invalid_argument(std::string("native core: this processor cannot run ") + isa);
}

void elementwise(const Step& s, const Worker& w) {
    w.team.share_items(w.shape.batch * w.shape.length, [&](Index t) {
        const Index n = s.width, at = t * n;
        if (s.op == RMS_NORM)
            for (Index i = at; i < at + n; i += s.head_dim)
                w.kernels.rms_norm(s.x + i, s.head_dim, s.other, s.constant, s.y + i);
        else if (s.op == ROTATE) w.kernels.rotate(s.x + at, n, s.other + t * s.head_dim, s.head_dim, s.y + at);
        else (s.op == GATE ? w.kernels.gate : w.kernels.add)(s.x + at, s.other + at, n, s.y + at);
    });
}

void execute(const Step& s, const Worker& w) {
    if (s.starts_stage) s.op == LINEAR ? wait_for_linear(s, w) : w.team.wait();
    switch (s.op) {
    case EMBED: return embed(s, w);
    case LINEAR: return linear(s, w);
    case ROTARY: return rotary(s, w);
    case STORE: return store_keys(s, w);
    case ATTEND: return attend(s, w);
    default: return elementwise(s, w);
    }
}

}  // namespace

std::vector<const Kernels*> instruction_sets() {
    std::vector<const Kernels*> present;
    for (const Kernels* kernels : {avx512_kernels(), avx2_kernels(), neon_kernels(), portable_kernels()})
        if (kernels) present.push_back(kernels);
    return present;
}

int run(const char* isa, int threads, const Instruction* code, Index instructions, const Buffer* buffers,
        Index buffer_count, const Shape& shape) {
    const Kernels& kernels = find_kernels(isa);
    threads = forked ? 1 : std::max(threads, 1);

    // Kept between calls, since fresh pages are slow, and by the calling thread, so that callers never share them.
    static thread_local std::vector<Step> kept_steps;
    static thread_local std::vector<CacheLine> kept_scratch;
    std::vector<Step>& steps = kept_steps;
    steps.clear();
    Scratch most;
    int used = 0;
    for (Index i = 0; i < instructions; i++) {
        Step s = check(code[i], buffers, buffer_count, shape);
        Scratch needs;
        if (s.op == LINEAR) {
            needs = plan_linear(s, i ? &steps.back() : nullptr, kernels, shape.batch * shape.length);
            used |= (s.matrix.mask ? SPARSE_ROWS : DENSE_ROWS) << (s.layout != Layout::ROWS);
        } else if (s.op == ATTEND) {
            const Index keys = round_up(shape.past + shape.length, KEY_BLOCK);
            needs.own = attend_scratch(keys) + keys * sizeof(int32_t);
        }
        most = {std::max(most.own, round_up(needs.own, 128)), std::max(most.shared, needs.shared)};
        steps.push_back(s);
    }
    const size_t lines = ceil_div(threads * most.own + most.shared, sizeof(CacheLine));
    if (kept_scratch.size() < lines) kept_scratch = std::vector<CacheLine>(lines + lines / 8);
    char* scratch = reinterpret_cast<char*>(kept_scratch.data());

    std::vector<Counter> counters(threads + 1);
#pragma omp parallel num_threads(threads)
    {
        Team team(omp_get_thread_num(), omp_get_num_threads(), counters.data());
        const Worker worker{kernels, shape, team, scratch + team.rank * most.own, scratch + threads * most.own};
        for (const Step& step : steps) execute(step, worker);
    }
    return used;
}

}  // namespace samebits
