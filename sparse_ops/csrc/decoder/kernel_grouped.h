// Walks along one row of a GROUPED Matrix, giving int16 weights. Within a word they come interleaved: place 4i + g
// has column 16g + i. So one broadcast of the word's four multipliers serves every vector, whatever its width.

constexpr int SLOTS = STRETCH / GROUP;

// A stretch's multipliers and offsets, one of each for every GROUP columns.
struct alignas(64) Terms {
    int16_t multipliers[SLOTS], offsets[SLOTS];

    // Entry `slot >> shift` of an array, for each of SHORTS slots. Bytes come at the top of their shorts.
    template <class T> static INLINE Shorts spread(const T* array, const void* end, size_t slot, int shift) {
        T part[SHORTS];
        const T* from = array + (slot >> shift);
        if (__builtin_expect(uintptr_t(from) + sizeof part > uintptr_t(end), 0)) {
            memset(part, 0, sizeof part);
            if (from < end) memcpy(part, from, uintptr_t(end) - uintptr_t(from));
            from = part;
        }
        const Shorts places = counting<Shorts, SHORTS>() >> shift;
        if constexpr (sizeof(T) == 1) return __builtin_shuffle(widen(from) << 8, places);
        else return __builtin_shuffle(load<Shorts>(from), places);
    }

    static INLINE Shorts read(const Groups& g, size_t line, size_t slot) {
        if (!g.blocks) return spread(static_cast<const int16_t*>(g.terms) + line * g.count, g.terms_end, slot, g.shift);
        return rounded_product(spread(static_cast<const int8_t*>(g.terms) + line * g.count, g.terms_end, slot, g.shift),
                               spread(g.blocks + line * g.block_count, g.blocks_end, slot, 4));
    }

    INLINE void fill(const Matrix& m, size_t row, size_t word) {
        const Groups& g = m.groups;
        UNROLL for (int i = 0; i < SLOTS; i += SHORTS) {
            const size_t slot = word * (WORD / GROUP) + i;
            const Shorts multiplier = read(g, row * g.parts, slot);
            store(multipliers + i, multiplier);
            store(offsets + i, g.parts == 2 ? multiplier + read(g, 2 * row + 1, slot) : Shorts{});
        }
    }
};

typedef uint16_t Fields __attribute__((vector_size(LANES * 4)));

// The P-bit fields of SHORTS places from `first` on, at the top of their shorts, with junk below.
template <int P> INLINE Fields top_fields(const uint8_t* bytes, int first) {
    constexpr int SIZE = 8 * P, BYTES = sizeof(Longs);
    if constexpr (SIZE >= BYTES) return load<Fields>(bytes + 2 * first % SIZE) << 2 * first / SIZE * P;
    else return Fields(Longs(repeated<SIZE>(bytes)) << (counting<Longs, BYTES / 8>() * 8 + 2 * first) / SIZE * P);
}

template <int BITS, bool LISTED = false> struct GroupedRow {
    static constexpr bool SPARSE = false, NARROW = false, GROUPED = true;
    static constexpr int STEP = SHORTS, LINES = ceil_div(BITS, 2);

    const uint8_t *values, *mask = nullptr;
    const int16_t* levels;

    GroupedRow() = default;

    INLINE GroupedRow(const Matrix& m, Index row)
        : values(static_cast<const uint8_t*>(m.values) + row * m.words * 8 * BITS), levels(m.groups.levels) {}

    INLINE Shorts level(const uint8_t* bytes, int i) const {
        constexpr int HIGH = BITS == 8 ? 8 : BITS < 4 ? 2 : 4;
        Fields code = top_fields<HIGH>(bytes, i);
        if constexpr (BITS > HIGH) {
            constexpr uint16_t LOWER = 0xffff >> HIGH;
            code = (code & uint16_t(~LOWER)) | (top_fields<BITS - HIGH>(bytes + 8 * HIGH, i) >> HIGH & LOWER);
        }
        if constexpr (!LISTED) return Shorts(code & uint16_t(0xffff << (16 - BITS)));
        else if constexpr (BITS == 4) return pick(levels, Shorts(code >> 12));
        else return byte_level(levels, Shorts(code >> 8));
    }

    template <class Use> INLINE void next(size_t word, int i, const Terms& terms, Use use) const {
        auto four = [&](const int16_t* slots) LAMBDA {
            return Shorts(repeated<8>(reinterpret_cast<const uint8_t*>(slots + word % (STRETCH / WORD) * (WORD / GROUP))));
        };
        use(i, rounded_product(level(values + word * 8 * BITS, i), four(terms.multipliers)) + four(terms.offsets));
    }
};

