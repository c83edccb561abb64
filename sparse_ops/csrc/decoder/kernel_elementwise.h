// arithmetic.py's operations on one vector, step for step.

constexpr float BLOCK_NORM = 32757.0f, PEAK = 0x1p18f, PEAK_FLOOR = 0x1p-40f, TINY = 0x1p-60f, EXP_FLOOR = -41.0f;

INLINE Floats flush(Floats v) { return Floats(magnitude_bits(v)) < TINY ? Floats{} : v; }

INLINE Floats exp_nonpositive(Floats x) {
    Floats clamped = x < EXP_FLOOR ? Floats{} + EXP_FLOOR : x;
    Ints k = round_to_ints(clamped * float(1.4426950408889634));
    Floats rest = (clamped - to_floats(k) * 0.693359375f) - to_floats(k) * float(-2.1219444005469057e-4);
    Floats total = rest * float(1.0 / 720) + float(1.0 / 120);
    total = total * rest + float(1.0 / 24);
    total = total * rest + float(1.0 / 6);
    total = total * rest + 0.5f;
    total = total * rest + 1.0f;
    total = total * rest + 1.0f;
    return x < EXP_FLOOR ? Floats{} : total * Floats(Bits(k + 127) << 23);
}

INLINE float peak_gain(const float* x, Index n) {
    Ints top{};
    for (Index i = 0; i < n; i += LANES) top = greater(top, magnitude_bits(load_some(x + i, n - i)));
    return PEAK / largest_magnitude(top, PEAK_FLOOR);
}

// The sum of round(x * gain)^2 over at most one block. With u = 512 h + l, the three partial sums fit int32.
INLINE int64_t block_squares(const float* x, Index n, float gain) {
    Ints hh{}, hl{}, ll{};
    for (Index i = 0; i < n; i += LANES) {
        Ints u = round_to_ints(Floats(magnitude_bits(load_some(x + i, n - i))) * gain);
        Shorts h = Shorts(u >> 9), l = Shorts(u & 511);
        hh = multiply_add(hh, h, h);
        hl = multiply_add(hl, h, l);
        ll = multiply_add(ll, l, l);
    }
    Ints4 sums = lane_sums(hh, hl, ll, ll);
    return int64_t(sums[0]) * (1 << 18) + int64_t(sums[1]) * (1 << 10) + sums[2];
}

// Each word of integers starts `pitch` after the last.
float quantise_words(const float* x, Index n, int16_t* q, Index pitch) {
    float gain = peak_gain(x, n);
    int64_t largest = int64_t(1) << 36;
    for (Index i = 0; i < n; i += BLOCK) largest = greater(largest, block_squares(x + i, lesser(BLOCK, n - i), gain));
    float scale = __builtin_sqrtf(float(largest)) / gain / BLOCK_NORM;
    for (Index word = 0; word < n; word += WORD, q += pitch)
        UNROLL for (int i = 0; i < WORD; i += LANES) {
            const Index left = n - word - i;
            store(q + i, left > 0 ? narrow(round_to_ints(load_some(x + word + i, left) / scale)) : HalfShorts{});
        }
    return scale;
}

float quantise(const float* x, Index n, int16_t* q) { return quantise_words(x, n, q, WORD); }

void rms_norm(const float* x, Index n, const float* weight, float eps, float* y) {
    float gain = peak_gain(x, n);
    int64_t total = 0;
    for (Index i = 0; i < n; i += BLOCK) total += block_squares(x + i, lesser(BLOCK, n - i), gain);
    float rms = __builtin_sqrtf(float(total) / float(n) / gain / gain + eps);
    for (Index i = 0; i < n; i += LANES)
        store_some(y + i, flush(load_some(x + i, n - i) / rms * load_some(weight + i, n - i)), n - i);
}

void rotate(const float* x, Index n, const float* cos_sin, Index turned, Index head_dim, float* y) {
    Index half = turned / 2;
    for (Index head = 0; head < n; head += head_dim) {
        for (Index i = turned; i < head_dim; i += LANES)
            store_some(y + head + i, flush(load_some(x + head + i, head_dim - i)), head_dim - i);
        for (Index i = 0; i < half; i += LANES) {
            Index left = half - i;
            Floats first = load_some(x + head + i, left), second = load_some(x + head + half + i, left);
            Floats cos = load_some(cos_sin + i, left), sin = load_some(cos_sin + half + i, left);
            store_some(y + head + i, flush(first * cos - second * sin), left);
            store_some(y + head + half + i, flush(second * cos + first * sin), left);
        }
    }
}

INLINE Floats gated(Floats x, Floats z, Floats up) {
    Floats e = exp_nonpositive(-Floats(magnitude_bits(z)));
    return flush((z < 0.0f ? x * e : x) / (e + 1.0f) * up);
}

void gate(const float* x, const float* up, Index n, const float* curve, float* y) {
    for (Index i = 0; i < n; i += LANES) {
        Floats v = load_some(x + i, n - i), z = v, u = load_some(up + i, n - i);
        if (curve) {
            const Floats limit = Floats{} + curve[2];
            v = lesser(limit, v), u = greater(-limit, lesser(limit, u)) + curve[3];
            z = (v * v * curve[1] + curve[0]) * v;
        }
        store_some(y + i, gated(v, z, u), n - i);
    }
}

INLINE Floats capped(Floats x, float limit) {
    Floats e = exp_nonpositive(Floats(magnitude_bits(x)) / limit * -2.0f), size = (1.0f - e) / (e + 1.0f) * limit;
    return flush(x < 0.0f ? -size : size);
}

void cap(const float* x, Index n, float limit, float* y) {
    for (Index i = 0; i < n; i += LANES) store_some(y + i, capped(load_some(x + i, n - i), limit), n - i);
}

void scale(const float* x, Index n, float factor, float* y) {
    for (Index i = 0; i < n; i += LANES) store_some(y + i, flush(load_some(x + i, n - i) * factor), n - i);
}

void add(const float* a, const float* b, Index n, float* y) {
    for (Index i = 0; i < n; i += LANES)
        store_some(y + i, flush(load_some(a + i, n - i) + load_some(b + i, n - i)), n - i);
}
