// Products with a few tokens. Columns lie across the lanes and each weight is read once, straight from the
// checkpoint's layout, so one token runs at the speed of memory.

constexpr Index PREFETCH_BYTES = 10 << 10;  // at 4 kB, 4-bit weights came a tenth slower

// A group's rows are several short streams, which the hardware prefetcher follows badly. This runs ahead of them
// through one array, a little at each step, so that memory is busy all through the multiplying.
struct Prefetch {
    uintptr_t place, pace;

    INLINE Prefetch(const void* group, Index bytes, Index distance, Index steps)
        : place(uintptr_t(group) + greater(bytes, distance)), pace(uint32_t(bytes) / uint32_t(steps) + 1) {}

    template <int LINES> INLINE void step() {
        UNROLL for (int line = 0; line < LINES; line++) __builtin_prefetch(reinterpret_cast<void*>(place + 64 * line));
        place += pace;
    }
};

struct RowGroup {
    const Product& p;
    Index first_row, rows;
    Prefetch values, mask;
    Terms* terms;  // if grouped
};

// Scales each token's sums, of the group's four rows.
template <int TOKENS, class Sums> INLINE void write_rows(const RowGroup& group, Index first_token, Sums sums) {
    const Product& p = group.p;
    Floats4 scales, bias{};
    UNROLL for (int r = 0; r < ROW_GROUP; r++) {
        scales[r] = p.matrix.scales[group.first_row + lesser<Index>(r, group.rows - 1)];
        if (p.bias) bias[r] = p.bias[group.first_row + lesser<Index>(r, group.rows - 1)];
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
        const Floats4 y = sums(t) * scales * p.token_scales[first_token + t];
        store_some(p.y + (first_token + t) * p.matrix.rows + group.first_row, p.bias ? y + bias : y, group.rows);
    }
}

template <int TOKENS, class R>
__attribute__((noinline)) void row_pass(RowGroup& group, const R (&first)[ROW_GROUP], Index first_token) {
    const Index words = group.p.matrix.words;
    const int16_t* x = group.p.x + first_token * words * WORD;
    Prefetch values = group.values;
    R row[ROW_GROUP];
    UNROLL for (int r = 0; r < ROW_GROUP; r++) row[r] = first[r];

    Ints high[TOKENS][ROW_GROUP] = {}, low[TOKENS][ROW_GROUP] = {};
    Index word = 0;
    do {
        const Index end = lesser(word + STRETCH / WORD, words);
        if constexpr (R::SPARSE) group.mask.step<ROW_GROUP>();
        do {
            values.step<R::LINES>();
            UNROLL for (int i = 0; i < WORD; i += R::STEP)
                UNROLL for (int r = 0; r < ROW_GROUP; r++)
                    row[r].next(word, i, [&](int at, Shorts w) LAMBDA {
                        const int16_t* from = x + word * WORD * TOKENS + at;
                        UNROLL for (int t = 0; t < TOKENS; t++)
                            low[t][r] = multiply_add(low[t][r], w, load<Shorts>(from + t * WORD));
                    });
        } while (++word < end);
        UNROLL for (int t = 0; t < TOKENS; t++)
            UNROLL for (int r = 0; r < ROW_GROUP; r++) pin(low[t][r]), carry<16>(high[t][r], low[t][r]);
    } while (word < words);
    group.values = values;

    write_rows<TOKENS>(group, first_token, [&](int t) LAMBDA {
        return carried_to_float<Floats4>(lane_sums(high[t][0], high[t][1], high[t][2], high[t][3]),
                                         lane_sums(low[t][0], low[t][1], low[t][2], low[t][3]));
    });
}

// An offset multiplies the sum of its columns' inputs once. A lane may then wrap, but a stretch's total fits.
template <int TOKENS, class R>
__attribute__((noinline)) void grouped_pass(RowGroup& group, const R (&first)[ROW_GROUP], Index first_token) {
    const Index words = group.p.matrix.words, stretches = ceil_div(words, STRETCH / WORD);
    const int16_t* x = group.p.x + first_token * words * WORD;
    Prefetch values = group.values;
    R row[ROW_GROUP];
    UNROLL for (int r = 0; r < ROW_GROUP; r++) row[r] = first[r], row[r].levels = first[0].levels;  // so they are loaded once

    const bool has_offsets = group.p.matrix.groups.parts == 2;
    const Terms* inputs = static_cast<const Terms*>(group.p.slot_sums) + first_token * stretches;
    Ints4 high[TOKENS] = {}, low[TOKENS] = {};
    for (Index stretch = 0, word = 0; stretch < stretches; stretch++) {
        const Terms* terms = group.terms + stretch * ROW_GROUP;
        Ints sums[TOKENS][ROW_GROUP] = {};
        if (has_offsets)
            UNROLL for (int t = 0; t < TOKENS; t++)
                UNROLL for (int r = 0; r < ROW_GROUP; r++)
                    sums[t][r] = offset_sums(terms[r], inputs[t * stretches + stretch]);
        const Index start = word, end = lesser(word + STRETCH / WORD, words);
        do {
            values.step<R::LINES>();
            UNROLL for (int r = 0; r < ROW_GROUP; r++)
                UNROLL for (int i = 0; i < WORD; i += BYTES)
                    row[r].next(word, i, terms[r].of_word(MULTIPLIERS, word - start), [&](int at, Shorts w) LAMBDA {
                        const int16_t* from = x + word * WORD * TOKENS + at;
                        UNROLL for (int t = 0; t < TOKENS; t++)
                            sums[t][r] = multiply_add(sums[t][r], w, load<Shorts>(from + t * WORD));
                    });
        } while (++word < end);
        UNROLL for (int t = 0; t < TOKENS; t++)
            UNROLL for (int r = 0; r < ROW_GROUP; r++) pin(sums[t][r]);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            low[t] += lane_sums(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
            carry<16>(high[t], low[t]);
        }
    }
    group.values = values;
    write_rows<TOKENS>(group, first_token, [&](int t) LAMBDA { return carried_to_float<Floats4>(high[t], low[t]); });
}

