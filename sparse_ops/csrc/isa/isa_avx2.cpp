// AVX2: Haswell, Zen and later.
#include "../kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "target.h"

BEGIN_TARGET("avx2,bmi2,fma,popcnt")
namespace samebits {
namespace {

constexpr char NAME[] = "avx2";
constexpr int BYTE_BIAS = 0, PANEL_VECTORS = 4, PANEL_TOKENS = 2, PANELS_FROM = 7;

#include "isa_avx2.h"

INLINE Ints multiply_add(Ints sums, Shorts a, Shorts b) {
    sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
    pin(sums);  // or GCC regroups the additions and runs out of registers
    return sums;
}

// |x| times the weight with x's sign: two such products fit a short, since neither operand is ever -128.
INLINE Ints dot(Ints sums, Bytes weights, Bytes x) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(x)), _mm256_sign_epi8(__m256i(weights), __m256i(x)));
    return multiply_add(sums, Shorts(pairs), Shorts{} + 1);
}

#include "../kernel_table.h"

}  // namespace
}  // namespace samebits
END_TARGET

const samebits::Kernels* samebits::avx2_kernels() {
    bool present = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("fma");
    return present ? &KERNELS : nullptr;
}
#else
const samebits::Kernels* samebits::avx2_kernels() { return nullptr; }
#endif
