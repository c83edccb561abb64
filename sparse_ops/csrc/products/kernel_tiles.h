// Products with many tokens. Tokens lie across the lanes, so a zero weight costs nothing. A stretch of a run of
// rows is unpacked once, and then passes over that stretch of each tile.

// One stretch of one row.
struct alignas(64) Entries {
    int16_t weights[ROW_BUFFER];
    uint16_t columns[ROW_BUFFER];  // in units of 8 bytes of the tile, which addressing scales for free
};

static_assert(TILE_ROWS * (TILE_TOKENS * 8 + sizeof(Entries)) <= TILE_SCRATCH);
static_assert(TILE_ROWS % DENSE_TILE_ROWS == 0 && TILE_ROWS % LANES == 0 && TILE_TOKENS % TILE == 0);

constexpr int MOST_CHAINS = 4;

template <int VECTORS, bool CARRIES>
INLINE void sparse_row(const Entries& row, Index count, const int16_t* x, Sums<VECTORS>& sums, Index start) {
    constexpr int CHAINS = lesser(MOST_CHAINS, greater(1, SPARSE_SUMS / VECTORS));  // to cover the multiplier's latency
    Ints chain[CHAINS][VECTORS] = {};
    Index i = 0;
    do {
        UNROLL for (int c = 0; c < CHAINS; c++, i += 2) {
            const uint32_t both = load<uint32_t>(row.columns + i);  // loads are the bottleneck here
            const int16_t *one = x + size_t(both & 0xffff) * 4, *other = x + size_t(both >> 16) * 4;
            const Shorts w = paired(broadcast_pair(row.weights + i));
            UNROLL for (int v = 0; v < VECTORS; v += 2) {
                Shorts a = load<Shorts>(one + v * LANES), b = load<Shorts>(other + v * LANES);
                pin(a), pin(b);  // or each is loaded twice
                chain[c][v] = multiply_add(chain[c][v], zip_low(a, b), w);
                chain[c][v + 1] = multiply_add(chain[c][v + 1], zip_high(a, b), w);
            }
        }
    } while (i < count);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        UNROLL for (int c = 0; c < CHAINS; c++) pin(chain[c][v]);
        UNROLL for (int c = 1; c < CHAINS; c++) chain[0][v] += chain[c][v];
        sums.add(v, chain[0][v], start, CARRIES);
    }
}

template <int VECTORS>
INLINE void dense_rows(const Entries* rows, Index count, const int16_t* x, Sums<VECTORS>* sums, Index start) {
    Ints block[DENSE_TILE_ROWS][VECTORS] = {};
    Index i = 0;
    do {
        UNROLL for (int r = 0; r < DENSE_TILE_ROWS; r++) {
            const Shorts w = paired(broadcast_pair(rows[r].weights + i));
            UNROLL for (int v = 0; v < VECTORS; v++)
                block[r][v] = multiply_add(block[r][v], load<Shorts>(x + i * TILE + v * SHORTS), w);
        }
    } while ((i += 2) < count);
    UNROLL for (int r = 0; r < DENSE_TILE_ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            pin(block[r][v]);
            sums[r].add(v, block[r][v], start, true);
        }
}

