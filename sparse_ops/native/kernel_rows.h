// Products with a few tokens. Columns lie across the lanes and each weight is read once, straight from the
// checkpoint's layout, so one token runs at the speed of memory.

constexpr int ROW_GROUP = 4;
constexpr Index PREFETCH_BYTES = 4096;

template <class R, int TOKENS> void row_group(const Product& p, Index first_row, Index first_token) {
    const Matrix& m = p.matrix;
    const Index width = m.words * WORD, rows = lesser<Index>(ROW_GROUP, m.rows - first_row);
    const int16_t* x = p.x + first_token * width;
    R row[ROW_GROUP];
    UNROLL for (int r = 0; r < ROW_GROUP; r++) row[r] = R(m, first_row + lesser<Index>(r, rows - 1));

    // Four short streams defeat the hardware prefetcher; each row fetches for the one a group or more below it.
    const Index group_bytes = ROW_GROUP * sizeof(*row[0].values) * (m.count / m.rows + 1);
    const Index ahead = greater(group_bytes, PREFETCH_BYTES);

    Ints high[TOKENS][ROW_GROUP] = {}, low[TOKENS][ROW_GROUP] = {};
    for (Index start = 0; start < width; start += 2 * BLOCK) {
        if constexpr (R::SPARSE)
            UNROLL for (const R& r : row) __builtin_prefetch(r.mask + start / 8 + 4 * ROW_GROUP * m.words * 8);
        const Index end = lesser(start + 2 * BLOCK, width);
        for (Index column = start; column < end; column += R::VECTORS * SHORTS) {
            UNROLL for (int r = 0; r < ROW_GROUP; r++) {
                __builtin_prefetch(reinterpret_cast<const char*>(row[r].values + (R::SPARSE ? 0 : column)) + ahead);
                Shorts w[R::VECTORS];
                row[r].next(column, w);
                UNROLL for (int v = 0; v < R::VECTORS; v++)
                    UNROLL for (int t = 0; t < TOKENS; t++)
                        low[t][r] = multiply_add(low[t][r], w[v], load<Shorts>(x + t * width + column + v * SHORTS));
            }
        }
        UNROLL for (int t = 0; t < TOKENS; t++)
            UNROLL for (int r = 0; r < ROW_GROUP; r++) carry<16>(high[t][r], low[t][r]);
    }

    Floats4 scales, bias{};
    UNROLL for (int r = 0; r < ROW_GROUP; r++) {
        scales[r] = m.scales[first_row + lesser<Index>(r, rows - 1)];
        if (p.bias) bias[r] = p.bias[first_row + lesser<Index>(r, rows - 1)];
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
        Floats4 y = carried_to_float<Floats4>(lane_sums(high[t][0], high[t][1], high[t][2], high[t][3]),
                                              lane_sums(low[t][0], low[t][1], low[t][2], low[t][3]));
        y = y * scales * p.token_scales[first_token + t];
        store_some(p.y + (first_token + t) * m.rows + first_row, p.bias ? y + bias : y, rows);
    }
}

void row_product(const Product& p, Index first_row, Index last_row) {
    const Index step = ceil_div(p.tokens, ceil_div(p.tokens, ROW_TOKENS));
    with_row_type(p.matrix, [&](auto form) {
        for (Index row = first_row; row < last_row; row += ROW_GROUP)
            for (Index token = 0; token < p.tokens; token += step)
                with_constant<ROW_TOKENS>(lesser(step, p.tokens - token), [&](auto tokens) {
                    row_group<decltype(form), tokens>(p, row, token);
                });
    });
}
