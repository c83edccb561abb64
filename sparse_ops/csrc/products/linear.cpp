// Chooses a product kernel and spreads a matrix's rows over the threads.
#include <algorithm>

#include "../step.h"
#include "prefetcher.h"

namespace samebits {
namespace {

Index rows_a_task(const Step& s, int threads) {
    const Matrix& m = s.matrix;
    const Index tasks = s.layout == Layout::ROWS ? m.count * m.value_bytes() / TASK_BYTES + 1 : ceil_div(m.rows, TILE_ROWS);
    return round_up(ceil_div(m.rows, round_up(tasks, threads)), 16);
}

// The tokens' inputs in the matrix's order of columns. Any copy is made in `spare`.
const float* in_order(const Matrix& m, const float* x, Index tokens, void* spare) {
    if (!m.groups.order) return x;
    float* sorted = static_cast<float*>(spare);
    for (Index first = 0; first < tokens * m.columns; first += m.columns)
        for (Index i = 0; i < m.columns; i++)
            sorted[first + i] = x[first + std::min<size_t>(m.groups.order[i], m.columns - 1)];
    return sorted;
}

constexpr Index token_bytes(const Matrix& m) { return m.words * WORD * 2 + 4; }
constexpr Index packing_bytes(const Matrix& m) { return 32 * (token_bytes(m) + 64); }

bool same_input(const Matrix& a, const Matrix& b) {
    const int32_t *first = a.groups.order, *second = b.groups.order;
    if (a.byte_rule() || (a.format == GROUPED) != (b.format == GROUPED)) return false;
    return first && second ? !memcmp(first, second, a.columns * sizeof *first) : first == second;
}

// Every thread quantises for itself: for a few tokens that is cheaper than a barrier.
void by_rows(const Step& s, const Worker& w, Index tokens) {
    const Matrix& m = s.matrix;
    const Index width = m.words * WORD;
    char* slot_sums = w.own + ROW_GROUP * terms_bytes(m);
    int16_t* x = reinterpret_cast<int16_t*>(slot_sums + tokens * terms_bytes(m));
    float* scales = reinterpret_cast<float*>(x + tokens * width);
    if (!s.input_is_ready) w.kernels.pack_rows(in_order(m, s.x, tokens, scales + tokens), tokens, m, x, scales, slot_sums);
    const Product product{m, s.other, tokens, s.layout, x, scales, s.y, slot_sums};
    share_rows(s, w, [&](Index first, Index last) { w.kernels.row_product(product, first, last, w.own); });
}

void by_tiles(const Step& s, const Worker& w, Index tokens) {
    const Matrix& m = s.matrix;
    const Index width = m.words * WORD, tile = w.kernels.tile_tokens, tiles = ceil_div(tokens, tile);
    int16_t* x = reinterpret_cast<int16_t*>(w.shared);
    float* scales = reinterpret_cast<float*>(x + tiles * tile * width);
    if (!s.input_is_ready) {
        if (!s.starts_stage) w.team.wait();  // others may still be reading the last tiles
        w.team.share(tiles, [&](Index i) {
            const Index first = i * tile, count = std::min(tile, tokens - first);
            w.kernels.pack_tile(in_order(m, s.x + first * m.columns, count, w.own + packing_bytes(m)), count, m, s.layout,
                                x + first * width, scales + first, w.own);
        });
        w.team.wait();
    }
    const Index step = rows_a_task(s, w.team.size), runs = ceil_div(m.rows, step);
    w.team.share(runs * ceil_div(tokens, TILE_TOKENS), [&](Index task) {
        const Index first = task / runs * TILE_TOKENS, row = task % runs * step;
        const Product product{m, s.other, std::min(TILE_TOKENS, tokens - first), s.layout, x + first * width,
                              scales + first, s.y + first * m.rows};
        w.kernels.tile_product(product, row, std::min(m.rows, row + step), w.own);
    });
}

}  // namespace

Scratch plan_linear(Step& s, const Step* previous, const Kernels& kernels, Index tokens) {
    const Matrix& m = s.matrix;
    if (m.byte_rule()) return plan_byte_linear(s, previous, kernels, tokens);
    // FP8 is slow to decode, which rows do for each zero and each pass too.
    const float density = m.format == SPARSE_FP8 ? 0 : float(m.count) / float(m.rows * m.columns);
    const float tiles_from =
        m.format == GROUPED ? kernels.grouped_tile_tokens : kernels.tile_overhead + kernels.tile_slope * density;
    if (tokens < tiles_from) s.layout = Layout::ROWS;
    else s.layout = m.sparse() ? Layout::COLUMNS : Layout::PAIRS;
    s.input_is_ready = s.follows(previous) && previous->layout == s.layout && same_input(previous->matrix, m);
    const Index sorted = m.groups.order ? m.columns * sizeof(float) : 0, tile = kernels.tile_tokens;
    if (s.layout == Layout::ROWS) return {(ROW_GROUP + tokens) * terms_bytes(m) + tokens * (token_bytes(m) + sorted), 0};
    return {std::max(TILE_SCRATCH, packing_bytes(m) + tile * sorted), round_up(tokens, tile) * token_bytes(m)};
}

void share_rows(const Step& s, const Worker& w, const std::function<void(Index, Index)>& product) {
    if (s.op == INDEXED) return product(0, s.matrix.rows);  // it is one task already
    const Index rows = s.matrix.rows, step = rows_a_task(s, w.team.size);
    Index following = -1;
    w.team.share(ceil_div(rows, step), [&](Index task) {
        if (std::exchange(following, task + 1) != task) Prefetcher(s.matrix, task * step);
        product(task * step, std::min(rows, (task + 1) * step));
    });
}

// Weights do not depend on the stage before, so memory need not stand idle at a barrier.
void wait_for_linear(const Step& s, const Worker& w) {
    const Matrix& m = s.matrix;
    if (m.byte_rule())
        for (Index at = 0; at < m.columns; at += 32) __builtin_prefetch(m.column_scales + at);
    const Index step = s.layout == Layout::PANELS ? w.kernels.panel_rows : rows_a_task(s, w.team.size);
    w.team.wait(Prefetcher(m, step * w.team.first_task(ceil_div(m.rows, step), w.team.rank)));
}

void linear(const Step& s, const Worker& w) {
    const Matrix& m = s.matrix;
    const int kind = m.byte_rule() ? BYTE_ROWS : m.format == GROUPED ? GROUPED_ROWS : m.sparse() ? SPARSE_ROWS : DENSE_ROWS;
    w.used |= kind << (s.layout != Layout::ROWS);
    if (m.byte_rule()) return byte_linear(s, w);
    (s.layout == Layout::ROWS ? by_rows : by_tiles)(s, w, w.shape.tokens);
}

void embed(const Step& s, const Worker& w) {
    const Matrix& m = s.matrix;
    w.team.share_items(w.shape.tokens, [&](Index t) {
        const Index row = std::min<size_t>(s.ids[t], m.rows - 1), first = row * m.columns;
        if (m.byte_rule()) return w.kernels.restore_row(m, row, s.y + t * m.columns);
        if (m.format == GROUPED) return w.kernels.grouped_row(m, row, s.y + t * m.columns);
        for (Index i = 0; i < m.columns; i++) {
            int value = m.narrow() ? static_cast<const int8_t*>(m.values)[first + i] *
                                         m.multipliers[(row * m.words * WORD + i) / GROUP]
                                   : static_cast<const int16_t*>(m.values)[first + i];
            s.y[t * m.columns + i] = float(value) * m.scales[row];
        }
    });
}

void measure(const Step& s, const Worker& w) {
    w.team.share_items(w.shape.tokens, [&](Index t) {
        s.y[t] = w.kernels.largest_block(s.matrix, std::min<size_t>(s.ids[t], s.matrix.rows - 1));
    });
}

}  // namespace samebits