template <class F> INLINE void with_grouped_row_type(const Matrix& m, F f) {
    if (m.groups.levels) return m.bits == 4 ? f(GroupedRow<4, true>()) : f(GroupedRow<8, true>());
    switch (m.bits) {
    case 2: return f(GroupedRow<2>());
    case 3: return f(GroupedRow<3>());
    case 4: return f(GroupedRow<4>());
    case 5: return f(GroupedRow<5>());
    case 6: return f(GroupedRow<6>());
    default: return f(GroupedRow<8>());
    }
}

// The weights of the stretch from column `start`, interleaved.
void unpack_stretch(const Matrix& m, Index row, Index start, int16_t* weights) {
    Terms terms;
    terms.fill(m, row, start / WORD);
    with_grouped_row_type(m, [&](auto form) {
        const decltype(form) reader(m, row);
        for (Index word = start / WORD, end = lesser(word + STRETCH / WORD, m.words); word < end; word++, weights += WORD)
            UNROLL for (int i = 0; i < WORD; i += SHORTS)
                reader.next(word, i, terms, [&](int at, Shorts w) LAMBDA { store(weights + at, w); });
    });
}

INLINE void prefetch_terms(const Groups& g, Index row, Index rows) {
    const Index size = g.parts * g.count * (g.blocks ? 1 : 2), block_size = g.parts * g.block_count;
    for (Index at = 0; at < rows * size; at += 64) __builtin_prefetch(static_cast<const char*>(g.terms) + row * size + at);
    for (Index at = 0; at < rows * block_size; at += 32) __builtin_prefetch(g.blocks + row * block_size + at);
}

// For tiles, where unpacking is too small a part to be compiled for each width.
struct AnyGroupedRow {
    static constexpr bool SPARSE = false, GROUPED = true;

    const Matrix* m;
    Index row;

    AnyGroupedRow() = default;
    INLINE AnyGroupedRow(const Matrix& m, Index row) : m(&m), row(row) {}

    INLINE void prefetch(Index column, Index) const {
        const char* first = static_cast<const char*>(m->values) + (row * m->words + column / WORD) * 8 * m->bits;
        for (Index at = 0; at <= STRETCH / 8 * m->bits; at += 64) __builtin_prefetch(first + at);
        if (column == 0) prefetch_terms(m->groups, row, 1);
    }
};

INLINE void interleave_word(int16_t* q) {
    int16_t was[WORD];
    memcpy(was, q, sizeof was);
    for (int i = 0; i < GROUP; i++)
        UNROLL for (int g = 0; g < 4; g++) q[4 * i + g] = was[GROUP * g + i];
}

// A vector as this matrix's kernels take it. Each word of integers starts `pitch` after the last.
INLINE float quantise_for(const Matrix& m, const float* x, int16_t* q, Index pitch = WORD) {
    const float scale = quantise_words(x, m.columns, q, pitch);
    if (m.format == GROUPED)
        for (Index word = 0; word < m.words; word++) interleave_word(q + word * pitch);
    return scale;
}

void grouped_row(const Matrix& m, Index row, float* y) {
    int16_t weights[STRETCH];
    for (Index start = 0; start < m.columns; start += STRETCH) {
        unpack_stretch(m, row, start, weights);
        for (Index i = 0; i < lesser(STRETCH, m.columns - start); i++)
            y[start + i] = float(weights[i / WORD * WORD + i % GROUP * 4 + i % WORD / GROUP]) * m.scales[row];
    }
}

float largest_block(const Matrix& m, Index row) {
    int16_t weights[STRETCH];
    int64_t largest = 0;
    for (Index start = 0; start < m.columns; start += BLOCK) {
        if (start % STRETCH == 0) unpack_stretch(m, row, start, weights);
        int16_t* block = weights + start % STRETCH;
        const Index count = lesser(BLOCK, m.columns - start);
        for (Index i = count; i % WORD; i++) block[i / WORD * WORD + i % GROUP * 4 + i % WORD / GROUP] = 0;
        Ints high{}, low{};
        for (Index i = 0; i < round_up(count, WORD); i += SHORTS) {
            const Bits pairs = Bits(multiply_add(Ints{}, load<Shorts>(block + i), load<Shorts>(block + i)));
            high += Ints(pairs >> 16), low += Ints(pairs & 0xffff);
        }
        const Ints4 sums = lane_sums(high, low, low, low);
        largest = greater(largest, int64_t(sums[0]) * 65536 + sums[1]);
    }
    return float(largest);
}
