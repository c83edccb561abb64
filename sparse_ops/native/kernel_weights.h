// Walks along one row of a Matrix in any of its four forms, giving int16 weights.

template <bool SPARSE_, class Value> struct Row {
    static constexpr bool SPARSE = SPARSE_, NARROW = sizeof(Value) == 1;
    static constexpr Index GROUP = SPARSE ? SPARSE_GROUP : DENSE_GROUP;
    static constexpr int VECTORS = SPARSE && NARROW ? WORD / SHORTS : 1;  // that one `next` gives

    const Value* values;
    const uint8_t *mask, *multipliers;

    Row() = default;

    INLINE Row(const Matrix& m, Index row) : mask(nullptr), multipliers(nullptr) {
        values = static_cast<const Value*>(m.values);
        values += SPARSE ? lesser<size_t>(m.row_offsets[row], m.count) : row * m.columns;
        if constexpr (SPARSE) mask = m.mask + row * m.words * 8;
        if constexpr (NARROW) multipliers = m.multipliers + row * m.words * (WORD / GROUP);
    }

    // The weights from `column` on, zeros included. Past a dense row's end they are junk, which meets zero padding.
    INLINE void next(size_t column, Shorts (&out)[VECTORS]) {
        if constexpr (SPARSE && NARROW) {
            expand(values, mask + column / 8, out);
            UNROLL for (int v = 0; v < VECTORS; v++) out[v] *= int16_t(multipliers[column / GROUP + v * SHORTS / GROUP]);
        } else if constexpr (SPARSE) {
            out[0] = expand(values, mask + column / 8);
        } else if constexpr (NARROW) {
            out[0] = widen(values + column) * dense_multipliers(multipliers + column / GROUP);
        } else {
            out[0] = load<Shorts>(values + column);
        }
    }

    // Copies the non-zero weights of the word at `column`, writing at most WORD. Returns how many there are.
    INLINE int next_nonzeros(size_t column, int16_t* out) {
        int total = 0;
        UNROLL for (size_t half = column; half < column + WORD; half += SPARSE_GROUP) {
            UNROLL for (int i = 0; i < SPARSE_GROUP; i += SHORTS) {
                if constexpr (NARROW) store(out + total + i, widen(values + i) * int16_t(multipliers[half / GROUP]));
                else store(out + total + i, load<Shorts>(values + i));
            }
            const int count = __builtin_popcount(load<uint32_t>(mask + half / 8));
            values += count;
            total += count;
        }
        return total;
    }
};

template <class F> INLINE void with_row_type(const Matrix& m, F f) {
    if (m.mask) m.multipliers ? f(Row<true, int8_t>()) : f(Row<true, int16_t>());
    else m.multipliers ? f(Row<false, int8_t>()) : f(Row<false, int16_t>());
}
