// Runs a checked program on a team of threads.
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>

#include "step.h"

namespace samebits {
namespace {

constexpr Index KEPT_BYTES = 1 << 27;  // of scratch for each thread

struct alignas(64) CacheLine {
    char bytes[64];
};

// OpenMP's threads do not survive a fork, and waiting for them would hang the child.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// The calls that GCC makes of `omp parallel`. LLVM's and Intel's runtimes answer them too.
struct {
    void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
    int (*rank)(), (*size)();
} openmp;

const Kernels& find_kernels(const char* isa) {
    static const std::vector<const Kernels*> present = instruction_sets();
    for (const Kernels* kernels : present)
        if (!strcmp(kernels->name, isa)) return *kernels;
    throw std::invalid_argument(std::string("native core: this processor cannot run ") + isa);
}

void elementwise(const Step& s, const Worker& w) {
    w.team.share_items(w.shape.tokens, [&](Index t) {
        const Index n = s.width, at = t * n;
        const Kernels& k = w.kernels;
        const float* x = s.x + at;
        switch (s.op) {
        case RMS_NORM:
            for (Index i = 0; i < n; i += s.head_dim) k.rms_norm(x + i, s.head_dim, s.other, s.constant, s.y + at + i);
            return;
        case ROTATE: return k.rotate(x, n, s.other + t * s.count, s.count, s.head_dim, s.y + at);
        case GATE: return k.gate(x, s.other + at, n, s.curve, s.y + at);
        case SCALE: return k.scale(x, n, s.constant, s.y + at);
        case CAP: return k.cap(x, n, s.constant, s.y + at);
        case COLUMNS: return void(std::copy_n(x + s.first, s.count, s.y + t * s.count));
        case ROUTE: return k.route(x, n, s.chosen, s.among, s.y + t * 2 * s.chosen);
        case MIX: return k.mix(x, n / s.chosen, s.routes + (2 * t + 1) * s.chosen, s.chosen, s.y + at / s.chosen);
        default: return k.add(x, s.other + at, n, s.y + at);
        }
    });
}

void execute(const Step& s, const Worker& w) {
    if (s.starts_stage) s.op == LINEAR ? wait_for_linear(s, w) : w.team.wait();
    switch (s.op) {
    case EMBED: return embed(s, w);
    case LINEAR: return linear(s, w);
    case INDEXED: return indexed(s, w);
    case MEASURE: return measure(s, w);
    case ROTARY: return rotary(s, w);
    case STORE: return store_keys(s, w);
    case ATTEND: return attend(s, w);
    default: return elementwise(s, w);
    }
}

}  // namespace

void use_threads_of(const char* path) {
    void* library = dlopen(path, RTLD_LAZY);
    auto find = [&](auto& function, const char* name) {
        if (!library || !(function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name))))
            throw std::invalid_argument(std::string("native core: ") + path + " was built without OpenMP's " + name);
    };
    find(openmp.rank, "omp_get_thread_num"), find(openmp.size, "omp_get_num_threads"), find(openmp.parallel, "GOMP_parallel");
}

std::vector<const Kernels*> instruction_sets() {
    std::vector<const Kernels*> present;
    for (const Kernels* kernels : {avx512_kernels(), avx512_vnni_kernels(), avx_vnni_kernels(), avx2_kernels(),
                                   neon_dot_kernels(), neon_kernels(), portable_kernels()})
        if (kernels) present.push_back(kernels);
    return present;
}

void with_team(int threads, Scratch needs, const std::function<void(Team&, char*, char*)>& body) {
    // Kept between calls, since fresh pages are slow, and by the calling thread, so that callers never share it.
    static thread_local std::vector<CacheLine> kept;
    const Index own = round_up(needs.own, 128);
    const size_t lines = ceil_div(threads * own + needs.shared, sizeof(CacheLine));
    if (kept.size() < lines) kept = std::vector<CacheLine>(lines + lines / 8);
    char* scratch = reinterpret_cast<char*>(kept.data());
    std::vector<Counter> counters(threads + 1);
    auto join = [&] {
        Team team(openmp.rank(), openmp.size(), counters.data());
        body(team, scratch + team.rank * own, scratch + threads * own);
    };
    openmp.parallel([](void* call) { (*static_cast<decltype(join)*>(call))(); }, &join, threads, 0);
    if (own > KEPT_BYTES) kept = std::vector<CacheLine>();
}

int run(const char* isa, int threads, const Instruction* code, Index instructions, const Buffer* buffers,
        Index buffer_count, const Shape& shape) {
    const Kernels& kernels = find_kernels(isa);
    threads = forked ? 1 : std::max(threads, 1);
    if (instructions == 1 && code->op >= PRODUCT && code->op <= EVALUATE)
        return general::run({*code, buffers, buffer_count}, kernels.general, threads), 0;

    static thread_local std::vector<Step> kept_steps;
    std::vector<Step>& steps = kept_steps;
    steps.clear();
    Scratch most;
    for (Index i = 0; i < instructions; i++) {
        Step s = check({code[i], buffers, buffer_count}, shape);
        Scratch needs;
        if (s.op == LINEAR) {
            needs = plan_linear(s, i ? &steps.back() : nullptr, kernels, shape.tokens);
        } else if (s.op == INDEXED) {
            needs = plan_indexed(s, kernels, shape.tokens);
        } else if (s.op == ATTEND) {
            const Index keys = round_up(shape.held, PAGE);
            needs.own = attend_scratch(keys) + keys * sizeof(int32_t);
        }
        most = {std::max(most.own, needs.own), std::max(most.shared, needs.shared)};
        steps.push_back(s);
    }
    std::atomic<int> all_used{0};
    with_team(threads, most, [&](Team& team, char* own, char* shared) {
        int used = 0;
        for (const Step& step : steps) execute(step, {kernels, shape, team, own, shared, used});
        all_used |= used;
    });
    return all_used;
}

}  // namespace samebits
