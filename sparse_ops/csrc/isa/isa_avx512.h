// What isa_avx512.cpp and isa_avx512_vnni.cpp share: every primitive that needs neither VBMI nor VBMI2.

constexpr int LANES = 16, ROW_TOKENS = 6, TILE_VECTORS = 4, DENSE_TILE_ROWS = 6, SPARSE_SUMS = 8, ATTENTION_SUMS = 24;
constexpr int DOUBLE_ROW_VECTORS = 1;  // a tile of doubles holds its sums in 16 registers
constexpr float TILE_OVERHEAD = 16, TILE_SLOPE = 16;
constexpr int GROUPED_TILES_FROM = 13;
constexpr int BYTE_BIAS = 128, BYTE_ROW_TOKENS = 6, PANEL_VECTORS = 4, PANEL_TOKENS = 6, PANELS_FROM = 19;

#include "../kernel_vectors.h"

INLINE Ints round_to_ints(Floats v) { return Ints(_mm512_cvtps_epi32(v)); }
template <class V> INLINE void pin(V& v) { asm("" : "+v"(v)); }
INLINE bool pairs_pay() { return __builtin_cpu_is("amd"); }
INLINE Doubles widen_floats(HalfFloats v) { return _mm512_cvtps_pd(v); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles sums) { return _mm512_fmadd_pd(a, b, sums); }
INLINE Shorts paired(Shorts v) { return v; }
INLINE Shorts zip_low(Shorts a, Shorts b) { return Shorts(_mm512_unpacklo_epi16(__m512i(a), __m512i(b))); }
INLINE Shorts zip_high(Shorts a, Shorts b) { return Shorts(_mm512_unpackhi_epi16(__m512i(a), __m512i(b))); }
INLINE Shorts widen(const int8_t* values) { return Shorts(_mm512_cvtepu8_epi16(load<__m256i>(values))); }

INLINE Ints multiply_add(Ints sums, Shorts a, Shorts b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // GCC copies the sums around the intrinsic
    return sums;
}

INLINE Ints4 lane_sums(Ints a, Ints b, Ints c, Ints d) {
    auto fold = [](Ints x, Ints y) LAMBDA {
        return _mm512_add_epi32(_mm512_unpacklo_epi32(__m512i(x), __m512i(y)),
                                _mm512_unpackhi_epi32(__m512i(x), __m512i(y)));
    };
    __m512i ab = fold(a, b), cd = fold(c, d);
    __m512i all = _mm512_add_epi32(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
    __m256i half = _mm256_add_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1));
    return Ints4(_mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1)));
}

// One byte of each widened pair is zero, so this product neither saturates nor needs the sign extended.
template <int EACH> INLINE Shorts times(Shorts widened, const uint8_t* multipliers) {
    constexpr int64_t NEXT = 0x0101010101010101;
    __m512i repeated = EACH == SHORTS ? _mm512_set1_epi8(*multipliers)
                                      : _mm512_shuffle_epi8(_mm512_set1_epi16(load<int16_t>(multipliers)),
                                                            _mm512_set_epi64(NEXT, NEXT, NEXT, NEXT, 0, 0, 0, 0));
    return Shorts(_mm512_maddubs_epi16(repeated, __m512i(widened)));
}

INLINE Shorts rounded_product(Shorts a, Shorts b) { return Shorts(_mm512_mulhrs_epi16(__m512i(a), __m512i(b))); }

INLINE Shorts pick(const int16_t* sixteen, Shorts places) {
    return Shorts(_mm512_permutexvar_epi16(__m512i(places), _mm512_castsi256_si512(load<__m256i>(sixteen))));
}

// The table repeats, so the junk need not be cleared.
template <int SHIFT> INLINE ByteHalves pick_nibbles(const int16_t* sixteen, Bytes codes) {
    const __m512i table = _mm512_broadcast_i64x4(load<__m256i>(sixteen));
    auto by = [&](Shorts places) LAMBDA { return Shorts(_mm512_permutexvar_epi16(__m512i(places), table)); };
    return {by(Shorts(codes) >> SHIFT), by(Shorts(codes) >> (8 + SHIFT))};
}

INLINE Ints dot(Ints sums, Bytes weights, Bytes x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
}

template <int SIZE> INLINE Bytes repeated(const uint8_t* bytes) {
    if constexpr (SIZE == 32) return Bytes(_mm512_broadcast_i64x4(load<__m256i>(bytes)));
    else if constexpr (SIZE == 16) return Bytes(_mm512_broadcast_i32x4(load<__m128i>(bytes)));
    else return Bytes(Longs{} + load<uint64_t>(bytes));
}

INLINE Bytes low_bytes(const Ints (&four)[4]) {
    auto shorts = [&](int i) LAMBDA { return _mm512_packs_epi32(__m512i(four[i]), __m512i(four[i + 1])); };
    const Ints lane = counting<Ints, LANES>();
    return Bytes(SHUFFLE(Ints(_mm512_packs_epi16(shorts(0), shorts(2))), lane % 4 * 4 + lane / 4));
}
