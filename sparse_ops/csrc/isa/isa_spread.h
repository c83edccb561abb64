// How x86 spreads values over a mask without VBMI2.

// The 16 columns of a word's mask bytes i and i + 1. A byte shuffle cannot cross the middle of a vector. So one load is
// placed with the first byte's values ending at its middle, where the second's begin, and each half has its own table.
template <class Value> INLINE __m256i spread(const Value* values, const uint8_t* mask, int i) {
    constexpr auto& table = SPREAD<Value>;
    const Value* middle = values + __builtin_popcountll(load<uint64_t>(mask) << (56 - 8 * i));
    __m256i packed = sizeof(Value) == 2 ? load<__m256i>(middle - 8) : _mm256_broadcastsi128_si256(load<__m128i>(middle - 8));
    __m256i order = _mm256_set_m128i(load<__m128i>(table.after[mask[i + 1]]), load<__m128i>(table.before[mask[i]]));
    return _mm256_shuffle_epi8(packed, order);
}
