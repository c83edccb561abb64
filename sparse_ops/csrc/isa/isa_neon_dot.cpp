// NEON with `sdot`: Graviton 2, Raspberry Pi 5, Apple M1 and later.
#include "../kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#include <sys/auxv.h>

#pragma GCC push_options
#pragma GCC target("arch=armv8.2-a+dotprod")
namespace samebits {
namespace {

constexpr char NAME[] = "neon-dot";

#include "isa_neon.h"

INLINE Ints dot(Ints sums, Bytes weights, Bytes x) { return vdotq_s32(sums, int8x16_t(weights), int8x16_t(x)); }

#include "../kernel_table.h"

}  // namespace
}  // namespace samebits
#pragma GCC pop_options

const samebits::Kernels* samebits::neon_dot_kernels() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? &KERNELS : nullptr; }
#else
const samebits::Kernels* samebits::neon_dot_kernels() { return nullptr; }
#endif
