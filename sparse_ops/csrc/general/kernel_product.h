// The product of many rows, estimated in float64. Vectors are scaled to a norm of 1 as they are packed, so one bound
// serves every result, no float64 copy of a whole matrix is made, and nothing is kept that an edit could make stale.
//
// PAIRED is Winograd's inner product: (a0 + b1)(a1 + b0) is a0 b0 + a1 b1, plus terms of one side alone that are taken
// off at the end. Where additions have pipes of their own, a pair and a plain term take the time of two terms.

constexpr int COLUMN_VECTORS = LANES == 8 ? 2 : 3;  // pairs need registers of their own
constexpr Index BAND = 64;
constexpr int ROWS = DOUBLE_ROW_VECTORS * LANES, COLUMNS = COLUMN_VECTORS * LANES;

// Up to WIDTH * LANES vectors, side by side: panel[i][v]. It also adds up each one's squares.
template <int WIDTH> INLINE void gather(Vectors x, Index length, Doubles* panel, Doubles (&squares)[WIDTH][2]) {
    auto put = [&](Index i, int w, Doubles v, int chain = 0) LAMBDA {
        panel[i * WIDTH + w] = v;
        squares[w][chain] = multiply_add(v, v, squares[w][chain]);
    };
    if (x.across == 1) {
        for (Index i = 0; i < length; i++) {
            const float* from = x.data + i * x.along;
            // The processor's own prefetcher gives up at strides of a page.
            __builtin_prefetch(from + 16 * x.along), __builtin_prefetch(from + 16 * x.along + WIDTH * LANES - 1);
            UNROLL for (int w = 0; w < WIDTH; w++) put(i, w, load(from + w * LANES, x.count - w * LANES));
        }
        return;
    }
    UNROLL for (int w = 0; w < WIDTH; w++) {
        const Vectors strip = x.part(w * LANES, LANES);
        Index i = 0;
        for (; x.along == 1 && i + LANES <= length; i += LANES) {
            Doubles square[LANES];
            UNROLL for (int v = 0; v < LANES; v++)
                square[v] = v < strip.count ? load(strip.data + v * x.across + i) : Doubles{};
            transpose(square);
            UNROLL for (int j = 0; j < LANES; j++) put(i + j, w, square[j], j % 2);
        }
        for (; i < length; i++) {
            Doubles entries{};
            for (int v = 0; v < strip.count; v++) entries[v] = strip.data[v * x.across + i * x.along];
            put(i, w, entries);
        }
    }
}

// A panel is its vectors' norms, then their pairs' terms, and then their entries, padded with zeros to whole triples.
template <int WIDTH, bool PAIRED> void pack(Vectors x, Index length, Doubles* panel) {
    Doubles *norms = panel, *own = panel + WIDTH, *entries = panel + PANEL_HEADER * WIDTH;
    Doubles squares[WIDTH][2] = {}, gains[WIDTH];
    gather<WIDTH>(x, length, entries, squares);
    UNROLL for (int w = 0; w < WIDTH; w++) {
        Doubles norm = squares[w][0] + squares[w][1];
        UNROLL for (int i = 0; i < LANES; i++) norm[i] = __builtin_sqrt(norm[i]);
        norms[w] = norm, gains[w] = norm == 0 ? norm : 1 / norm, own[w] = Doubles{};
    }
    for (Index i = length * WIDTH; i < round_up(length, 3) * WIDTH; i++) entries[i] = Doubles{};
    for (Index first = 0; first < length; first += PANEL_LENGTH) {
        Doubles pairs[WIDTH] = {};
        Doubles* const end = entries + lesser(length, first + PANEL_LENGTH) * WIDTH;
        for (Doubles* v = entries + first * WIDTH; v < end; v += 3 * WIDTH)
            UNROLL for (int w = 0; w < WIDTH; w++) {
                const Doubles even = v[w] * gains[w], odd = v[WIDTH + w] * gains[w];
                v[w] = even, v[WIDTH + w] = odd, v[2 * WIDTH + w] *= gains[w];
                if (PAIRED) pairs[w] = multiply_add(even, odd, pairs[w]);
            }
        UNROLL for (int w = 0; w < WIDTH; w++) own[w] += pairs[w];
    }
}

template <bool PAIRED, int WIDTH>
INLINE void add_products(const double* a, const Doubles* b, Index length, Doubles (&sums)[ROWS][WIDTH]) {
    for (const double* end = a + length * ROWS; a < end; a += 3 * ROWS, b += 3 * COLUMN_VECTORS) {
        if (PAIRED)
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int c = 0; c < WIDTH; c++)
                    sums[r][c] = multiply_add(a[r] + b[COLUMN_VECTORS + c], a[ROWS + r] + b[c], sums[r][c]);
        UNROLL for (int i = PAIRED ? 2 : 0; i < 3; i++)
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int c = 0; c < WIDTH; c++)
                    sums[r][c] = multiply_add(splat(a[i * ROWS + r]), b[i * COLUMN_VECTORS + c], sums[r][c]);
    }
}

struct Corner {
    Vectors rows, columns;
    const double *row_panel, *column_panel;
    Index length, stride;
    double error;
    float* y;
};

