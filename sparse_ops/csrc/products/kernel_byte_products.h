// The byte rule's products. A sum may wrap on its way, since the true one fits int32.

// --- A few tokens. Columns lie across the lanes, and codes become weights in registers.

template <int TOKENS, class R>
__attribute__((noinline)) void byte_row_pass(const ByteProduct& p, Index first_row, Index first_token, Prefetch& ahead) {
    const Matrix& m = p.matrix;
    const Index rows = lesser<Index>(ROW_GROUP, m.rows - first_row), words = m.words, pitch = byte_pitch(m);
    const int8_t *x = p.x + first_token * pitch, *levels = m.levels;
    Prefetch values = ahead;
    R row[ROW_GROUP];
    UNROLL for (int r = 0; r < ROW_GROUP; r++) row[r] = R(m, first_row + lesser<Index>(r, rows - 1));

    Ints sums[TOKENS][ROW_GROUP] = {};
    Index run = 0;
    do {
        values.step<ceil_div(ROW_GROUP * R::RUN_BYTES, 64)>();
        UNROLL for (int i = 0; i < WORD; i += BYTES)
            UNROLL for (int r = 0; r < ROW_GROUP; r++) {
                const Bytes w = row[r].weights(levels, run, i);
                UNROLL for (int t = 0; t < TOKENS; t++)
                    sums[t][r] = dot(sums[t][r], w, load<Bytes>(x + t * pitch + run * WORD + i));
            }
    } while (++run < words);
    ahead = values;

    Floats4 scales, bias{};
    UNROLL for (int r = 0; r < ROW_GROUP; r++) {
        scales[r] = m.scales[first_row + lesser<Index>(r, rows - 1)];
        if (p.bias) bias[r] = p.bias[first_row + lesser<Index>(r, rows - 1)];
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
        UNROLL for (int r = 0; r < ROW_GROUP; r++) pin(sums[t][r]);
        const ByteToken& token = p.tokens[first_token + t];
        const Ints4 exact = lane_sums(sums[t][0], sums[t][1], sums[t][2], sums[t][3]) - token.offset;
        const Floats4 y = __builtin_convertvector(exact, Floats4) * scales * token.scale;
        store_some(p.y + (first_token + t) * m.rows + first_row, p.bias ? y + bias : y, rows);
    }
}

void byte_rows(const ByteProduct& p, Index first_row, Index last_row) {
    const Matrix& m = p.matrix;
    const Index passes = ceil_div(p.count, BYTE_ROW_TOKENS), step = ceil_div(p.count, passes);
    with_byte_row_type(m, [&](auto form) {
        using R = decltype(form);
        for (Index first = first_row; first < last_row; first += ROW_GROUP) {
            const R row(m, first);
            Prefetch ahead(row.values, ROW_GROUP * m.words * R::RUN_BYTES, PREFETCH_BYTES, passes * m.words);
            if constexpr (R::BITS < 8)
                for (Index at = 0; at < ROW_GROUP * m.words; at += 64) __builtin_prefetch(row.tables + PREFETCH_BYTES / 8 + at);
            __builtin_prefetch(m.scales + first + 32);
            for (Index token = 0; token < p.count; token += step)
                with_constant<BYTE_ROW_TOKENS>(lesser(step, p.count - token),
                                               [&](auto tokens) { byte_row_pass<tokens, R>(p, first, token, ahead); });
        }
    });
}

// --- Many tokens. A panel of rows is unpacked once with the rows across the lanes, and the tokens pass over it.

constexpr Index PANEL_ROWS = PANEL_VECTORS * LANES;
typedef Ints PanelLine[PANEL_VECTORS];  // four columns of each row, or one token's sums

static_assert(PANEL_ROWS * (PANEL_DEPTH + 4 * TILE_TOKENS) <= PANEL_SCRATCH);

template <class R> void unpack_panel(const Matrix& m, Index first_row, Index first_run, Index runs, PanelLine* panel) {
    for (int v = 0; v < PANEL_VECTORS; v++)
        for (Index run = 0; run < runs; run++)
            for (int i = 0; i < WORD; i += BYTES) {
                Ints square[LANES];
                UNROLL for (int r = 0; r < LANES; r++) {
                    const R row(m, lesser(first_row + v * LANES + r, m.rows - 1));
                    square[r] = Ints(row.weights(m.levels, first_run + run, i));
                }
                transpose(square);
                UNROLL for (int line = 0; line < LANES; line++) panel[(run * WORD + i) / 4 + line][v] = square[line];
            }
}

template <int TOKENS>
INLINE void panel_pass(const PanelLine* panel, Index lines, const int8_t* x, Index pitch, PanelLine* kept, bool first) {
    Ints sums[TOKENS][PANEL_VECTORS] = {};
    Index line = 0;
    do {
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const Bytes four = Bytes(Ints{} + load<int32_t>(x + t * pitch + 4 * line));
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[t][v] = dot(sums[t][v], Bytes(panel[line][v]), four);
        }
    } while (++line < lines);
    UNROLL for (int t = 0; t < TOKENS; t++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            pin(sums[t][v]);
            kept[t][v] = first ? sums[t][v] : kept[t][v] + sums[t][v];
        }
}

INLINE void write_sums(const ByteProduct& p, Index first_row, Index token, const PanelLine& sums) {
    const Matrix& m = p.matrix;
    for (Index v = 0, row = first_row; v < PANEL_VECTORS && row < m.rows; v++, row += LANES) {
        const Index left = m.rows - row;
        const Floats y = to_floats(sums[v] - p.tokens[token].offset) * load_some(m.scales + row, left) * p.tokens[token].scale;
        store_some(p.y + token * m.rows + row, p.bias ? y + load_some(p.bias + row, left) : y, left);
    }
}

void byte_panel(const ByteProduct& p, Index first_row, void* scratch) {
    const Matrix& m = p.matrix;
    PanelLine *panel = static_cast<PanelLine*>(scratch), *sums = panel + PANEL_DEPTH / 4;
    const Index depths = ceil_div(m.words * WORD, PANEL_DEPTH), step = ceil_div(m.words, depths), pitch = byte_pitch(m);
    // The next panel's codes are fetched a little at each pass.
    const Index row_bytes = m.words * 8 * m.bits;
    const Index lines = ceil_div(PANEL_ROWS * row_bytes, 64 * depths * ceil_div(p.count, PANEL_TOKENS));
    uintptr_t next = uintptr_t(m.values) + (first_row + PANEL_ROWS) * row_bytes;
    for (Index run = 0; run < m.words; run += step) {
        const Index runs = lesser(step, m.words - run);
        with_byte_row_type(m, [&](auto form) { unpack_panel<decltype(form)>(m, first_row, run, runs, panel); });
        for (Index token = 0; token < p.count; token += PANEL_TOKENS) {
            for (Index line = 0; line < lines; line++, next += 64) __builtin_prefetch(reinterpret_cast<void*>(next), 0, 2);
            with_constant<PANEL_TOKENS>(p.count - token, [&](auto tokens) {
                panel_pass<tokens>(panel, runs * WORD / 4, p.x + token * pitch + run * WORD, pitch, sums + token, run == 0);
                if (run + runs == m.words)
                    for (Index t = token; t < token + tokens; t++) write_sums(p, first_row, t, sums[t]);
            });
        }
    }
}
