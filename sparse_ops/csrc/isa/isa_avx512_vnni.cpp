// AVX-512 with VNNI but no VBMI2: Cascade Lake and Cooper Lake.
#include "../kernels.h"

#if defined(__x86_64__)
#include "target.h"

#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,bmi2,fma,popcnt")
namespace samebits {
namespace {

constexpr char NAME[] = "avx512-vnni";
constexpr int LOOK_UP_BITS = 4;
template <class Value> constexpr int EXPANDED = WORD;

#include "isa_avx512.h"
#include "../products/kernel_masks.h"
#include "isa_spread.h"

INLINE Shorts pick_top(const int8_t* bytes, Shorts places) {
    return Shorts(_mm512_permutexvar_epi16(__m512i(places), __m512i(widen(bytes)))) << 8;
}

template <class Value, class Use> INLINE void expand(const Value*& values, const uint8_t* mask, Use use) {
    UNROLL for (int i = 0; i < WORD / 8; i += 4)
        use(8 * i, Shorts(_mm512_inserti64x4(_mm512_castsi256_si512(spread(values, mask, i)), spread(values, mask, i + 2), 1)));
    values += __builtin_popcountll(load<uint64_t>(mask));
}

template <int BITS> INLINE Bytes look_up(const int8_t* table, Bytes codes) {
    return Bytes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(codes & 15)));
}

#include "../kernel_table.h"

}  // namespace
}  // namespace samebits
END_TARGET

const samebits::Kernels* samebits::avx512_vnni_kernels() {
    bool present = avx2_kernels() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                   __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    return present ? &KERNELS : nullptr;
}
#else
const samebits::Kernels* samebits::avx512_vnni_kernels() { return nullptr; }
#endif
