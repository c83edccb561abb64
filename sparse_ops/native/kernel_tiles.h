// Products with many tokens. Tokens lie across the lanes, so a zero weight costs nothing, and one block of one
// tile stays in L1 while a run of rows passes over it.
//
// A dense tile is [column / 2][token][2]. A sparse tile is [column][token], and two columns are zipped on use.

constexpr int TILE = TILE_VECTORS * LANES;  // tokens

// The token in each lane of the sums. A sparse tile alternates tokens i and LANES + i, and zipping regroups them.
template <bool SPARSE> constexpr int token_at(int vector, int lane) {
    int place = lane / 4 * 8 + vector % 2 * 4 + lane % 4;
    return SPARSE ? vector / 2 * SHORTS + place / 2 + place % 2 * LANES : vector * LANES + lane;
}

void pack_tile(const float* x, Index tokens, Index n, bool sparse, int16_t* tile, float* scales, void* scratch) {
    const Index width = round_up(n, WORD);
    int16_t* q = static_cast<int16_t*>(scratch);
    for (Index first = 0; first < tokens; first += SHORTS) {
        const Index count = lesser<Index>(SHORTS, tokens - first);
        for (Index t = 0; t < count; t++) scales[first + t] = quantise(x + (first + t) * n, n, q + t * width);
        memset(q + count * width, 0, (SHORTS - count) * width * sizeof *q);
        for (Index column = 0; column < width; column += SHORTS) {
            Ints pairs[2][LANES];
            UNROLL for (int half = 0; half < 2; half++) {
                UNROLL for (int t = 0; t < LANES; t++)
                    pairs[half][t] = load<Ints>(q + (half * LANES + t) * width + column);
                transpose(pairs[half]);
            }
            UNROLL for (int i = 0; i < LANES; i++) {
                int16_t* to = tile + (column + 2 * i) * TILE;
                Bits a = Bits(pairs[0][i]), b = Bits(pairs[1][i]);
                if (sparse) {
                    store(to + first, (a & 0xffff) | b << 16);
                    store(to + TILE + first, a >> 16 | (b & 0xffff0000));
                } else {
                    store(to + 2 * first, a);
                    store(to + 2 * first + SHORTS, b);
                }
            }
        }
    }
}

struct Sums {
    Ints low[TILE_VECTORS], high[TILE_VECTORS];
};

// One block of one row, unpacked for all the tiles.
struct alignas(64) Entries {
    int16_t weights[ROW_BUFFER];
    uint16_t columns[ROW_BUFFER];  // in units of 8 bytes of the tile, which addressing scales for free
};

static_assert(TILE_ROWS * (TILE_TOKENS / TILE * sizeof(Sums) + sizeof(Entries)) <= TILE_SCRATCH);
static_assert(TILE_ROWS % DENSE_TILE_ROWS == 0 && TILE_TOKENS % TILE == 0 && TILE_VECTORS % 2 == 0);

// Where a block stands among the carries, which fall after every second block and after the last.
struct Stretch {
    bool fresh, first_carry, carries;

    template <int VECTORS> INLINE void add(Sums& sums, const Ints (&block)[VECTORS]) const {
        UNROLL for (int v = 0; v < VECTORS; v++) {
            Ints low = fresh ? block[v] : sums.low[v] + block[v];
            if (carries) {
                Ints high = first_carry ? Ints{} : sums.high[v];
                carry<16>(high, low);
                sums.high[v] = high;
            }
            sums.low[v] = low;
        }
    }
};

constexpr int SPARSE_STEP = 2 * SPARSE_CHAINS;  // entries a turn

template <class R> INLINE int unpack(R& row, Index start, Index end, Entries& out) {
    int count = 0;
    if constexpr (R::SPARSE) {
        for (Index column = start; column < end; column += WORD) {
            list_columns<TILE / 4>(row.mask + column / 8, column - start, out.columns + count);
            count += row.next_nonzeros(column, out.weights + count);
        }
        memset(out.weights + count, 0, SPARSE_STEP * 2);
        memset(out.columns + count, 0, SPARSE_STEP * 2);
    } else {
        for (; count < end - start; count += SHORTS) {
            Shorts w[1];
            row.next(start + count, w);
            store(out.weights + count, w[0]);
        }
    }
    return count;
}

template <int VECTORS>
void sparse_block(const Entries* entries, const int* counts, Index rows, const int16_t* x, Sums* sums, Stretch at) {
    for (Index r = 0; r < rows; r++) {
        const Entries& row = entries[r];
        Ints chain[SPARSE_CHAINS][VECTORS] = {};  // several, to cover the multiplier's latency
        for (Index i = 0, count = counts[r]; i < count; i += SPARSE_STEP)
            UNROLL for (int c = 0; c < SPARSE_CHAINS; c++) {
                const int16_t *first = x + size_t(row.columns[i + 2 * c]) * 4;
                const int16_t *second = x + size_t(row.columns[i + 2 * c + 1]) * 4;
                Shorts w = broadcast_pair(row.weights + i + 2 * c);
                UNROLL for (int v = 0; v < VECTORS; v += 2) {
                    Shorts a = load<Shorts>(first + v * LANES), b = load<Shorts>(second + v * LANES);
                    KEEP_IN_REGISTERS(a, b);
                    chain[c][v] = multiply_add(chain[c][v], zip_low(a, b), w);
                    chain[c][v + 1] = multiply_add(chain[c][v + 1], zip_high(a, b), w);
                }
            }
        UNROLL for (int c = 1; c < SPARSE_CHAINS; c++)
            UNROLL for (int v = 0; v < VECTORS; v++) chain[0][v] += chain[c][v];
        at.add(sums[r], chain[0]);
    }
}

