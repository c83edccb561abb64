// AVX-512: a tile's sums take 24 of the 32 registers.
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#pragma GCC push_options
#pragma GCC target("avx512f,avx512dq,avx512vl,fma")
namespace samebits::general {
namespace {

constexpr int LANES = 8, ROW_VECTORS = 1;

#include "kernel_grids.h"

INLINE Doubles widen(Floats v) { return _mm512_cvtps_pd(v); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles sums) { return _mm512_fmadd_pd(a, b, sums); }

#include "kernel_formula.h"
#include "kernel_product.h"

constexpr Kernels KERNELS = {"avx512", ROWS, COLUMNS, product, total, evaluate};

}  // namespace
}  // namespace samebits::general
#pragma GCC pop_options

const samebits::general::Kernels* samebits::general::avx512_kernels() {
    return __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") ? &KERNELS : nullptr;
}
#else
const samebits::general::Kernels* samebits::general::avx512_kernels() { return nullptr; }
#endif
