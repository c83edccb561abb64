// byte_rule.py's transform of one vector, and the integers of one run of weights.

constexpr int RUN_VECTORS = WORD / LANES;

template <int SIDE = 1> INLINE Ints hadamard_lanes(Ints v) {
    const Ints lane = counting<Ints, LANES>(), partner = SHUFFLE(v, lane ^ SIDE);
    v = (lane & SIDE) != 0 ? partner - v : partner + v;
    if constexpr (2 * SIDE < LANES) return hadamard_lanes<2 * SIDE>(v);
    else return v;
}

INLINE void hadamard(Ints (&run)[RUN_VECTORS]) {
    UNROLL for (int i = 0; i < RUN_VECTORS; i++) run[i] = hadamard_lanes(run[i]);
    UNROLL for (int side = 1; side < RUN_VECTORS; side *= 2)
        UNROLL for (int i = 0; i < RUN_VECTORS; i++)
            if (!(i & side)) {
                const Ints first = run[i], second = run[i + side];
                run[i] = first + second, run[i + side] = first - second;
            }
}

// From bfloat16; zeros past `count`.
INLINE Floats column_scales(const uint16_t* from, Index count) {
    uint16_t part[LANES] = {};
    if (count < LANES) from = static_cast<const uint16_t*>(memcpy(part, from, count * sizeof *from));
    return Floats(__builtin_convertvector(load<HalfShorts>(from), Ints) << 16);
}

// Scratch: a padded row of floats.
ByteToken quantise_bytes(const float* x, const Matrix& m, int8_t* q, void* scratch) {
    const Index n = m.columns, vectors = m.words * RUN_VECTORS;
    Ints* held = static_cast<Ints*>(scratch);
    Ints top{};
    Index filled = 0;
    for (Index i = 0; i < n; i += LANES) {
        const Floats scaled = load_some(x + i, n - i) * column_scales(m.column_scales + i, n - i);
        top = greater(top, magnitude_bits(scaled));
        held[filled++] = Ints(scaled);
    }
    while (filled < vectors) held[filled++] = Ints{};
    const float gain = PEAK / largest_magnitude(top, PEAK_FLOOR);

    top = Ints{};
    for (Index first = 0; first < vectors; first += RUN_VECTORS) {
        Ints run[RUN_VECTORS];
        UNROLL for (int i = 0; i < RUN_VECTORS; i++) run[i] = round_to_ints(Floats(held[first + i]) * gain);
        hadamard(run);
        UNROLL for (int i = 0; i < RUN_VECTORS; i++) {
            held[first + i] = Ints(to_floats(run[i]));
            top = greater(top, magnitude_bits(Floats(held[first + i])));
        }
    }
    const float step = largest_magnitude(top, PEAK) / 127.0f;

    Ints total{};
    for (Index first = 0; first < vectors; first += 4) {
        Ints four[4];
        UNROLL for (int i = 0; i < 4; i++) total += four[i] = round_to_ints(Floats(held[first + i]) / step);
        store(q + first * LANES, low_bytes(four));
    }
    return {step / gain, BYTE_BIAS * lane_sums(total, total, total, total)[0]};
}

// Where a shuffle takes only 16 levels, each of the HIGH further bits chooses between two halves of the table.
template <int HIGH> INLINE Bytes look_up_halves(const int8_t* table, Bytes low, Longs high) {
    typedef int8_t SignedBytes __attribute__((vector_size(BYTES)));
    if constexpr (HIGH == 0) return look_up<4>(table, low);
    else {
        const Bytes first = look_up_halves<HIGH - 1>(table, low, high);
        const Bytes second = look_up_halves<HIGH - 1>(table + (8 << HIGH), low, high);
        return SignedBytes(high << (8 - HIGH)) < 0 ? second : first;
    }
}

template <int BITS_> struct ByteRow {
    static constexpr int BITS = BITS_, RUN_BYTES = 8 * BITS;

    const uint8_t *values, *tables;

    ByteRow() = default;

    INLINE ByteRow(const Matrix& m, Index row)
        : values(static_cast<const uint8_t*>(m.values) + row * m.words * RUN_BYTES),
          tables(BITS < 8 ? m.tables + row * m.words : nullptr) {}

    // The integers of BYTES columns, from column `first` of a run.
    INLINE Bytes integers(const int8_t* levels, size_t run, int first) const {
        const uint8_t* bytes = values + run * RUN_BYTES;
        if constexpr (BITS == 8) return load<Bytes>(bytes + first);
        else {
            constexpr int LOW = BITS < 4 ? 2 : 4;
            const int8_t* table = levels + size_t(tables[run]) * WORD;
            Longs codes = plane<LOW>(bytes, first);
            if constexpr (BITS > LOW) {
                const Longs high = plane<BITS - LOW>(bytes + 8 * LOW, first);
                if constexpr (BITS > LOOK_UP_BITS) return look_up_halves<BITS - LOW>(table, Bytes(codes), high);
                codes = joined<LOW>(codes, high);
            }
            return look_up<lesser(BITS, LOOK_UP_BITS)>(table, Bytes(codes));
        }
    }

    // As `dot` takes them.
    INLINE Bytes weights(const int8_t* levels, size_t run, int first) const {
        return integers(levels, run, first) ^ uint8_t(BYTE_BIAS);
    }
};

template <class F> INLINE void with_byte_row_type(const Matrix& m, F f) {
    switch (m.bits) {
    case 2: return f(ByteRow<2>());
    case 3: return f(ByteRow<3>());
    case 4: return f(ByteRow<4>());
    case 5: return f(ByteRow<5>());
    case 6: return f(ByteRow<6>());
    default: return f(ByteRow<8>());
    }
}

void restore_row(const Matrix& m, Index row, float* y) {
    typedef int8_t QuarterBytes __attribute__((vector_size(LANES)));
    for (Index word = 0; word < m.words; word++) {
        int8_t integers[WORD];
        with_byte_row_type(m, [&](auto form) {
            UNROLL for (int i = 0; i < WORD; i += BYTES) store(integers + i, decltype(form)(m, row).integers(m.levels, word, i));
        });
        Ints run[RUN_VECTORS];
        UNROLL for (int i = 0; i < RUN_VECTORS; i++) run[i] = __builtin_convertvector(load<QuarterBytes>(integers + i * LANES), Ints);
        hadamard(run);
        for (Index i = 0, at = word * WORD; i < RUN_VECTORS && at < m.columns; i++, at += LANES) {
            const Floats scales = column_scales(m.column_scales + at, m.columns - at);
            store_some(y + at, flush(to_floats(run[i]) * m.scales[row] * scales), m.columns - at);
        }
    }
}
