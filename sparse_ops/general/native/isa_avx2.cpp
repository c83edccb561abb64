// AVX2: a tile's sums take 12 of the 16 registers.
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#pragma GCC push_options
#pragma GCC target("avx2,fma")
namespace samebits::general {
namespace {

constexpr int LANES = 4, ROW_VECTORS = 1;

#include "kernel_grids.h"

INLINE Doubles widen(Floats v) { return _mm256_cvtps_pd(v); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles sums) { return _mm256_fmadd_pd(a, b, sums); }

#include "kernel_formula.h"
#include "kernel_product.h"

constexpr Kernels KERNELS = {"avx2", ROWS, COLUMNS, product, total, evaluate};

}  // namespace
}  // namespace samebits::general
#pragma GCC pop_options

const samebits::general::Kernels* samebits::general::avx2_kernels() {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &KERNELS : nullptr;
}
#else
const samebits::general::Kernels* samebits::general::avx2_kernels() { return nullptr; }
#endif
