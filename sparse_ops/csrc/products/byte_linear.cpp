// Spreads a product of the byte rule over the threads.
#include <algorithm>
#include <numeric>

#include "../step.h"

namespace samebits {
namespace {

constexpr Index OWN_TOKENS = 2;  // up to here each thread quantises for itself, which is cheaper than a barrier

Index input_bytes(const Matrix& m, Index tokens) { return round_up(tokens * (byte_pitch(m) + sizeof(ByteToken)), 64); }

ByteProduct quantised(const Step& s, const Worker& w) {
    const Matrix& m = s.matrix;
    const Index count = w.shape.tokens, pitch = byte_pitch(m);
    const bool own = count <= OWN_TOKENS;
    int8_t* x = reinterpret_cast<int8_t*>(own ? w.own : w.shared);
    ByteToken* tokens = reinterpret_cast<ByteToken*>(x + count * pitch);
    auto quantise = [&](Index t) {
        tokens[t] = w.kernels.quantise_bytes(s.x + t * m.columns, m, x + t * pitch, w.own + own * input_bytes(m, count));
    };
    if (!s.input_is_ready && own) {
        for (Index t = 0; t < count; t++) quantise(t);
    } else if (!s.input_is_ready) {
        if (!s.starts_stage) w.team.wait();  // others may still be reading the last input
        w.team.share_items(count, quantise);
        w.team.wait();
    }
    return {m, s.other, count, x, tokens, s.y};
}

void by_panels(const ByteProduct& all, const Worker& w) {
    const Matrix& m = all.matrix;
    const Index panels = ceil_div(m.rows, w.kernels.panel_rows), threads = w.team.size;
    // Too few panels would leave a thread idle, so then the tokens are cut too, though each part unpacks again.
    const Index wanted = panels < 8 * threads ? std::min(threads / std::gcd(panels, threads), all.count / 64) : 1;
    const Index step = ceil_div(all.count, std::max(wanted, ceil_div(all.count, TILE_TOKENS)));
    w.team.share(panels * ceil_div(all.count, step), [&](Index task) {
        const Index first = task / panels * step;
        const ByteProduct part{m, all.bias, std::min(step, all.count - first), all.x + first * byte_pitch(m),
                               all.tokens + first, all.y + first * m.rows};
        w.kernels.byte_panel(part, task % panels * w.kernels.panel_rows, w.own);
    });
}

}  // namespace

Scratch plan_byte_linear(Step& s, const Step* previous, const Kernels& kernels, Index tokens) {
    const Matrix& m = s.matrix;
    s.layout = tokens < std::max(kernels.panel_tokens, OWN_TOKENS + 1) ? Layout::ROWS : Layout::PANELS;
    s.input_is_ready = s.follows(previous) && previous->matrix.byte_rule() && tokens > OWN_TOKENS &&
                       !memcmp(previous->matrix.column_scales, m.column_scales, m.columns * sizeof *m.column_scales);
    const Index row = m.words * WORD * sizeof(float);
    if (tokens <= OWN_TOKENS) return {input_bytes(m, tokens) + row, 0};
    return {std::max(row, PANEL_SCRATCH), input_bytes(m, tokens)};
}

void byte_linear(const Step& s, const Worker& w) {
    const ByteProduct product = quantised(s, w);
    if (s.layout == Layout::PANELS) return by_panels(product, w);
    share_rows(s, w, [&](Index first, Index last) { w.kernels.byte_rows(product, first, last); });
}

}  // namespace samebits