template <int VECTORS>
void dense_block(const Entries* entries, Index count, Index rows, const int16_t* x, Sums* sums, Stretch at) {
    for (Index first = 0; first < rows; first += DENSE_TILE_ROWS) {
        Ints block[DENSE_TILE_ROWS][VECTORS] = {};
        for (Index i = 0; i < count; i += 2)
            UNROLL for (int r = 0; r < DENSE_TILE_ROWS; r++) {
                Shorts w = broadcast_pair(entries[first + r].weights + i);
                UNROLL for (int v = 0; v < VECTORS; v++)
                    block[r][v] = multiply_add(block[r][v], load<Shorts>(x + i * TILE + v * SHORTS), w);
            }
        UNROLL for (int r = 0; r < DENSE_TILE_ROWS; r++) at.add(sums[first + r], block[r]);
    }
}

// Scales one tile's sums and turns them back into rows of y.
template <bool SPARSE> void write_tile(const Product& p, const Sums* sums, Index first_row, Index rows, Index first) {
    const Index tokens = lesser<Index>(TILE, p.tokens - first);
    const Index vectors = SPARSE ? 2 * ceil_div(tokens, SHORTS) : ceil_div(tokens, LANES);
    for (int v = 0; v < vectors; v++)
        for (Index start = 0; start < rows; start += LANES) {
            const Index left = rows - start, row = first_row + start;
            Ints square[LANES];
            UNROLL for (int r = 0; r < LANES; r++) {
                const Sums& s = sums[start + lesser<Index>(r, left - 1)];
                square[r] = Ints(carried_to_float<Floats>(s.high[v], s.low[v]));
            }
            transpose(square);
            Floats scales = load_some(p.matrix.scales + row, left);
            Floats bias = p.bias ? load_some(p.bias + row, left) : Floats{};
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                Index token = first + token_at<SPARSE>(v, lane);
                if (token >= p.tokens) continue;
                Floats y = Floats(square[lane]) * scales * p.token_scales[token];
                store_some(p.y + token * p.matrix.rows + row, p.bias ? y + bias : y, left);
            }
        }
}

template <class R> void tile_rows(const Product& p, Index first_row, Index rows, void* scratch) {
    const Index width = p.matrix.words * WORD, tiles = ceil_div(p.tokens, TILE);
    Entries* entries = static_cast<Entries*>(scratch);
    Sums* sums = reinterpret_cast<Sums*>(entries + TILE_ROWS);
    R row[TILE_ROWS];
    int counts[TILE_ROWS];
    for (Index r = 0; r < rows; r++) row[r] = R(p.matrix, first_row + r);

    for (Index start = 0; start < width; start += BLOCK) {
        const Index end = lesser(start + BLOCK, width);
        const Stretch at{start == 0, start < 2 * BLOCK, end == width || start / BLOCK % 2 == 1};
        for (Index r = 0; r < rows; r++) {
            counts[r] = unpack(row[r], start, end, entries[r]);
            const char* next = reinterpret_cast<const char*>(row[r].values + (R::SPARSE ? 0 : end));
            UNROLL for (int line = 0; line < (R::SPARSE ? 2 : 4) * int(sizeof *row[r].values); line++)
                __builtin_prefetch(next + 64 * line, 0, 2);
        }
        for (Index tile = 0; tile < tiles; tile++) {
            const int16_t* x = p.x + (tile * width + start) * TILE;
            const Index tokens = p.tokens - tile * TILE;
            Sums* to = sums + tile * TILE_ROWS;
            if constexpr (R::SPARSE)
                with_constant<TILE_VECTORS / 2>(ceil_div(tokens, SHORTS), [&](auto halves) {
                    sparse_block<2 * halves>(entries, counts, rows, x, to, at);
                });
            else
                with_constant<TILE_VECTORS>(ceil_div(tokens, LANES), [&](auto vectors) {
                    dense_block<vectors>(entries, end - start, rows, x, to, at);
                });
            if (end == width) write_tile<R::SPARSE>(p, to, first_row, rows, tile * TILE);
        }
    }
}

void tile_product(const Product& p, Index first_row, Index last_row, void* scratch) {
    with_row_type(p.matrix, [&](auto form) { tile_rows<decltype(form)>(p, first_row, last_row - first_row, scratch); });
}