template <class R> struct TileRun {
    static constexpr Layout LAYOUT = R::SPARSE ? Layout::COLUMNS : Layout::PAIRS;
    static constexpr Index STEP = R::SPARSE ? 1 : DENSE_TILE_ROWS;
    // A sparse row loads for every multiply, so the part of the tile that a pass reads must stay in the L1 cache.
    static constexpr bool MAY_HALVE = R::SPARSE && STRETCH * TILE * 2 > 32 << 10;

    const Product& p;
    const Index first_row, rows, width;
    const Index span = MAY_HALVE && p.tokens > TILE / 2 ? STRETCH / 2 : STRETCH;  // columns in a pass
    Entries* const entries;
    Index start = 0, end = 0;
    R row[TILE_ROWS];
    Index counts[TILE_ROWS];

    TileRun(const Product& p, Index first_row, Index rows, void* scratch)
        : p(p), first_row(first_row), rows(rows), width(p.matrix.words * WORD), entries(static_cast<Entries*>(scratch)) {
        for (Index r = 0; r < rows; r++) row[r] = R(p.matrix, first_row + r);
    }

    // With one tile, nothing need outlive its step, and a short ring stays in L1.
    INLINE Entries& entries_of(size_t r) const { return entries[p.tokens <= TILE ? r % (2 * STEP) : r]; }

    INLINE void unpack(Index r) {
        R own = row[r];
        Entries& out = entries_of(r);
        if constexpr (R::SPARSE) {
            const Index count = counts[r] = own.template list<TILE / 4>(start, end, out.weights, out.columns);
            memset(out.weights + count, 0, 4 * MOST_CHAINS);
            memset(out.columns + count, 0, 4 * MOST_CHAINS);
            row[r].values = own.values;
        } else if constexpr (R::GROUPED) {
            unpack_stretch(p.matrix, own.row, start, out.weights);
        } else {
            for (Index word = start / WORD; word < end / WORD; word++)
                UNROLL for (int i = 0; i < WORD; i += SHORTS)
                    own.next(word, i, [&](int at, Shorts w) LAMBDA { store(out.weights + word * WORD + at - start, w); });
        }
    }

    // The first tile's pass unpacks a step ahead of itself and prefetches further ahead still, so that waiting
    // for memory overlaps the multiplying. Every pass prefetches the activations of the next.
    template <int VECTORS, bool CARRIES> __attribute__((noinline)) void pass(Index tile, const int16_t* next_x) {
        const int16_t* x = p.x + (tile * width + start) * TILE;
        auto* sums = reinterpret_cast<Sums<VECTORS>*>(reinterpret_cast<Sums<TILE_VECTORS>*>(entries + TILE_ROWS) +
                                                      tile * TILE_ROWS);
        const Index lines = next_x ? ceil_div(span * TILE / 32 * STEP, rows) : 0;
        const Index expected = p.matrix.count / p.matrix.rows * span / width + 32, AHEAD = 12;
        for (Index r = tile ? 0 : -STEP; r < rows; r += STEP) {
            if (tile == 0)
                for (Index next = r + STEP; next < lesser(r + 2 * STEP, rows); next++) {
                    unpack(next);
                    if (next + AHEAD < rows) row[next + AHEAD].prefetch(start, expected);
                    else if (end < width && next + AHEAD < 2 * rows) row[next + AHEAD - rows].prefetch(end, expected);
                }
            if (r < 0) continue;
            for (Index line = 0; line < lines; line++, next_x += 32) __builtin_prefetch(next_x, 0, 2);
            if constexpr (R::SPARSE) sparse_row<VECTORS, CARRIES>(entries_of(r), counts[r], x, sums[r], start);
            else dense_rows(&entries_of(r), end - start, x, sums + r, start);
        }
        if (end == width) write_tile<LAYOUT>(p, sums, first_row, rows, tile * TILE);
    }

    void run() {
        constexpr int UNIT = sum_vectors(LAYOUT, 1), MOST = TILE_VECTORS / UNIT;
        const Index tiles = ceil_div(p.tokens, TILE);
        const bool in_l2 = tiles * width * TILE * 2 <= 384 << 10;
        for (start = 0; start < width; start = end) {
            end = lesser(start + span, width);
            for (Index tile = 0; tile < tiles; tile++) {
                const Index next = tile + 1 < tiles ? (tile + 1) * width + start : end % width;
                with_constant<MOST>(sum_vectors(LAYOUT, p.tokens - tile * TILE) / UNIT, [&](auto units) {
                    const int16_t* next_x = in_l2 ? nullptr : p.x + next * TILE;
                    if (end % STRETCH && end < width) pass<UNIT * units, !MAY_HALVE>(tile, next_x);
                    else pass<UNIT * units, true>(tile, next_x);
                });
            }
        }
    }
};

void tile_product(const Product& p, Index first_row, Index last_row, void* scratch) {
    auto run = [&](auto form) { TileRun<decltype(form)>(p, first_row, last_row - first_row, scratch).run(); };
    p.matrix.format == GROUPED ? run(AnyGroupedRow()) : with_row_type(p.matrix, run);
}
