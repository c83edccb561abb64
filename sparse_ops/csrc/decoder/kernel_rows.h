// Products with a few tokens. Columns lie across the lanes and each weight is read once, straight from the
// checkpoint's layout, so one token runs at the speed of memory.

constexpr int ROW_GROUP = 4;  // rows that share one pass over the activations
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
};

template <int TOKENS, class R>
__attribute__((noinline)) void row_pass(RowGroup& group, const R (&first)[ROW_GROUP], Index first_token) {
    const Product& p = group.p;
    const Index words = p.matrix.words;
    const int16_t* x = p.x + first_token * words * WORD;
    Prefetch values = group.values;
    R row[ROW_GROUP];
    UNROLL for (int r = 0; r < ROW_GROUP; r++) row[r] = first[r];

    Ints high[TOKENS][ROW_GROUP] = {}, low[TOKENS][ROW_GROUP] = {};
    Terms terms[ROW_GROUP];
    Index word = 0;
    do {
        const Index end = lesser(word + STRETCH / WORD, words);
        if constexpr (R::SPARSE) group.mask.step<ROW_GROUP>();
        if constexpr (R::GROUPED)
            for (int r = 0; r < ROW_GROUP; r++) terms[r].fill(p.matrix, group.first_row + lesser<Index>(r, group.rows - 1), word);
        do {
            values.step<R::LINES>();
            UNROLL for (int i = 0; i < WORD; i += R::STEP)
                UNROLL for (int r = 0; r < ROW_GROUP; r++) {
                    auto use = [&](int at, Shorts w) LAMBDA {
                        const int16_t* from = x + word * WORD * TOKENS + at;
                        UNROLL for (int t = 0; t < TOKENS; t++)
                            low[t][r] = multiply_add(low[t][r], w, load<Shorts>(from + t * WORD));
                    };
                    if constexpr (R::GROUPED) row[r].next(word, i, terms[r], use);
                    else row[r].next(word, i, use);
                }
        } while (++word < end);
        UNROLL for (int t = 0; t < TOKENS; t++)
            UNROLL for (int r = 0; r < ROW_GROUP; r++) pin(low[t][r]), carry<16>(high[t][r], low[t][r]);
    } while (word < words);
    group.values = values;

    Floats4 scales, bias{};
    UNROLL for (int r = 0; r < ROW_GROUP; r++) {
        scales[r] = p.matrix.scales[group.first_row + lesser<Index>(r, group.rows - 1)];
        if (p.bias) bias[r] = p.bias[group.first_row + lesser<Index>(r, group.rows - 1)];
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
        Floats4 y = carried_to_float<Floats4>(lane_sums(high[t][0], high[t][1], high[t][2], high[t][3]),
                                              lane_sums(low[t][0], low[t][1], low[t][2], low[t][3]));
        y = y * scales * p.token_scales[first_token + t];
        store_some(p.y + (first_token + t) * p.matrix.rows + group.first_row, p.bias ? y + bias : y, group.rows);
    }
}

// The tokens are dealt evenly to the fewest passes, and each pass's activations are [word][its tokens][WORD].
constexpr Index tokens_a_pass(Index tokens) { return ceil_div(tokens, ceil_div(tokens, ROW_TOKENS)); }

void pack_rows(const float* x, Index tokens, const Matrix& m, int16_t* q, float* scales) {
    const Index step = tokens_a_pass(tokens), width = m.words * WORD;
    for (Index first = 0; first < tokens; first += step)
        for (Index t = 0, count = lesser(step, tokens - first); t < count; t++)
            scales[first + t] = quantise_for(m, x + (first + t) * m.columns, q + first * width + t * WORD, count * WORD);
}

template <class R> void row_groups(const Product& p, Index first_row, Index last_row) {
    const Matrix& m = p.matrix;
    const Index step = tokens_a_pass(p.tokens), passes = ceil_div(p.tokens, step);
    const Index row_size = R::GROUPED ? m.words * 8 * m.bits : m.columns;
    const Index rows_ahead = R::GROUPED ? greater<Index>(ROW_GROUP, PREFETCH_BYTES / row_size) : 0;
    for (Index first = first_row; first < last_row; first += ROW_GROUP) {
        const Index rows = lesser<Index>(ROW_GROUP, m.rows - first);
        R row[ROW_GROUP];
        UNROLL for (int r = 0; r < ROW_GROUP; r++) row[r] = R(m, first + lesser<Index>(r, rows - 1));
        const Index count = R::SPARSE ? m.row_offsets[first + rows] - m.row_offsets[first] : rows * row_size;
        RowGroup group{p, first, rows, Prefetch(row[0].values, count * sizeof(*R::values), PREFETCH_BYTES, passes * m.words),
                       Prefetch(row[0].mask, ROW_GROUP * 8 * m.words, PREFETCH_BYTES / 4, passes * ceil_div(m.columns, STRETCH))};
        if constexpr (R::NARROW)
            for (Index at = 0; at < ROW_GROUP * m.words * WORD / GROUP; at += 64)
                __builtin_prefetch(row[0].multipliers + PREFETCH_BYTES / 4 + at);
        if constexpr (R::GROUPED) prefetch_terms(m.groups, first + rows_ahead, ROW_GROUP);
        if constexpr (R::SPARSE) __builtin_prefetch(m.row_offsets + first + 32);
        __builtin_prefetch(m.scales + first + 32);
        for (Index token = 0; token < p.tokens; token += step)
            with_constant<ROW_TOKENS>(lesser(step, p.tokens - token),
                                      [&](auto tokens) { row_pass<tokens>(group, row, token); });
    }
}

void row_product(const Product& p, Index first_row, Index last_row) {
    auto run = [&](auto form) { row_groups<decltype(form)>(p, first_row, last_row); };
    p.matrix.format == GROUPED ? with_grouped_row_type(p.matrix, run) : with_row_type(p.matrix, run);
}
