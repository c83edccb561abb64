// AVX2: Haswell, Zen and later.
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#pragma GCC push_options
#pragma GCC target("avx2,bmi2,popcnt")
namespace samebits {
namespace {

constexpr char NAME[] = "avx2";
constexpr int LANES = 8, ROW_TOKENS = 3, TILE_VECTORS = 4, DENSE_TILE_ROWS = 2, SPARSE_CHAINS = 2, ATTENTION_SUMS = 8;
constexpr float TILE_OVERHEAD = 3, TILE_SLOPE = 10;

// Otherwise the compiler loads each vector twice, once for each zip, and loads are the bottleneck.
#define KEEP_IN_REGISTERS(a, b) asm("" : "+x"(a), "+x"(b))

#include "kernel_vectors.h"
#include "kernel_bytes.h"

INLINE Ints round_to_ints(Floats v) { return Ints(_mm256_cvtps_epi32(v)); }
INLINE Shorts zip_low(Shorts a, Shorts b) { return Shorts(_mm256_unpacklo_epi16(__m256i(a), __m256i(b))); }
INLINE Shorts zip_high(Shorts a, Shorts b) { return Shorts(_mm256_unpackhi_epi16(__m256i(a), __m256i(b))); }
INLINE Shorts widen(const int8_t* values) { return Shorts(_mm256_cvtepi8_epi16(load<__m128i>(values))); }
INLINE Shorts dense_multipliers(const uint8_t* first) { return Shorts{} + int16_t(*first); }

INLINE Ints multiply_add(Ints sums, Shorts a, Shorts b) {
    sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
    asm("" : "+x"(sums));  // or GCC regroups the additions and runs out of registers
    return sums;
}

INLINE Ints4 lane_sums(Ints a, Ints b, Ints c, Ints d) {
    __m256i all =
        _mm256_hadd_epi32(_mm256_hadd_epi32(__m256i(a), __m256i(b)), _mm256_hadd_epi32(__m256i(c), __m256i(d)));
    return Ints4(_mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}

INLINE __m256i load_halves(const void* low, const void* high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(low)), load<__m128i>(high), 1);
}

template <class Value> INLINE __m256i spread(const Value*& values, const uint8_t* mask, const uint8_t (*table)[16]) {
    const unsigned first = mask[0], second = mask[1];
    const Value* middle = values + __builtin_popcount(first);
    __m256i packed = load_halves(values, middle);
    values = middle + __builtin_popcount(second);
    return _mm256_shuffle_epi8(packed, load_halves(table[first], table[second]));
}

INLINE Shorts expand(const int16_t*& values, const uint8_t* mask) {
    return Shorts(spread(values, mask, TABLES.spread_shorts));
}

INLINE void expand(const int8_t*& values, const uint8_t* mask, Shorts (&out)[4]) {
    UNROLL for (int v = 0; v < 4; v++) out[v] = Shorts(spread(values, mask + 2 * v, TABLES.spread_bytes)) >> 8;
}

#include "kernel_table.h"

}  // namespace
}  // namespace samebits
#pragma GCC pop_options

const samebits::Kernels* samebits::avx2_kernels() {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") ? &KERNELS : nullptr;
}
#else
const samebits::Kernels* samebits::avx2_kernels() { return nullptr; }
#endif
