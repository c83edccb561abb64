// Vectors of doubles, and the sums of general/arithmetic.py: each is estimated, and worked out only if that leaves doubt.

constexpr int LANES = samebits::LANES / 2;

typedef int64_t Longs __attribute__((vector_size(LANES * 8)));
typedef uint64_t Bits __attribute__((vector_size(LANES * 8)));
using Floats = HalfFloats;

INLINE Doubles widen(Floats v) { return widen_floats(v); }
INLINE Doubles* vectors(double* at) { return reinterpret_cast<Doubles*>(at); }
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

INLINE Doubles snap(Doubles v, Doubles shift) { return (v + shift) - shift; }

INLINE double lane_sum(Doubles v) {
    double sum = 0;
    UNROLL for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

// `size` is at least the sum of the terms' magnitudes. Their parts on a grid add up exactly, and the rest is tiny.
__attribute__((noinline)) float settle(const Factors& terms, double size) {
    const Doubles shift = Doubles((exponent(splat(size)) + 2 + 1023) << 52) * 1.5;
    Doubles head{}, tail{}, doubt{};
    auto add = [&](Doubles term) LAMBDA {
        const Doubles high = snap(term, shift), low = term - high;
        head += high, tail += low, doubt += magnitude(low);
    };
    auto entries = [&](const float* x, Index along, Index i) LAMBDA {
        if (along == 1) return load(x + i, terms.length - i);
        Floats v{};
        UNROLL for (int j = 0; j < LANES; j++) if (i + j < terms.length) v[j] = x[(i + j) * along];
        return widen(v);
    };
    for (Index i = 0; i < terms.length; i += LANES)
        add(entries(terms.a, terms.a_along, i) * entries(terms.b, terms.b_along, i));
    const double high = lane_sum(head), low = lane_sum(tail), error = lane_sum(doubt) * (terms.length + LANES) * 0x1p-51;
    if (!__builtin_isfinite(high)) return float(high);
    const float least = float(high + (low - error));
    return (least == float(high + (low + error)) ? least : float(exact_sum(terms))) + 0.0f;
}

// What both ends of a range round to, or else NaN.
INLINE Floats agreed(Doubles least, Doubles most) {
    const Floats y = __builtin_convertvector(least, Floats);
    return y == __builtin_convertvector(most, Floats) ? y + 0.0f : Floats{} + __builtin_nanf("");
}

INLINE bool has_nan(Floats v) {
    const auto odd = v != v;
    uint64_t words[LANES / 2], any = 0;
    memcpy(words, &odd, sizeof odd);
    UNROLL for (uint64_t word : words) any |= word;
    return any;
}

struct Estimate {
    Doubles sum{}, size{};

    INLINE void add(Doubles a, Doubles b) {
        sum = multiply_add(a, b, sum), size = multiply_add(magnitude(a), magnitude(b), size);
    }
    INLINE void add(const Estimate& other) { sum += other.sum, size += other.size; }
};

constexpr float ONE = 1;
constexpr int STREAMS = 8;  // of entries that lie side by side, read at once

// Each vector's entries as they are, or squared, or times those of a row.
enum Weighing { PLAIN, SQUARED, WEIGHTED };

template <Weighing HOW> void sums(Vectors x, Index length, Vectors row, float* y, double* scratch) {
    Estimate* held = reinterpret_cast<Estimate*>(scratch);
    double* weights = scratch + 2 * SUMS_AT_ONCE;
    if (HOW == WEIGHTED) {
        for (Index i = 0; i < length; i++) weights[i] = row.data[i * row.along];
        for (Index i = length; i % LANES; i++) weights[i] = 0;
    }
    auto add_term = [&](Estimate& e, Doubles v, auto weight) LAMBDA {
        e.add(v, HOW == WEIGHTED ? weight() : HOW == SQUARED ? v : splat(1));
    };
    // Of LANES vectors from `first`, none of whose terms went through more than `additions`.
    auto finish = [&](Index first, const Estimate& e, Index additions) LAMBDA {
        const Doubles error = e.size * (double(additions + 4) * 0x1p-52);
        const Floats found = agreed(e.sum - error, e.sum + error);
        store(y + first, widen(found), x.count - first);
        if (has_nan(found))
            for (Index v = first; v < lesser(x.count, first + LANES); v++) {
                const float* own = x.data + v * x.across;
                const Vectors other = HOW == WEIGHTED ? row : HOW == SQUARED ? x.part(v, 1) : Vectors{&ONE, 1, 0, 0};
                if (y[v] != y[v]) y[v] = settle({own, other.data, x.along, other.along, length}, e.size[v - first]);
            }
    };
    if (x.along == 1) {
        for (Index first = 0; first < x.count; first += LANES) {
            Doubles sum[LANES] = {}, size[LANES] = {};
            for (Index v = 0; v < lesser<Index>(LANES, x.count - first); v++) {
                const float* own = x.data + (first + v) * x.across;
                Estimate chains[4];
                auto add = [&](int chain, Index i, Index count) LAMBDA {
                    add_term(chains[chain], load(own + i, count), [&]() LAMBDA { return *vectors(weights + i); });
                };
                Index i = 0;
                for (; i + 4 * LANES <= length; i += 4 * LANES) {
                    UNROLL for (int j = 0; j < 4 * LANES; j += 16) __builtin_prefetch(own + i + j + 1024);
                    UNROLL for (int j = 0; j < 4; j++) add(j, i + j * LANES, LANES);
                }
                for (; i < length; i += LANES) add(0, i, length - i);
                chains[0].add(chains[1]), chains[2].add(chains[3]), chains[0].add(chains[2]);
                sum[v] = chains[0].sum, size[v] = chains[0].size;
            }
            transpose(sum), transpose(size);
            Estimate all;
            UNROLL for (int i = 0; i < LANES; i++) all.add(Estimate{sum[i], size[i]});
            finish(first, all, length / (4 * LANES) + 6 + LANES);
        }
        return;
    }
    for (Index left = 0; left < x.count; left += SUMS_AT_ONCE) {
        const Index width = lesser(SUMS_AT_ONCE, x.count - left);
        for (Index v = 0; v < width; v += LANES) held[v / LANES] = {};
        auto add = [&](Index i, auto count) LAMBDA {
            auto some = [&](Index v, Index lanes) LAMBDA {
                Estimate part;
                UNROLL for (int j = 0; j < decltype(count)::value; j++) {
                    const float* from = x.data + left + v + (i + j) * x.along;
                    __builtin_prefetch(from + STREAMS * x.along);
                    add_term(part, load(from, lanes), [&]() LAMBDA { return splat(weights[i + j]); });
                }
                held[v / LANES].add(part);
            };
            Index v = 0;
            for (; v + LANES <= width; v += LANES) some(v, LANES);
            if (v < width) some(v, width - v);
        };
        Index i = 0;
        for (; i + STREAMS <= length; i += STREAMS) add(i, std::integral_constant<int, STREAMS>());
        for (; i < length; i++) add(i, std::integral_constant<int, 1>());
        for (Index v = 0; v < width; v += LANES) finish(left + v, held[v / LANES], length / STREAMS + 2 * STREAMS);
    }
}

void total(Vectors x, Index length, bool squared, float* y, double* scratch) {
    (squared ? sums<SQUARED> : sums<PLAIN>)(x, length, {}, y, scratch);
}