constexpr int most_tokens(bool grouped) { return grouped ? lesser(ROW_TOKENS, 4) : ROW_TOKENS; }  // decoding takes registers

// The tokens are dealt evenly to the fewest passes, and each pass's activations are [word][its tokens][WORD].
constexpr Index tokens_a_pass(const Matrix& m, Index tokens) {
    return ceil_div(tokens, ceil_div(tokens, most_tokens(m.format == GROUPED)));
}

void pack_rows(const float* x, Index tokens, const Matrix& m, int16_t* q, float* scales, void* slot_sums) {
    const Index step = tokens_a_pass(m, tokens), width = m.words * WORD;
    for (Index first = 0; first < tokens; first += step)
        for (Index t = 0, count = lesser(step, tokens - first); t < count; t++) {
            int16_t* own = q + first * width + t * WORD;
            scales[first + t] = quantise_for(m, x + (first + t) * m.columns, own, count * WORD);
            Terms* sums = static_cast<Terms*>(slot_sums) + (first + t) * (terms_bytes(m) / TERMS_BYTES);
            if (m.format == GROUPED) sum_slots(own, m.words, count * WORD, sums);
        }
}

template <class R> void row_groups(const Product& p, Index first_row, Index last_row, void* scratch) {
    const Matrix& m = p.matrix;
    const Index step = tokens_a_pass(m, p.tokens), passes = ceil_div(p.tokens, step);
    const Index row_size = R::GROUPED ? m.words * 8 * m.bits : m.columns;
    const Index rows_ahead = R::GROUPED ? greater<Index>(ROW_GROUP, PREFETCH_BYTES / row_size) : 0;
    for (Index first = first_row; first < last_row; first += ROW_GROUP) {
        const Index rows = lesser<Index>(ROW_GROUP, m.rows - first);
        R row[ROW_GROUP];
        UNROLL for (int r = 0; r < ROW_GROUP; r++) row[r] = R(m, first + lesser<Index>(r, rows - 1));
        const Index count = R::SPARSE ? m.row_offsets[first + rows] - m.row_offsets[first] : rows * row_size;
        RowGroup group{p, first, rows, Prefetch(row[0].values, count * sizeof(*R::values), PREFETCH_BYTES, passes * m.words),
                       Prefetch(row[0].mask, ROW_GROUP * 8 * m.words, PREFETCH_BYTES / 4, passes * ceil_div(m.columns, STRETCH)),
                       static_cast<Terms*>(scratch)};
        if constexpr (R::NARROW)
            for (Index at = 0; at < ROW_GROUP * m.words * WORD / GROUP; at += 64)
                __builtin_prefetch(row[0].multipliers + PREFETCH_BYTES / 4 + at);
        if constexpr (R::GROUPED)  // rows past the last get junk
            fill_terms(m, first, rows, 0, ceil_div(m.columns, STRETCH), rows_ahead, group.terms);
        if constexpr (R::SPARSE) __builtin_prefetch(m.row_offsets + first + 32);
        __builtin_prefetch(m.scales + first + 32);
        for (Index token = 0; token < p.tokens; token += step)
            with_constant<most_tokens(R::GROUPED)>(lesser(step, p.tokens - token), [&](auto tokens) {
                if constexpr (R::GROUPED) grouped_pass<tokens>(group, row, token);
                else row_pass<tokens>(group, row, token);
            });
    }
}

void row_product(const Product& p, Index first_row, Index last_row, void* scratch) {
    auto run = [&](auto form) { row_groups<decltype(form)>(p, first_row, last_row, scratch); };
    p.matrix.format == GROUPED ? with_grouped_row_type(p.matrix, run) : with_row_type(p.matrix, run);
}