__attribute__((noinline)) void settle_corner(const Corner& to) {
    for (Index r = 0; r < to.rows.count; r++)
        for (Index c = 0; c < to.columns.count; c++)
            if (float& y = to.y[r * to.stride + c]; y != y) {
                const Vectors a = to.rows.part(r, 1), b = to.columns.part(c, 1);
                y = settle({a.data, b.data, a.along, b.along, to.length}, to.row_panel[r] * to.column_panel[c]);
            }
}

// One stretch of a tile's sums. They wait in `kept` between stretches, and the last one rounds them into the corner.
template <bool PAIRED, int WIDTH>
__attribute__((noinline)) void tile(const Corner& to, Index first, Index length, Doubles* kept) {
    const Doubles* b = reinterpret_cast<const Doubles*>(to.column_panel);
    const bool last = first + length >= to.length;
    Doubles sums[ROWS][WIDTH] = {};
    if (last) UNROLL for (int r = 0; r < ROWS; r++) __builtin_prefetch(to.y + r * to.stride + COLUMNS - 1, 1);
    const Index start = PANEL_HEADER + first;
    add_products<PAIRED>(to.row_panel + start * ROWS, b + start * COLUMN_VECTORS, length, sums);
    if (first)
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int c = 0; c < WIDTH; c++) sums[r][c] += kept[r * COLUMN_VECTORS + c];
    if (!last) {
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int c = 0; c < WIDTH; c++) kept[r * COLUMN_VECTORS + c] = sums[r][c];
        return;
    }
    Floats found[ROWS][WIDTH], all[WIDTH] = {};
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int c = 0; c < WIDTH; c++) {
            const Doubles sum = PAIRED ? sums[r][c] - to.row_panel[ROWS + r] - b[COLUMN_VECTORS + c] : sums[r][c];
            const Doubles norms = b[c] * to.row_panel[r];
            all[c] += found[r][c] = agreed((sum - to.error) * norms, (sum + to.error) * norms);
        }
    if (to.rows.count == ROWS && to.columns.count == WIDTH * LANES)
        UNROLL for (int r = 0; r < ROWS; r++) memcpy(to.y + r * to.stride, found[r], sizeof found[r]);
    else
        for (Index r = 0; r < to.rows.count; r++) memcpy(to.y + r * to.stride, found[r], to.columns.count * sizeof(float));
    UNROLL for (int c = 1; c < WIDTH; c++) all[0] += all[c];
    if (has_nan(all[0])) settle_corner(to);
}

// A stretch of one panel stays in the first cache, and the same stretch of a band of rows in the second.
template <bool PAIRED>
void tiled_product(Vectors rows, Vectors columns, Index length, float* y, Index stride, double* scratch) {
    const Index height = round_up(rows.count, ROWS), width = height > ROWS ? round_up(PANEL_COLUMNS, COLUMNS) : COLUMNS;
    const Index stretches = ceil_div(length, PANEL_LENGTH), stretch = round_up(ceil_div(length, stretches), 3);
    const Index depth = panel_depth(length);
    // In units of 2^-53. The terms' sizes add up to 2 at most, and each goes through 2/3 of a stretch's additions and
    // one for each stretch. The two sides' own terms add up to 1, and go through half as many. Scaling adds a few.
    const double error = double(2 * lesser(length, PANEL_LENGTH) + 4 * stretches + 32) * 0x1p-53;
    double *panels = scratch + height * depth, *sums = panels + width * depth;
    for (Index r = 0; r < rows.count; r += ROWS)
        pack<DOUBLE_ROW_VECTORS, PAIRED>(rows.part(r, ROWS), length, vectors(scratch + r * depth));
    for (Index left = 0; left < columns.count; left += width) {
        const Vectors block = columns.part(left, width);
        for (Index c = 0; c < block.count; c += COLUMNS)
            pack<COLUMN_VECTORS, PAIRED>(block.part(c, COLUMNS), length, vectors(panels + c * depth));
        for (Index i = 0; i < length; i += stretch)
            for (Index top = 0; top < rows.count; top += BAND)
                for (Index c = 0; c < block.count; c += COLUMNS)
                    for (Index r = top; r < lesser(rows.count, top + BAND); r += ROWS) {
                        const Corner to{rows.part(r, ROWS), block.part(c, COLUMNS), scratch + r * depth, panels + c * depth,
                                        length, stride, error, y + r * stride + left + c};
                        with_constant<COLUMN_VECTORS>(ceil_div(to.columns.count, LANES), [&](auto wide) LAMBDA {
                            tile<PAIRED, wide>(to, i, lesser(stretch, length - i), vectors(sums + r * width + c * ROWS));
                        });
                    }
    }
}

void product(Vectors rows, Vectors columns, Index length, float* y, Index stride, double* scratch) {
    if (rows.count > FEW_ROWS || (columns.along != 1 && columns.across != 1))
        return (pairs_pay() ? tiled_product<true> : tiled_product<false>)(rows, columns, length, y, stride, scratch);
    // So few that the second row finds them in a cache.
    const Index step = rows.count == 1 ? columns.count : round_up(ceil_div(1 << 16, length), 4 * LANES);
    for (Index left = 0; left < columns.count; left += step)
        for (Index r = 0; r < rows.count; r++)
            sums<WEIGHTED>(columns.part(left, step), length, rows.part(r, 1), y + r * stride + left, scratch);
}
