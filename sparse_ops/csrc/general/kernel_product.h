// The product. Each vector is snapped to its grid as it is packed, so no float64 copy of a whole matrix is made,
// and nothing is kept that a changed weight could make stale.

constexpr int ROWS = DOUBLE_ROW_VECTORS * LANES, COLUMN_VECTORS = 3, COLUMNS = COLUMN_VECTORS * LANES;

// Up to WIDTH * LANES vectors, side by side: panel[i][v]. It also finds each one's largest magnitude.
template <int WIDTH> INLINE void gather(Vectors x, Index length, Doubles* panel, Doubles (&peaks)[WIDTH]) {
    auto put = [&](Index i, int w, Doubles v) LAMBDA {
        panel[i * WIDTH + w] = v;
        peaks[w] = greater(magnitude(v), peaks[w]);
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
            UNROLL for (int j = 0; j < LANES; j++) put(i + j, w, square[j]);
        }
        for (; i < length; i++) {
            Doubles entries{};
            for (int v = 0; v < strip.count; v++) entries[v] = strip.data[v * x.across + i * x.along];
            put(i, w, entries);
        }
    }
}

template <int WIDTH> void pack(Vectors x, Index length, Doubles* panel) {
    Doubles peaks[WIDTH] = {}, shifts[WIDTH], squares[WIDTH] = {};
    gather<WIDTH>(x, length, panel, peaks);
    UNROLL for (int w = 0; w < WIDTH; w++) shifts[w] = sum_shifter(peaks[w] * peaks[w], length);
    for (Doubles* v = panel; v < panel + length * WIDTH; v += WIDTH)
        UNROLL for (int w = 0; w < WIDTH; w++) squares[w] += multiply_add(v[w], v[w], shifts[w]) - shifts[w];
    UNROLL for (int w = 0; w < WIDTH; w++) shifts[w] = product_shifter(squares[w]);
    for (Doubles* v = panel; v < panel + length * WIDTH; v += WIDTH)
        UNROLL for (int w = 0; w < WIDTH; w++) v[w] = snap(v[w], shifts[w]);
}

INLINE Doubles* vectors(double* at) { return reinterpret_cast<Doubles*>(at); }

struct Corner {
    float* y;
    Index stride, rows, columns;
};

// One stretch of a tile's sums. They wait in `kept` between stretches, and the last one rounds them into the corner.
template <int HEIGHT>
void tile(const double* a, const Doubles* b, Index length, Doubles* kept, bool first, bool last, const Corner& to) {
    Doubles sums[HEIGHT][COLUMN_VECTORS];
    UNROLL for (int r = 0; r < HEIGHT; r++) {
        UNROLL for (int c = 0; c < COLUMN_VECTORS; c++) sums[r][c] = first ? Doubles{} : kept[r * COLUMN_VECTORS + c];
        if (last) __builtin_prefetch(to.y + r * to.stride, 1), __builtin_prefetch(to.y + r * to.stride + COLUMNS - 1, 1);
    }
    for (Index i = 0; i < length; i++, a += ROWS, b += COLUMN_VECTORS) {
        __builtin_prefetch(a + 64 * ROWS);  // these rows come from the last cache
        UNROLL for (int r = 0; r < HEIGHT; r++)
            UNROLL for (int c = 0; c < COLUMN_VECTORS; c++) sums[r][c] = multiply_add(splat(a[r]), b[c], sums[r][c]);
    }
    UNROLL for (int r = 0; r < HEIGHT; r++)
        UNROLL for (int c = 0; c < COLUMN_VECTORS; c++) {
            if (!last) kept[r * COLUMN_VECTORS + c] = sums[r][c];
            else if (r < to.rows) store(to.y + r * to.stride + c * LANES, sums[r][c], to.columns - c * LANES);
        }
}

// A stretch of one tile's rows stays in the first cache, and the same stretch of a few panels in the second.
void product(Vectors rows, Vectors columns, Index length, float* y, Index stride, double* scratch) {
    const Index height = ceil_div(rows.count, ROWS) * ROWS, width = height > ROWS ? PANELS * COLUMNS : COLUMNS;
    const Index stretch = ceil_div(length, ceil_div(length, PANEL_LENGTH));
    double *panels = scratch + height * length, *sums = panels + width * length;
    for (Index r = 0; r < rows.count; r += ROWS)
        pack<DOUBLE_ROW_VECTORS>(rows.part(r, ROWS), length, vectors(scratch + r * length));
    for (Index left = 0; left < columns.count; left += width) {
        const Vectors block = columns.part(left, width);
        for (Index c = 0; c < block.count; c += COLUMNS)
            pack<COLUMN_VECTORS>(block.part(c, COLUMNS), length, vectors(panels + c * length));
        for (Index i = 0; i < length; i += stretch)
            for (Index r = 0; r < rows.count; r += ROWS)
                for (Index c = 0; c < block.count; c += COLUMNS)
                    (rows.count - r > 2 ? tile<ROWS> : tile<2>)(
                        scratch + r * length + i * ROWS, vectors(panels + c * length + i * COLUMNS),
                        lesser(stretch, length - i), vectors(sums + r * width + c * ROWS), i == 0, i + stretch >= length,
                        {y + r * stride + left + c, stride, rows.count - r, block.count - c});
    }
}
