#pragma once

#include <algorithm>

#include "../kernels.h"

namespace samebits {

constexpr Index TASK_BYTES = 128 << 10;  // of weights, for a few tokens

// Pulls the weights from one row on towards the core, a few lines a call. The kernels only fetch well ahead.
class Prefetcher {
public:
    Prefetcher(const Matrix& m, Index row) {
        if (row >= m.rows) return;
        if (m.sparse()) mask = m.mask + row * m.words * 8;
        __builtin_prefetch(m.scales + row);
        if (m.tables)
            for (Index at = 0; at < 1024; at += 64) __builtin_prefetch(m.tables + row * m.words + at);
        if (const Groups& g = m.groups; g.terms) {
            const char* terms = static_cast<const char*>(g.terms) + row * g.parts * g.count * (g.blocks ? 1 : 2);
            for (Index at = 0; at < 2048; at += 64) __builtin_prefetch(terms + at);
            for (Index at = 0; at < 256; at += 32) __builtin_prefetch(g.blocks + row * g.parts * g.block_count + at);
        }
        const Index start = m.sparse() ? std::min<size_t>(m.row_offsets[row], m.count) : row * (m.count / m.rows);
        values = static_cast<const char*>(m.values) + start * m.value_bytes();
        end = values + std::min<Index>((m.count - start) * m.value_bytes(), TASK_BYTES);
        for (int i = 0; i < 16; i++) (*this)();
    }

    bool operator()() {
        if (values >= end) return false;
        for (int line = 0; line < 4; line++, values += 64) __builtin_prefetch(values, 0, 2);
        if (mask) __builtin_prefetch(mask, 0, 2), mask += 64;
        return true;
    }

private:
    const char *values = nullptr, *end = nullptr;
    const uint8_t* mask = nullptr;
};

}  // namespace samebits
