// Walks along one row of a GROUPED Matrix, giving int16 weights. Within a word they come interleaved: place 4i + g
// has column 16g + i. So one broadcast of the word's four multipliers serves every vector, whatever its width.

constexpr int SLOTS = STRETCH / GROUP;

enum Part { MULTIPLIERS, OFFSETS, LOW_DIGITS = 0, HIGH_DIGITS };

// Two numbers for every GROUP columns of a stretch: a row's multiplier and offset, or the digits of a token's sum.
struct alignas(64) Terms {
    int16_t parts[2][SLOTS];

    INLINE Shorts of_word(Part part, size_t word) const {
        return Shorts(repeated<8>(reinterpret_cast<const uint8_t*>(parts[part] + word * (WORD / GROUP))));
    }
};

static_assert(sizeof(Terms) == TERMS_BYTES);

template <bool BLOCKS, int PARTS>
INLINE void fill_as(const Groups& given, Index first_row, Index rows, Index first, Index count, Index ahead, Terms* terms) {
    using Term = std::conditional_t<BLOCKS, int8_t, int16_t>;
    const Groups g = given;  // which the stores could otherwise change
    const Shorts lanes = counting<Shorts, SHORTS>(), places = lanes >> g.shift;
    auto read = [&](const Term* own, const int16_t* blocks, size_t slot) LAMBDA {
        own += slot >> g.shift;
        if constexpr (!BLOCKS) return SHUFFLE(load<Shorts>(own), places);
        else return rounded_product(pick_top(own, places), SHUFFLE(broadcast_pair(blocks + slot / 16), lanes / 16));
    };
    const Term* own = static_cast<const Term*>(g.terms) + first_row * PARTS * g.count;
    const int16_t* blocks = g.blocks + first_row * PARTS * g.block_count;
    for (Index r = 0; r < rows; r++, own += PARTS * g.count, blocks += PARTS * g.block_count) {
        if constexpr (BLOCKS) __builtin_prefetch(blocks + ahead * PARTS * g.block_count);
        const Term* next = own + ahead * PARTS * g.count;
        Terms* to = terms + r;
        for (Index slot = first * SLOTS; slot < (first + count) * SLOTS; slot += SLOTS, to += ROW_GROUP) {
            UNROLL for (int part = 0; part < PARTS; part++) __builtin_prefetch(next + part * g.count + (slot >> g.shift));
            UNROLL for (int i = 0; i < SLOTS; i += SHORTS) {
                const Shorts multipliers = read(own, blocks, slot + i);
                store(to->parts[MULTIPLIERS] + i, multipliers);
                if constexpr (PARTS == 2)
                    store(to->parts[OFFSETS] + i, multipliers + read(own + g.count, blocks + g.block_count, slot + i));
            }
        }
    }
}

// Of `count` stretches from `first` on, as [stretch][ROW_GROUP]. It prefetches those of the row `ahead` of each.
__attribute__((noinline))
void fill_terms(const Matrix& m, Index first_row, Index rows, Index first, Index count, Index ahead, Terms* terms) {
    with_constant<2>(m.groups.parts, [&](auto parts) LAMBDA {
        if (m.groups.blocks) fill_as<true, parts>(m.groups, first_row, rows, first, count, ahead, terms);
        else fill_as<false, parts>(m.groups, first_row, rows, first, count, ahead, terms);
    });
}

