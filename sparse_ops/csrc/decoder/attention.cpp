// Positions, the cache's layout, and the spreading of queries over the threads.
#include <algorithm>
#include <cmath>

#include "../step.h"

namespace samebits {
namespace {

constexpr double TURN = 6.283185307179586;

// Taylor terms of the cosine (from 0) or of sin(x)/x (from 1), each the nearest double to ±1/n!.
struct Terms {
    double term[11];

    constexpr explicit Terms(int first) : term() {
        double factorial = 1;  // exact up to 22!
        for (int i = 0, n = first; i < 11; i++, n += 2) {
            term[i] = (i % 2 ? -1 : 1) / factorial;
            factorial *= (n + 1) * (n + 2);
        }
    }

    double operator()(double x) const {
        double total = term[10];
        for (int i = 9; i >= 0; i--) total = total * x + term[i];
        return total;
    }
};

constexpr Terms COS(0), SIN(1);

float flush(float x) { return std::fabs(x) < 0x1p-60f ? 0.0f : x; }

Head head_of(const Step& s, const Shape& shape, const Sequence& sequence, Index kv_head) {
    const Index padded = round_up(s.head_dim, 16), first = kv_head * 2 * shape.capacity;
    int16_t* keys = s.cache + first * padded;
    float* scales = s.cache_scales + first;
    return {s.head_dim, padded, keys, keys + shape.capacity * padded, scales, scales + shape.capacity, sequence.pages()};
}

// Numbers the sequence's real tokens, from the page on which its first query's window starts. Padding gets the
// negative of the count so far. Returns that page's first key.
Index rank_keys(const Step& s, const Sequence& sequence, const int64_t* mask, int32_t* ranks) {
    Index first = s.window ? sequence.length - sequence.count : 0;
    for (Index seen = 0; first > 0 && seen < s.window; first--) seen += !mask || mask[first - 1];
    first -= first % PAGE;
    int32_t count = 0;
    for (Index key = first; key < sequence.length; key++) ranks[key] = !mask || mask[key] ? ++count : -count;
    return first;
}

}  // namespace

void rotary(const Step& s, const Worker& w) {
    const Index half = s.head_dim / 2;
    w.team.share_items(w.shape.tokens, [&](Index t) {
        for (Index i = 0; i < half; i++) {
            const double turns = double(float(s.ids[t]) * s.other[i]) * (1 / TURN);
            const double angle = (turns - std::rint(turns)) * TURN, square = angle * angle;
            s.y[t * s.head_dim + i] = flush(float(COS(square)) * s.constant);
            s.y[t * s.head_dim + half + i] = flush(float(SIN(square) * angle) * s.constant);
        }
    });
}

void store_keys(const Step& s, const Worker& w) {
    w.team.share(w.shape.sequences * s.kv_heads, [&](Index task) {
        const Sequence& sequence = s.sequence(task / s.kv_heads);
        const Index kv_head = task % s.kv_heads;
        const Head head = head_of(s, w.shape, sequence, kv_head);
        int16_t q[MAX_HEAD_DIM];
        for (Index t = 0; t < sequence.count; t++) {
            const Index slot = head.slot(sequence.length - sequence.count + t);
            const Index from = ((sequence.first + t) * s.kv_heads + kv_head) * head.dim;
            head.key_scales[slot] = w.kernels.quantise(s.x + from, head.dim, q);
            int16_t* to = head.keys + slot / PAGE * PAGE * head.padded_dim + slot % PAGE * 2;
            for (Index i = 0; i < head.padded_dim; i += 2) memcpy(to + i * PAGE, q + i, 4);

            head.value_scales[slot] = w.kernels.quantise(s.other + from, head.dim, q);
            to = head.values + slot / 2 * 2 * head.padded_dim + slot % 2;
            for (Index i = 0; i < head.padded_dim; i++) to[2 * i] = q[i];
        }
    });
}

// A task is a tile of the rows that share a key head: each of a sequence's queries, for each head of the group.
void attend(const Step& s, const Worker& w) {
    const Shape& shape = w.shape;
    const Index group = s.heads / s.kv_heads;
    // Smaller tiles where whole ones would leave a thread idle.
    const Index tile = std::clamp<Index>(shape.tokens * s.heads / (2 * w.team.size), 1, QUERY_TILE);
    auto tiles_of = [&](Index i) { return ceil_div(s.sequence(i).count * group, tile); };
    Index tasks = 0;
    for (Index i = 0; i < shape.sequences; i++) tasks += tiles_of(i) * s.kv_heads;

    int32_t* ranks = reinterpret_cast<int32_t*>(w.own + attend_scratch(shape.held));
    Index index = 0, start = 0;        // the present sequence, and its first task
    Index ranked = -1, first_key = 0;  // the one whose ranks are there, and from where
    w.team.share_items(tasks, [&](Index task) {
        if (task < start) index = start = 0;
        while (task >= start + tiles_of(index) * s.kv_heads) start += tiles_of(index++) * s.kv_heads;
        const Sequence& sequence = s.sequence(index);
        const Index tiles = tiles_of(index), kv_head = (task - start) / tiles;
        const Index first = (tiles - 1 - (task - start) % tiles) * tile;  // the longest first
        Queries queries;
        queries.count = std::min(tile, sequence.count * group - first);
        queries.cap = s.cap;
        if (std::exchange(ranked, index) != index)
            first_key = rank_keys(s, sequence, s.mask ? s.mask + index * shape.keys + sequence.skipped : nullptr, ranks);
        for (Index r = 0; r < queries.count; r++) {
            const Index t = (first + r) / group, head = kv_head * group + (first + r) % group;
            const Index at = ((sequence.first + t) * s.heads + head) * s.head_dim;
            queries.q[r] = s.x + at;
            queries.y[r] = s.y + at;
            queries.end[r] = sequence.length - sequence.count + t + 1;
            queries.after[r] = s.window ? std::max<Index>(0, std::abs(ranks[queries.end[r] - 1]) - s.window) : 0;
            queries.sinks[r] = s.sinks ? s.sinks[head] : -INFINITY;
        }
        // The kernel starts at the first page that any of these queries sees.
        Index skipped = first_key;
        while (s.window && skipped + PAGE < queries.end[0] && std::abs(ranks[skipped + PAGE - 1]) <= queries.after[0])
            skipped += PAGE;
        Head seen = head_of(s, shape, sequence, kv_head);
        seen.pages += skipped / PAGE;
        queries.ranks = ranks + skipped;
        for (Index r = 0; r < queries.count; r++) queries.end[r] -= skipped;
        w.kernels.attend(seen, queries, w.own);
    });
}

}  // namespace samebits
