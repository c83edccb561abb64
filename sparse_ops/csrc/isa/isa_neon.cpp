// NEON: every 64-bit Arm processor.
#include "../kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>

namespace samebits {
namespace {

constexpr char NAME[] = "neon";

#include "isa_neon.h"

// Two products of bytes fit a short, since neither operand is ever -128.
INLINE Ints dot(Ints sums, Bytes weights, Bytes x) {
    const int8x16_t a = int8x16_t(weights), b = int8x16_t(x);
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

#include "../kernel_table.h"

}  // namespace
}  // namespace samebits

const samebits::Kernels* samebits::neon_kernels() { return &KERNELS; }
#else
const samebits::Kernels* samebits::neon_kernels() { return nullptr; }
#endif
