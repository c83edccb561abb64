// The indexed product. A task is some rows of one expert, for the tokens that chose it. One thread carries it out as
// a plain product, alone, so there is no barrier between experts, and no other expert's weights are read.
#include <algorithm>

#include "../step.h"
#include "prefetcher.h"

namespace samebits {
namespace {

Matrix some_rows(Matrix m, Index first, Index rows) {
    m.scales += first;
    if (m.sparse()) {
        m.mask += first * m.words * 8, m.row_offsets += first;
    } else {
        const Index each = m.count / m.rows;
        m.values = static_cast<const char*>(m.values) + first * each * m.value_bytes(), m.count = rows * each;
    }
    if (m.multipliers) m.multipliers += first * m.words * (WORD / GROUP);
    if (m.tables) m.tables += first * m.words;
    if (m.gains) m.gains += first;
    if (Groups& g = m.groups; g.terms) {
        g.terms = static_cast<const char*>(g.terms) + first * g.parts * g.count * (g.blocks ? 1 : 2);
        if (g.blocks) g.blocks += first * g.parts * g.block_count;
    }
    m.rows = rows;
    return m;
}

// Some of the pairs of a token and one of its choices, all for one expert.
struct Share {
    int32_t expert, first, count;
};

// Where the parts of a thread's scratch start. The plain product's own and shared scratch come last.
struct Places {
    Index most, pairs, shares, x, y, end;

    Places(const Step& s, Index tokens) : most(std::min(TILE_TOKENS, tokens)) {
        const Index count = tokens * s.chosen;
        pairs = round_up((s.experts + 2) * sizeof(int32_t), 64);
        shares = pairs + round_up(count * sizeof(int32_t), 64);
        x = shares + round_up((s.experts + count / most) * sizeof(Share), 64);
        y = x + round_up(most * s.matrix.columns * sizeof(float), 64);
        end = y + round_up(most * (s.matrix.rows / s.experts) * sizeof(float), 64);
    }
};

// Sorts the pairs by expert, and returns how many shares they make. Those of no expert here come last.
Index sort_pairs(const Step& s, Index count, Index most, int32_t* ends, int32_t* pairs, Share* shares) {
    auto expert_of = [&](Index pair) {
        const float number = s.routes[pair + pair / s.chosen * s.chosen];
        return number >= 0 && number < s.experts ? Index(number) : s.experts;
    };
    std::fill_n(ends, s.experts + 2, 0);
    for (Index pair = 0; pair < count; pair++) ends[expert_of(pair) + 1]++;
    Index made = 0;
    for (int32_t expert = 0; expert < s.experts; expert++) {
        ends[expert + 1] += ends[expert];
        for (int32_t first = ends[expert]; first < ends[expert + 1]; first += most)
            shares[made++] = {expert, first, std::min<int32_t>(most, ends[expert + 1] - first)};
    }
    for (Index pair = 0; pair < count; pair++) pairs[ends[expert_of(pair)]++] = pair;
    return made;
}

}  // namespace

Scratch plan_indexed(const Step& s, const Kernels& kernels, Index tokens) {
    const Places places(s, tokens);
    Index most = 0;
    Step plain = s;
    for (Index count = 1; count <= places.most; count++) {
        const Scratch needs = plan_linear(plain, nullptr, kernels, count);
        most = std::max(most, round_up(needs.own, 64) + needs.shared);
    }
    return {places.end + most, 0};
}

void indexed(const Step& s, const Worker& w) {
    const Places places(s, w.shape.tokens);
    const Index n = s.matrix.columns, m = s.matrix.rows / s.experts, count = w.shape.tokens * s.chosen;
    int32_t *ends = reinterpret_cast<int32_t*>(w.own), *pairs = reinterpret_cast<int32_t*>(w.own + places.pairs);
    Share* shares = reinterpret_cast<Share*>(w.own + places.shares);
    float *x = reinterpret_cast<float*>(w.own + places.x), *y = reinterpret_cast<float*>(w.own + places.y);
    const Index made = sort_pairs(s, count, places.most, ends, pairs, shares);
    for (Index i = ends[s.experts - 1] + w.team.rank; i < count; i += w.team.size) std::fill_n(s.y + pairs[i] * m, m, 0.0f);

    // A thread quantises an expert's inputs once for all the tasks of it that it takes in a row.
    const Index bytes = s.matrix.count * s.matrix.value_bytes() / s.experts;
    const Index step = round_up(ceil_div(m, bytes / TASK_BYTES + 1), w.shape.tokens < 4 ? 16 : 64), runs = ceil_div(m, step);
    const Index pairs_an_input = s.width == n ? s.chosen : 1;
    Counter counters[2];
    Team alone(0, 1, counters);
    Index following = -1, ready = -1;  // the task after the last, and what names the inputs that are quantised
    w.team.share(made * runs, [&](Index task) {
        const Share& share = shares[task / runs];
        const int32_t* own = pairs + share.first;
        const Index first = task % runs * step, rows = std::min(step, m - first), row = share.expert * m + first;
        if (std::exchange(following, task + 1) != task || !first) Prefetcher(s.matrix, row);

        Step plain = s;
        const Scratch needs = plan_linear(plain, nullptr, w.kernels, share.count);
        const bool is_lone = share.count == 1;
        const Index inputs = is_lone ? own[0] / pairs_an_input : count + task / runs;
        plain.input_is_ready = std::exchange(ready, inputs) == inputs;
        plain.matrix = some_rows(s.matrix, row, rows);
        plain.other = s.other ? s.other + row : nullptr;
        plain.x = is_lone ? s.x + inputs * n : x;
        plain.y = is_lone ? s.y + own[0] * m + first : y;
        for (Index i = 0; i < share.count && !is_lone && !plain.input_is_ready; i++)
            std::copy_n(s.x + own[i] / pairs_an_input * n, n, x + i * n);
        char* scratch = w.own + places.end;
        linear(plain, {w.kernels, Shape{share.count}, alone, scratch, scratch + round_up(needs.own, 64), w.used});
        for (Index i = 0; i < share.count && !is_lone; i++) std::copy_n(y + i * rows, rows, s.y + own[i] * m + first);
    });
}

}  // namespace samebits
