// Into and out of tiles, in which tokens lie across the lanes. `Layout` in kernels.h describes them.

constexpr int TILE = TILE_VECTORS * LANES;  // tokens

// The vectors of sums that hold this many tokens.
constexpr Index sum_vectors(Layout layout, Index tokens) {
    return layout == Layout::COLUMNS ? 2 * ceil_div(tokens, SHORTS) : ceil_div(tokens, LANES);
}

// The token in a lane of the sums. COLUMNS alternates tokens i and LANES + i, and zipping regroups them.
constexpr int token_at(Layout layout, int vector, int lane) {
    int place = lane / 4 * 8 + vector % 2 * 4 + lane % 4;
    return layout == Layout::COLUMNS ? vector / 2 * SHORTS + place / 2 + place % 2 * LANES : vector * LANES + lane;
}

template <Layout LAYOUT>
void pack_as(const float* x, Index tokens, const Matrix& m, int16_t* tile, float* scales, int16_t* q) {
    constexpr int HALVES = LAYOUT == Layout::COLUMNS ? 2 : 1, STEP = HALVES * LANES;
    const Index width = m.words * WORD, pitch = width + SHORTS;  // a power of two would crowd one cache set
    for (Index first = 0; first < tokens; first += STEP) {
        const Index count = lesser<Index>(STEP, tokens - first);
        for (Index t = 0; t < count; t++) scales[first + t] = quantise_for(m, x + (first + t) * m.columns, q + t * pitch);
        memset(q + count * pitch, 0, (STEP - count) * pitch * sizeof *q);
        for (Index column = 0; column < width; column += SHORTS) {
            Ints pairs[HALVES][LANES];
            UNROLL for (int half = 0; half < HALVES; half++) {
                UNROLL for (int t = 0; t < LANES; t++)
                    pairs[half][t] = load<Ints>(q + (half * LANES + t) * pitch + column);
                transpose(pairs[half]);
            }
            UNROLL for (int i = 0; i < LANES; i++) {
                int16_t* to = tile + (column + 2 * i) * TILE;
                Bits a = Bits(pairs[0][i]), b = Bits(pairs[HALVES - 1][i]);
                if constexpr (LAYOUT == Layout::PAIRS) {
                    store(to + 2 * first, paired(Shorts(a)));
                } else {
                    store(to + first, (a & 0xffff) | b << 16);
                    store(to + first + TILE, a >> 16 | (b & 0xffff0000));
                }
            }
        }
    }
}

void pack_tile(const float* x, Index tokens, const Matrix& m, Layout layout, int16_t* tile, float* scales, void* scratch) {
    auto pack = layout == Layout::PAIRS ? pack_as<Layout::PAIRS> : pack_as<Layout::COLUMNS>;
    pack(x, tokens, m, tile, scales, static_cast<int16_t*>(scratch));
}

// One row's sums for one tile.
template <int VECTORS> struct Sums {
    Ints low[VECTORS], high[VECTORS];

    // Of the columns from `start` on. It must carry at the end of each stretch.
    INLINE void add(int v, Ints part, Index start, bool carries) {
        if (start) part += low[v];
        if (carries) {
            Ints upper = start < STRETCH ? Ints{} : high[v];
            carry<16>(upper, part);
            high[v] = upper;
        }
        low[v] = part;
    }
};

// Scales a tile's sums and turns them back into rows of y.
template <Layout LAYOUT, int VECTORS>
void write_tile(const Product& p, const Sums<VECTORS>* sums, Index first_row, Index rows, Index first_token) {
    for (int v = 0; v < VECTORS; v++)
        for (Index start = 0; start < rows; start += LANES) {
            const Index left = rows - start, row = first_row + start;
            Ints square[LANES];
            UNROLL for (int r = 0; r < LANES; r++)  // rows past the last are junk, and are not stored
                square[r] = Ints(carried_to_float<Floats>(sums[start + r].high[v], sums[start + r].low[v]));
            transpose(square);
            const Floats scales = load_some(p.matrix.scales + row, left);
            const Floats bias = p.bias ? load_some(p.bias + row, left) : Floats{};
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                const Index token = first_token + token_at(LAYOUT, v, lane);
                if (token >= p.tokens) continue;
                Floats y = Floats(square[lane]) * scales * p.token_scales[token];
                store_some(p.y + token * p.matrix.rows + row, p.bias ? y + bias : y, left);
            }
        }
}