template <int BITS, bool LISTED = false> struct GroupedRow {
    static constexpr bool SPARSE = false, NARROW = false, GROUPED = true;
    static constexpr int LINES = ceil_div(BITS, 2);

    const uint8_t *values, *mask = nullptr;
    const int16_t* levels;

    GroupedRow() = default;

    INLINE GroupedRow(const Matrix& m, Index row)
        : values(static_cast<const uint8_t*>(m.values) + row * m.words * 8 * BITS), levels(m.groups.levels) {}

    // Of codes that have junk above them.
    INLINE ByteHalves levels_of(Bytes codes) const {
        if constexpr (!LISTED) {
            return {Shorts(codes) << (16 - BITS), Shorts(codes) << (8 - BITS) & int16_t(0xffff << (16 - BITS))};
        } else if constexpr (BITS == 4) {
            return pick_nibbles<0>(levels, codes);
        } else {
            const ByteHalves high = pick_nibbles<4>(levels, codes), low = pick_nibbles<0>(levels + 16, codes);
            return {rounded_product(high.even, low.even), rounded_product(high.odd, low.odd)};
        }
    }

    // Calls use(place, weights without their offsets) for BYTES codes from `i`. A word's even codes have its first
    // 32 places.
    template <class Use> INLINE void next(size_t word, int i, Shorts multipliers, Use use) const {
        constexpr int LOW = BITS == 8 ? 8 : BITS < 4 ? 2 : 4;
        const uint8_t* bytes = values + word * 8 * BITS;
        Longs codes = plane<LOW>(bytes, i);
        if constexpr (BITS > LOW) codes = joined<LOW>(codes, plane<BITS - LOW>(bytes + 8 * LOW, i));
        const ByteHalves found = levels_of(Bytes(codes));
        use(i / 2, rounded_product(found.even, multipliers));
        use(i / 2 + WORD / 2, rounded_product(found.odd, multipliers));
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

// Of one token's interleaved words, which are `pitch` apart.
INLINE void sum_slots(const int16_t* q, Index words, Index pitch, Terms* sums) {
    typedef int16_t Shorts4 __attribute__((vector_size(8)));
    for (Index word = 0; word < round_up(words, STRETCH / WORD); word++) {
        Ints4 total{};
        if (word < words)
            UNROLL for (int i = 0; i < WORD; i += 4)
                total += __builtin_convertvector(load<Shorts4>(q + word * pitch + i), Ints4);
        auto& parts = sums[word / (STRETCH / WORD)].parts;
        const Index slot = word % (STRETCH / WORD) * 4;
        store(parts[LOW_DIGITS] + slot, __builtin_convertvector(total & 255, Shorts4));
        store(parts[HIGH_DIGITS] + slot, __builtin_convertvector(total >> 8, Shorts4));
    }
}

INLINE Ints offset_sums(const Terms& row, const Terms& inputs) {
    Ints high{}, low{};
    UNROLL for (int i = 0; i < SLOTS; i += SHORTS) {
        const Shorts offsets = load<Shorts>(row.parts[OFFSETS] + i);
        high = multiply_add(high, offsets, load<Shorts>(inputs.parts[HIGH_DIGITS] + i));
        low = multiply_add(low, offsets, load<Shorts>(inputs.parts[LOW_DIGITS] + i));
    }
    return low + Ints(Bits(high) << 8);
}

// The weights of the stretch from column `start`, interleaved, and their terms.
Terms unpack_stretch(const Matrix& m, Index row, Index start, int16_t* weights) {
    Terms terms{};
    fill_terms(m, row, 1, start / STRETCH, 1, 16, &terms);
    with_grouped_row_type(m, [&](auto form) {
        const decltype(form) reader(m, row);
        for (Index word = 0, words = lesser(STRETCH / WORD, m.words - start / WORD); word < words; word++) {
            const Shorts multipliers = terms.of_word(MULTIPLIERS, word), offsets = terms.of_word(OFFSETS, word);
            UNROLL for (int i = 0; i < WORD; i += BYTES)
                reader.next(start / WORD + word, i, multipliers, [&](int at, Shorts w) LAMBDA {
                    store(weights + word * WORD + at, w + offsets);
                });
        }
    });
    return terms;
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
    }
};

constexpr Index place_of(Index column) { return column / WORD * WORD + column % GROUP * 4 + column % WORD / GROUP; }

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
            y[start + i] = float(weights[place_of(i)]) * m.scales[row];
    }
}

// Infinite if a multiplier and an offset could add up to more than a short holds.
float largest_block(const Matrix& m, Index row) {
    int16_t weights[STRETCH];
    int64_t largest = 0;
    for (Index start = 0; start < m.columns; start += BLOCK) {
        if (start % STRETCH == 0) {
            const Terms terms = unpack_stretch(m, row, start, weights);
            int reach = 0;
            for (Index i = 0, slots = ceil_div(lesser(STRETCH, m.columns - start), GROUP); i < slots; i++)
                reach = greater(reach, __builtin_abs(terms.parts[MULTIPLIERS][i]) + __builtin_abs(terms.parts[OFFSETS][i]));
            if (reach > INT16_MAX) return __builtin_inff();
        }
        int16_t* block = weights + start % STRETCH;
        const Index count = lesser(BLOCK, m.columns - start);
        for (Index i = count; i % WORD; i++) block[place_of(i)] = 0;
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
