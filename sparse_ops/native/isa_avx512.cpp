// AVX-512 with VNNI and VBMI2: Ice Lake, Zen 4 and later.
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi2,bmi2,popcnt")
namespace samebits {
namespace {

constexpr char NAME[] = "avx512";
constexpr int LANES = 16, ROW_TOKENS = 6, TILE_VECTORS = 4, DENSE_TILE_ROWS = 6, SPARSE_CHAINS = 2, ATTENTION_SUMS = 24;
constexpr float TILE_OVERHEAD = 6, TILE_SLOPE = 24;

// Otherwise the compiler loads each vector twice, once for each zip, and loads are the bottleneck.
#define KEEP_IN_REGISTERS(a, b) asm("" : "+v"(a), "+v"(b))

#include "kernel_vectors.h"

INLINE Ints round_to_ints(Floats v) { return Ints(_mm512_cvtps_epi32(v)); }
INLINE Shorts zip_low(Shorts a, Shorts b) { return Shorts(_mm512_unpacklo_epi16(__m512i(a), __m512i(b))); }
INLINE Shorts zip_high(Shorts a, Shorts b) { return Shorts(_mm512_unpackhi_epi16(__m512i(a), __m512i(b))); }
INLINE Shorts widen(const int8_t* values) { return Shorts(_mm512_cvtepi8_epi16(load<__m256i>(values))); }

INLINE Ints multiply_add(Ints sums, Shorts a, Shorts b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // GCC copies the sums around the intrinsic
    return sums;
}

INLINE Ints4 lane_sums(Ints a, Ints b, Ints c, Ints d) {
    auto fold = [](Ints x, Ints y) __attribute__((always_inline)) {
        return _mm512_add_epi32(_mm512_unpacklo_epi32(__m512i(x), __m512i(y)),
                                _mm512_unpackhi_epi32(__m512i(x), __m512i(y)));
    };
    __m512i ab = fold(a, b), cd = fold(c, d);
    __m512i all = _mm512_add_epi32(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
    __m256i half = _mm256_add_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1));
    return Ints4(_mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1)));
}

INLINE Shorts dense_multipliers(const uint8_t* first) {
    constexpr int64_t FIRST = 0x8000800080008000, SECOND = 0x8001800180018001;
    __m512i pick = _mm512_set_epi64(SECOND, SECOND, SECOND, SECOND, FIRST, FIRST, FIRST, FIRST);
    return Shorts(_mm512_shuffle_epi8(_mm512_set1_epi16(load<int16_t>(first)), pick));
}

// The forms of vpexpand and vpcompress that touch memory are microcoded on Zen 4, so the operand is loaded first.
INLINE Shorts expand(const int16_t*& values, const uint8_t* mask) {
    const uint32_t bits = load<uint32_t>(mask);
    __m512i packed = load<__m512i>(values);
    asm("" : "+v"(packed));
    values += __builtin_popcount(bits);
    return Shorts(_mm512_maskz_expand_epi16(bits, packed));
}

INLINE void expand(const int8_t*& values, const uint8_t* mask, Shorts (&out)[2]) {
    const uint64_t bits = load<uint64_t>(mask);
    __m512i packed = load<__m512i>(values);
    asm("" : "+v"(packed));
    values += __builtin_popcountll(bits);
    __m512i spread = _mm512_maskz_expand_epi8(bits, packed);
    out[0] = Shorts(_mm512_cvtepi8_epi16(_mm512_castsi512_si256(spread)));
    out[1] = Shorts(_mm512_cvtepi8_epi16(_mm512_extracti64x4_epi64(spread, 1)));
}

template <int16_t STRIDE> INLINE void list_columns(const uint8_t* mask, int first, uint16_t* out) {
    const uint64_t bits = load<uint64_t>(mask);
    constexpr int64_t EIGHT = 0x0808080808080808, RAMP = 0x0706050403020100;
    __m512i numbers = _mm512_set_epi64(RAMP + 7 * EIGHT, RAMP + 6 * EIGHT, RAMP + 5 * EIGHT, RAMP + 4 * EIGHT,
                                       RAMP + 3 * EIGHT, RAMP + 2 * EIGHT, RAMP + EIGHT, RAMP);
    __m512i listed = _mm512_maskz_compress_epi8(bits, numbers);
    store(out, (Shorts(_mm512_cvtepu8_epi16(_mm512_castsi512_si256(listed))) + int16_t(first)) * STRIDE);
    if (__builtin_popcountll(bits) > 32)
        store(out + 32, (Shorts(_mm512_cvtepu8_epi16(_mm512_extracti64x4_epi64(listed, 1))) + int16_t(first)) * STRIDE);
}

#include "kernel_table.h"

}  // namespace
}  // namespace samebits
#pragma GCC pop_options

const samebits::Kernels* samebits::avx512_kernels() {
    bool present = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                   __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni") &&
                   __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("bmi2");
    return present ? &KERNELS : nullptr;
}
#else
const samebits::Kernels* samebits::avx512_kernels() { return nullptr; }
#endif
