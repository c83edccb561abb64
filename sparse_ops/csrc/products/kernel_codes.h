// Codes of a few bits, as `pack_codes` in formats/bit_planes.py lays them out.

// The P-bit fields of BYTES columns from `first` on, at the bottom of their bytes, with junk above.
template <int P> INLINE Longs plane(const uint8_t* bytes, int first) {
    constexpr int SIZE = 8 * P;
    if constexpr (SIZE >= BYTES) return load<Longs>(bytes + first % SIZE) >> first / SIZE * P;
    else return Longs(repeated<SIZE>(bytes)) >> (counting<Longs, BYTES / 8>() * 8 + first) / SIZE * P;
}

template <int LOW> INLINE Longs joined(Longs low, Longs high) {
    constexpr uint64_t MASK = ((1 << LOW) - 1) * 0x0101010101010101;
    return (low & MASK) | (high << LOW & ~MASK);
}
