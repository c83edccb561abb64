// Attention of a few query rows over one head's cache. Memory is one row of scores a query.

constexpr float FIXED_ONE = 0x1p30f, PROBABILITY_SUM = BLOCK_NORM * 4096;
constexpr int LOW_BITS = 12;  // a probability is high * 2^12 + low, with |low| <= 2^11

template <int ROWS> void score_keys(const Head& head, const Queries& queries, Index keys, float* scores) {
    int16_t q[ROWS][MAX_HEAD_DIM];
    float query_scale[ROWS];
    for (int r = 0; r < ROWS; r++)
        query_scale[r] = quantise(queries.q[r], head.dim, q[r]) / __builtin_sqrtf(float(head.dim));

    for (Index key = 0; key < keys; key += 2 * LANES) {
        const Index slot = head.slot(key);
        const int16_t* k = head.keys + (slot - key % PAGE) * head.padded_dim + key % PAGE * 2;
        Ints sums[ROWS][2] = {};
        for (Index i = 0; i < head.dim; i += 2)
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < 2; v++)
                    sums[r][v] = multiply_add(sums[r][v], paired(load<Shorts>(k + i * PAGE + v * SHORTS)),
                                              paired(broadcast_pair(q[r] + i)));
        UNROLL for (int v = 0; v < 2; v++) {
            const Index first = key + v * LANES;
            Ints ranks = load<Ints>(queries.ranks + first);
            Ints place = counting<Ints, LANES>() + int32_t(first);
            Floats key_scales = load<Floats>(head.key_scales + slot + v * LANES), hidden = Floats{} - __builtin_inff();
            UNROLL for (int r = 0; r < ROWS; r++) {
                Floats score = to_floats(sums[r][v]) * key_scales * query_scale[r];
                if (queries.cap) score = capped(score, *queries.cap);
                score = ranks > queries.after[r] ? score : hidden;
                store(scores + r * keys + first, place < int32_t(queries.end[r]) ? score : hidden);
            }
        }
    }
}

// The sum of up to 2^20 rounded values of at most about 2^30.
struct FixedSum {
    Ints high{}, low{};

    INLINE void add(Floats v) {
        low += round_to_ints(v);
        carry<20>(high, low);
    }

    INLINE float total() const {
        Ints4 sums = lane_sums(high, low, low, low);
        return greater(float(int64_t(sums[0]) * (1 << 20) + sums[1]), 1.0f);
    }
};

// Turns a row of scores into the two digits of each probability. Returns the scale of their sums.
INLINE float weigh_keys(float* scores, Index keys, const Head& head, float sink, int16_t* high, int16_t* low) {
    const float hidden = -__builtin_inff();
    Floats tops = Floats{} + hidden;
    for (Index i = 0; i < keys; i += LANES) tops = greater(load<Floats>(scores + i), tops);
    float top = sink;
    UNROLL for (int i = 0; i < LANES; i++) top = greater(tops[i], top);

    FixedSum denominator, mass;
    if (sink != hidden) denominator.add(Floats{exp_nonpositive(Floats{sink - top})[0] * FIXED_ONE});
    Ints peaks{};
    for (Index i = 0; i < keys; i += LANES) {
        Floats score = load<Floats>(scores + i);
        Floats e = score == hidden ? Floats{} : exp_nonpositive(score - top);
        Floats weight = score == hidden ? Floats{} : e * load<Floats>(head.value_scales + head.slot(i));
        denominator.add(e * FIXED_ONE);
        peaks = greater(peaks, magnitude_bits(weight));
        store(scores + i, weight);
    }
    const float peak = largest_magnitude(peaks, TINY), gain = FIXED_ONE / peak;
    for (Index i = 0; i < keys; i += LANES) mass.add(load<Floats>(scores + i) * gain);
    const float ratio = PROBABILITY_SUM / mass.total();
    for (Index i = 0; i < keys; i += LANES) {
        Ints probability = round_to_ints(load<Floats>(scores + i) * gain * ratio);
        Ints upper = (probability + (1 << (LOW_BITS - 1))) >> LOW_BITS;
        store(high + i, narrow(upper));
        store(low + i, narrow(probability - upper * (1 << LOW_BITS)));
    }
    return peak / ratio / denominator.total();
}

// The high digits add up to about 2^15, so their sums never leave int32; the low ones carry every PAGE keys.
template <int ROWS, int VECTORS>
void mix_values(const Head& head, const Queries& queries, Index keys, Index dim, const int16_t* digits,
                const float* scales) {
    Ints high[ROWS][VECTORS] = {}, low[ROWS][VECTORS] = {};
    for (Index block = 0; block < keys; block += PAGE) {
        const int16_t* page = head.values + head.slot(block) * head.padded_dim + 2 * dim;
        for (Index key = block; key < block + PAGE; key += 2)
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    Shorts values = paired(load<Shorts>(page + (key - block) * head.padded_dim + v * SHORTS));
                    high[r][v] = multiply_add(high[r][v], values, paired(broadcast_pair(digits + 2 * r * keys + key)));
                    low[r][v] = multiply_add(low[r][v], values, paired(broadcast_pair(digits + (2 * r + 1) * keys + key)));
                }
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int v = 0; v < VECTORS; v++) carry<LOW_BITS>(high[r][v], low[r][v]);
    }
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            pin(high[r][v]), pin(low[r][v]);
            constexpr int MOVED = 20 - LOW_BITS;  // bits that go from high to low, so that both fit a float
            Floats sums = to_floats(high[r][v] >> MOVED) * 0x1p20f +
                          to_floats((high[r][v] & ((1 << MOVED) - 1)) << LOW_BITS | low[r][v]);
            const Index at = dim + v * LANES;
            store_some(queries.y[r] + at, sums * scales[r], head.dim - at);
        }
}

void attend(const Head& head, const Queries& queries, void* scratch) {
    const Index keys = round_up(queries.end[queries.count - 1], PAGE);
    float* scores = static_cast<float*>(scratch);
    int16_t* digits = reinterpret_cast<int16_t*>(scores + QUERY_TILE * keys);
    with_constant<QUERY_TILE>(queries.count, [&](auto rows) {
        constexpr int ROWS = rows, VECTORS = greater(1, lesser(4, ATTENTION_SUMS / 2 / ROWS));
        float scales[ROWS];
        score_keys<ROWS>(head, queries, keys, scores);
        for (int r = 0; r < ROWS; r++)
            scales[r] = weigh_keys(scores + r * keys, keys, head, queries.sinks[r], digits + 2 * r * keys,
                                   digits + (2 * r + 1) * keys);
        for (Index dim = 0; dim < head.dim; dim += VECTORS * LANES)
            with_constant<VECTORS>(ceil_div(head.dim - dim, LANES), [&](auto vectors) {
                mix_values<ROWS, vectors>(head, queries, keys, dim, digits, scales);
            });
    });
}
