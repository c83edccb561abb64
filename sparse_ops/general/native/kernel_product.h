// The product. Each vector is snapped to its grid as it is packed, so no float64 copy of a whole matrix is made,
// and nothing is kept that a changed weight could make stale.

constexpr int ROWS = ROW_VECTORS * LANES, COLUMN_VECTORS = 3, COLUMNS = COLUMN_VECTORS * LANES;

template <int SIDE, int... I> INLINE void swap_corners(Doubles& a, Doubles& b, std::integer_sequence<int, I...>) {
    const Doubles upper = __builtin_shuffle(a, b, Longs{(I & SIDE ? LANES + I - SIDE : I)...});
    b = __builtin_shuffle(a, b, Longs{(I & SIDE ? LANES + I : I + SIDE)...});
    a = upper;
}

template <int SIDE = LANES / 2> INLINE void transpose(Doubles (&rows)[LANES]) {
    UNROLL for (int i = 0; i < LANES; i++)
        if (!(i & SIDE)) swap_corners<SIDE>(rows[i], rows[i + SIDE], std::make_integer_sequence<int, LANES>());
    if constexpr (SIDE > 1) transpose<SIDE / 2>(rows);
}

// Up to WIDTH * LANES vectors, side by side: panel[i][v].
template <int WIDTH> INLINE void gather(Vectors x, Index length, Doubles* panel) {
    if (x.across == 1) {
        for (Index i = 0; i < length; i++) {
            const float* from = x.data + i * x.along;
            // The processor's own prefetcher gives up at strides of a page.
            __builtin_prefetch(from + 16 * x.along), __builtin_prefetch(from + 16 * x.along + WIDTH * LANES - 1);
            UNROLL for (int w = 0; w < WIDTH; w++) panel[i * WIDTH + w] = load(from + w * LANES, x.count - w * LANES);
        }
        return;
    }
    for (int w = 0; w < WIDTH; w++) {
        const Vectors strip = x.part(w * LANES, LANES);
        Index i = 0;
        for (; x.along == 1 && i + LANES <= length; i += LANES) {
            Doubles square[LANES];
            UNROLL for (int v = 0; v < LANES; v++) square[v] = v < strip.count ? load(strip.data + v * x.across + i) : Doubles{};
            transpose(square);
            UNROLL for (int j = 0; j < LANES; j++) panel[(i + j) * WIDTH + w] = square[j];
        }
        for (; i < length; i++)
            for (int v = 0; v < LANES; v++)
                panel[i * WIDTH + w][v] = v < strip.count ? strip.data[v * x.across + i * x.along] : 0;
    }
}

template <int WIDTH> void pack(Vectors x, Index length, Doubles* panel) {
    gather<WIDTH>(x, length, panel);
    for (Doubles* strip = panel; strip < panel + WIDTH; strip++) {
        auto square = [&](Index i) LAMBDA { return strip[i * WIDTH] * strip[i * WIDTH]; };
        const Doubles shift = product_shifter(snapped_sum(length, sum_shifter(peak_of(length, square), length), square));
        for (Index i = 0; i < length; i++) strip[i * WIDTH] = snap(strip[i * WIDTH], shift);
    }
}

// The sums stay in registers for the whole length.
template <int HEIGHT> void tile(const double* a, const Doubles* b, Index length, float* y, Index stride, Index rows, Index columns) {
    Doubles sums[HEIGHT][COLUMN_VECTORS];
    UNROLL for (int r = 0; r < HEIGHT; r++) {
        UNROLL for (int c = 0; c < COLUMN_VECTORS; c++) sums[r][c] = Doubles{};
        __builtin_prefetch(y + r * stride, 1), __builtin_prefetch(y + r * stride + COLUMNS - 1, 1);
    }
    for (Index i = 0; i < length; i++, a += ROWS, b += COLUMN_VECTORS)
        UNROLL for (int r = 0; r < HEIGHT; r++)
            UNROLL for (int c = 0; c < COLUMN_VECTORS; c++) sums[r][c] = multiply_add(splat(a[r]), b[c], sums[r][c]);
    UNROLL for (int r = 0; r < HEIGHT; r++)
        UNROLL for (int c = 0; c < COLUMN_VECTORS; c++)
            if (r < rows) store(y + r * stride + c * LANES, sums[r][c], columns - c * LANES);
}

void product(Vectors rows, Vectors columns, Index length, float* y, Index stride, double* scratch) {
    Doubles* panel = reinterpret_cast<Doubles*>(scratch);
    double* packed = scratch + COLUMNS * length;
    for (Index r = 0; r < rows.count; r += ROWS)
        pack<ROW_VECTORS>(rows.part(r, ROWS), length, reinterpret_cast<Doubles*>(packed + r * length));
    for (Index c = 0; c < columns.count; c += COLUMNS) {
        pack<COLUMN_VECTORS>(columns.part(c, COLUMNS), length, panel);
        for (Index r = 0; r < rows.count; r += ROWS)
            (rows.count - r > 2 ? tile<ROWS> : tile<2>)(packed + r * length, panel, length, y + r * stride + c, stride,
                                                        rows.count - r, columns.count - c);
    }
}
