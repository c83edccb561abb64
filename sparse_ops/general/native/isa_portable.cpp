// No intrinsics: 128-bit vectors, which the compiler turns into SSE2 or NEON.
#include "kernels.h"

namespace samebits::general {
namespace {

constexpr int LANES = 2, ROW_VECTORS = 2;

#include "kernel_grids.h"

INLINE Doubles widen(Floats v) { return __builtin_convertvector(v, Doubles); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles sums) { return a * b + sums; }

#include "kernel_formula.h"
#include "kernel_product.h"

constexpr Kernels KERNELS = {"portable", ROWS, COLUMNS, product, total, evaluate};

}  // namespace

const Kernels* portable_kernels() { return &KERNELS; }

}  // namespace samebits::general
