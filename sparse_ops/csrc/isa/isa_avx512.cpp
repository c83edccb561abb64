// AVX-512 with VNNI and VBMI2: Ice Lake, Zen 4 and later.
#include "../kernels.h"

#if defined(__x86_64__)
#include "target.h"

#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512vbmi2,bmi2,fma,popcnt")
namespace samebits {
namespace {

constexpr char NAME[] = "avx512";
constexpr int LOOK_UP_BITS = 6;
template <class Value> constexpr int EXPANDED = 64 / sizeof(Value);

#include "isa_avx512.h"

INLINE Shorts pick_top(const int8_t* bytes, Shorts places) {
    const __m512i table = _mm512_castsi256_si512(load<__m256i>(bytes));
    return Shorts(_mm512_maskz_permutexvar_epi8(0xaaaaaaaaaaaaaaaa, __m512i(places << 8), table));
}

// On Zen, the zeroing forms of vpexpand and vpcompress wait for the old content of their destination, and those
// that touch memory are microcoded. Working in place avoids both.
INLINE Shorts compress(Shorts v, __mmask32 bits) {
    asm("vpcompressw %0, %0%{%1%}%{z%}" : "+v"(v) : "Yk"(bits));
    return v;
}

template <class Value, class Use> INLINE void expand(const Value*& values, const uint8_t* mask, Use use) {
    __m512i v = load<__m512i>(values);
    if constexpr (sizeof(Value) == 2) {
        const uint32_t bits = load<uint32_t>(mask);
        asm("vpexpandw %0, %0%{%1%}%{z%}" : "+v"(v) : "Yk"(bits));
        values += __builtin_popcount(bits);
        use(0, Shorts(v));
    } else {
        const uint64_t bits = load<uint64_t>(mask);
        asm("vpexpandb %0, %0%{%1%}%{z%}" : "+v"(v) : "Yk"(bits));
        values += __builtin_popcountll(bits);
        use(0, Shorts(_mm512_cvtepu8_epi16(_mm512_castsi512_si256(v))));
        use(32, Shorts(_mm512_cvtepu8_epi16(_mm512_extracti64x4_epi64(v, 1))));
    }
}

template <int16_t STRIDE> struct ColumnLister {
    Shorts numbers;

    INLINE ColumnLister() : numbers(counting<Shorts, SHORTS>() * STRIDE) {}

    INLINE Index next(const uint8_t* mask, uint16_t* out) {
        const uint32_t bits = load<uint32_t>(mask);
        store(out, compress(numbers, bits));
        numbers += int16_t(SHORTS * STRIDE);
        return __builtin_popcount(bits);
    }
};

// The table repeats, so the junk need not be cleared.
template <int BITS> INLINE Bytes look_up(const int8_t* table, Bytes codes) {
    return Bytes(_mm512_permutexvar_epi8(__m512i(codes), load<__m512i>(table)));
}

#include "../kernel_table.h"

}  // namespace
}  // namespace samebits
END_TARGET

const samebits::Kernels* samebits::avx512_kernels() {
    bool present = avx512_vnni_kernels() && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2");
    return present ? &KERNELS : nullptr;
}
#else
const samebits::Kernels* samebits::avx512_kernels() { return nullptr; }
#endif
