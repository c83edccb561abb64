// What isa_avx2.cpp and isa_avx_vnni.cpp share: every primitive but the two sums of products.

constexpr int LANES = 8, ROW_TOKENS = 3, TILE_VECTORS = 4, DENSE_TILE_ROWS = 2, SPARSE_SUMS = 8, ATTENTION_SUMS = 8;
constexpr int DOUBLE_ROW_VECTORS = 1;  // a tile of doubles holds its sums in 12 registers
constexpr float TILE_OVERHEAD = 4, TILE_SLOPE = 20;
constexpr int GROUPED_TILES_FROM = 13;
constexpr int LOOK_UP_BITS = 4, BYTE_ROW_TOKENS = 2;

template <class Value> constexpr int EXPANDED = WORD;

#include "../kernel_vectors.h"
#include "../products/kernel_masks.h"
#include "isa_spread.h"

INLINE Ints round_to_ints(Floats v) { return Ints(_mm256_cvtps_epi32(v)); }
template <class V> INLINE void pin(V& v) { asm("" : "+x"(v)); }
INLINE bool pairs_pay() { return false; }
INLINE Doubles widen_floats(HalfFloats v) { return _mm256_cvtps_pd(v); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles sums) { return _mm256_fmadd_pd(a, b, sums); }
INLINE Shorts paired(Shorts v) { return v; }
INLINE Shorts zip_low(Shorts a, Shorts b) { return Shorts(_mm256_unpacklo_epi16(__m256i(a), __m256i(b))); }
INLINE Shorts zip_high(Shorts a, Shorts b) { return Shorts(_mm256_unpackhi_epi16(__m256i(a), __m256i(b))); }
INLINE Shorts widen(const int8_t* values) { return Shorts(_mm256_cvtepu8_epi16(load<__m128i>(values))); }

// One byte of each widened pair is zero, so this product neither saturates nor needs the sign extended.
template <int EACH> INLINE Shorts times(Shorts widened, const uint8_t* multipliers) {
    return Shorts(_mm256_maddubs_epi16(_mm256_set1_epi8(*multipliers), __m256i(widened)));
}

INLINE Ints4 lane_sums(Ints a, Ints b, Ints c, Ints d) {
    __m256i all =
        _mm256_hadd_epi32(_mm256_hadd_epi32(__m256i(a), __m256i(b)), _mm256_hadd_epi32(__m256i(c), __m256i(d)));
    return Ints4(_mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}

INLINE Shorts rounded_product(Shorts a, Shorts b) { return Shorts(_mm256_mulhrs_epi16(__m256i(a), __m256i(b))); }

// A shuffle gives zero for a place whose top bit is set, so each half of the table answers only its own places.
INLINE Shorts pick(const int16_t* sixteen, Shorts places) {
    auto half = [&](int first, Shorts bytes) LAMBDA {
        return Shorts(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(sixteen + first)), __m256i(bytes)));
    };
    Shorts twice = Shorts{} + 0x0202;
    pin(twice);  // or GCC multiplies by shifting and adding
    const Shorts both = places * twice + 0x7170;
    return half(0, both) | half(8, both ^ int16_t(0x8080));
}

// The table's low bytes and its high ones are looked up apart, for twice the codes that `pick` takes.
template <int SHIFT> INLINE ByteHalves pick_nibbles(const int16_t* sixteen, Bytes codes) {
    const __m256i evens_first = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    const __m256i table = _mm256_shuffle_epi8(load<__m256i>(sixteen), evens_first);
    const __m256i places = __m256i(Shorts(_mm256_shuffle_epi8(__m256i(codes), evens_first)) >> SHIFT & 0x0f0f);
    const __m256i low = _mm256_shuffle_epi8(_mm256_permute4x64_epi64(table, 0x88), places);
    const __m256i high = _mm256_shuffle_epi8(_mm256_permute4x64_epi64(table, 0xdd), places);
    return {Shorts(_mm256_unpacklo_epi8(low, high)), Shorts(_mm256_unpackhi_epi8(low, high))};
}

INLINE Shorts pick_top(const int8_t* bytes, Shorts places) {
    return Shorts(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(bytes)), __m256i(places << 8 | 0x80)));
}

template <class Value, class Use> INLINE void expand(const Value*& values, const uint8_t* mask, Use use) {
    UNROLL for (int i = 0; i < WORD / 8; i += 2) use(8 * i, Shorts(spread(values, mask, i)));
    values += __builtin_popcountll(load<uint64_t>(mask));
}

template <int SIZE> INLINE Bytes repeated(const uint8_t* bytes) {
    if constexpr (SIZE == 16) return Bytes(_mm256_broadcastsi128_si256(load<__m128i>(bytes)));
    else return Bytes(Longs{} + load<uint64_t>(bytes));
}

template <int BITS> INLINE Bytes look_up(const int8_t* table, Bytes codes) {
    return Bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(codes & 15)));
}

INLINE Bytes low_bytes(const Ints (&four)[4]) {
    auto shorts = [&](int i) LAMBDA { return _mm256_packs_epi32(__m256i(four[i]), __m256i(four[i + 1])); };
    return Bytes(SHUFFLE(Ints(_mm256_packs_epi16(shorts(0), shorts(2))), Ints{0, 4, 1, 5, 2, 6, 3, 7}));
}
