// Vectors of doubles, and the grids and sums of general/arithmetic.py.

constexpr int LANES = samebits::LANES / 2;

typedef int64_t Longs __attribute__((vector_size(LANES * 8)));
typedef uint64_t Bits __attribute__((vector_size(LANES * 8)));
using Floats = HalfFloats;

INLINE Doubles widen(Floats v) { return widen_floats(v); }
INLINE Doubles splat(double x) { return x - Doubles{}; }
INLINE Doubles magnitude(Doubles v) { return Doubles(Longs(v) & INT64_MAX); }

// The first `count` floats, or all LANES; the rest are zero.
INLINE Doubles load(const float* from, Index count = LANES) {
    Floats v;
    if (count >= LANES) return memcpy(&v, from, sizeof v), widen(v);
    float part[LANES] = {};
    for (Index i = 0; i < count; i++) part[i] = from[i];
    return memcpy(&v, part, sizeof v), widen(v);
}

INLINE void store(float* to, Doubles wide, Index count = LANES) {
    const Floats v = __builtin_convertvector(wide, Floats);
    if (count >= LANES) return void(memcpy(to, &v, sizeof v));
    UNROLL for (int i = 0; i < LANES; i++) if (i < count) to[i] = v[i];
}

INLINE Longs exponent(Doubles v) {
    return lesser(greater((Longs(magnitude(v)) >> 52) - 1023, Longs{} - 300), Longs{} + 300);
}

// Adding this and taking it away again rounds to a multiple of 2^step.
INLINE Doubles shifter(Longs step) { return Doubles((step + 1023 + 52) << 52) * 1.5; }
INLINE Doubles snap(Doubles v, Doubles shift) { return (v + shift) - shift; }

INLINE Doubles sum_shifter(Doubles peak, Index length) {
    const int spare = length > 1 ? 64 - __builtin_clzll(length - 1) : 0;
    return shifter(exponent(peak) + 1 - lesser(36, 53 - spare));
}

INLINE Doubles product_shifter(Doubles squares) { return shifter(((exponent(squares * (65.0 / 64)) + 1) >> 1) - 26); }

// Folds `term(i)` for i below `count`, in four chains that overlap. The order never matters here.
template <bool LARGEST, class Term> INLINE Doubles fold(Index count, Term term) {
    auto join = [&](Doubles a, Doubles b) LAMBDA { return LARGEST ? greater(b, a) : a + b; };
    Doubles chains[4] = {};
    Index i = 0;
    for (; i + 4 <= count; i += 4) UNROLL for (int j = 0; j < 4; j++) chains[j] = join(chains[j], term(i + j));
    for (; i < count; i++) chains[0] = join(chains[0], term(i));
    return join(join(chains[0], chains[1]), join(chains[2], chains[3]));
}

template <class Term> INLINE Doubles peak_of(Index count, Term term) {
    return fold<true>(count, [&](Index i) LAMBDA { return magnitude(term(i)); });
}

template <class Term> INLINE Doubles snapped_sum(Index count, Doubles shift, Term term) {
    return fold<false>(count, [&](Index i) LAMBDA { return snap(term(i), shift); });
}

template <bool SQUARED> INLINE Doubles power(Doubles v) { return SQUARED ? v * v : v; }

template <bool SQUARED> INLINE void totals(Vectors x, Index length, float* y) {
    if (x.along != 1) {
        for (Index v = 0; v < x.count; v += LANES) {
            auto term = [&](Index i) LAMBDA { return power<SQUARED>(load(x.data + v + i * x.along, x.count - v)); };
            store(y + v, snapped_sum(length, sum_shifter(peak_of(length, term), length), term), x.count - v);
        }
        return;
    }
    for (Index v = 0, whole = length / LANES; v < x.count; v++) {
        const float* row = x.data + v * x.across;
        auto term = [&](Index i) LAMBDA { return power<SQUARED>(load(row + i * LANES)); };
        const Doubles rest = power<SQUARED>(load(row + whole * LANES, length % LANES));
        const Doubles peaks = greater(magnitude(rest), peak_of(whole, term));
        double peak = 0, sum = 0;
        UNROLL for (int i = 0; i < LANES; i++) peak = greater(peaks[i], peak);
        const Doubles shift = sum_shifter(splat(peak), length), sums = snapped_sum(whole, shift, term) + snap(rest, shift);
        UNROLL for (int i = 0; i < LANES; i++) sum += sums[i];
        y[v] = float(sum);
    }
}

void total(Vectors x, Index length, bool squared, float* y) {
    squared ? totals<true>(x, length, y) : totals<false>(x, length, y);
}
