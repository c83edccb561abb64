// Walks along one row of a Matrix in one of the dense and sparse forms, giving int16 weights.

template <bool SPARSE_, class Value, bool FP8 = false> struct Row {
    static constexpr bool SPARSE = SPARSE_, NARROW = sizeof(Value) == 1 && !FP8, GROUPED = false;
    static constexpr int STEP = SPARSE ? EXPANDED<Value> : SHORTS;
    static constexpr int LINES = (SPARSE ? 2 : 4) * sizeof(Value);  // that a word of four rows takes, up to half dense

    const Value* values;
    const uint8_t *mask, *multipliers;
    const int16_t *levels, *gain;

    Row() = default;

    INLINE Row(const Matrix& m, Index row) : mask(nullptr), multipliers(nullptr) {
        values = static_cast<const Value*>(m.values);
        values += SPARSE ? lesser<size_t>(m.row_offsets[row], m.count) : row * m.columns;
        if constexpr (SPARSE) mask = m.mask + row * m.words * 8;
        if constexpr (NARROW) multipliers = m.multipliers + row * m.words * (WORD / GROUP);
        if constexpr (FP8) levels = m.groups.levels, gain = m.gains + row;
    }

    // Each half of a code's byte picks from a list of its own.
    INLINE Shorts from_fp8(Shorts widened) const {
        constexpr uint8_t ONES[] = {1, 1};
        const Shorts codes = times<SHORTS>(widened, ONES);
        const Shorts level = rounded_product(pick(levels, codes >> 4 & 15), pick(levels + 16, codes & 15));
        return rounded_product(level, Shorts{} + *gain);
    }

    // Calls use(column within the word, weights) for the STEP columns from `i`, zeros included. Past a dense row's
    // end the weights are junk, which meets the zeros that pad the activations.
    template <class Use> INLINE void next(size_t word, int i, Use use) {
        auto scaled = [&](int at, Shorts w) LAMBDA {
            if constexpr (NARROW) w = times<GROUP>(w, multipliers + word * (WORD / GROUP) + (i + at) / GROUP);
            if constexpr (FP8) w = from_fp8(w);
            use(i + at, w);
        };
        if constexpr (SPARSE) expand(values, mask + word * 8 + i / 8, scaled);
        else if constexpr (NARROW) scaled(0, widen(values + word * WORD + i));
        else scaled(0, load<Shorts>(values + word * WORD + i));
    }

    INLINE void scale_group(Index first, const uint8_t* multiplier, int16_t* weights) const {
        UNROLL for (int i = 0; i < GROUP; i += SHORTS)
            store(weights + first + i, times<SHORTS>(widen(values + first + i), multiplier));
    }

    // Lists the non-zeros from `start` to `end`: their weights, and STRIDE times their distance from `start`.
    // Returns how many there are, and writes at most WORD more than that.
    template <int16_t STRIDE> INLINE Index list(Index start, Index end, int16_t* weights, uint16_t* columns) {
        Index count = 0;
        ColumnLister<STRIDE> lister;
        for (Index word = start / WORD; word < end / WORD; word++)
            UNROLL for (Index half = 2 * word; half < 2 * word + 2; half++) {
                if constexpr (NARROW) {
                    const Index second = count + __builtin_popcount(load<uint16_t>(mask + 4 * half));
                    scale_group(count, multipliers + 2 * half, weights);
                    scale_group(second, multipliers + 2 * half + 1, weights);
                }
                count += lister.next(mask + 4 * half, columns + count);
            }
        if constexpr (!NARROW)
            for (Index i = 0; i < count; i += WORD)
                UNROLL for (int j = 0; j < WORD; j += SHORTS) {
                    if constexpr (FP8) store(weights + i + j, from_fp8(widen(values + i + j)));
                    else store(weights + i + j, load<Shorts>(values + i + j));
                }
        values += count;
        return count;
    }

    // For the stretch at `column`, which has about `count` values.
    INLINE void prefetch(Index column, Index count) const {
        const char* first = reinterpret_cast<const char*>(values + (SPARSE ? 0 : column));
        for (Index at = 0; at < count * Index(sizeof *values) + 64; at += 64) __builtin_prefetch(first + at);
        if constexpr (SPARSE) __builtin_prefetch(mask + column / 8), __builtin_prefetch(mask + column / 8 + 63);
        if constexpr (NARROW) __builtin_prefetch(multipliers + column / GROUP);
    }
};

template <class F> INLINE void with_row_type(const Matrix& m, F f) {
    switch (m.format) {
    case DENSE_16: return f(Row<false, int16_t>());
    case SPARSE_16: return f(Row<true, int16_t>());
    case DENSE_8: return f(Row<false, int8_t>());
    case SPARSE_FP8: return f(Row<true, int8_t, true>());
    default: return f(Row<true, int8_t>());
    }
}
