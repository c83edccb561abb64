// NEON with `sdot`: Graviton 2, Raspberry Pi 5, Apple M1 and later.
#include "../kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#if defined(__linux__)
#include <sys/auxv.h>
#endif

#include "target.h"

#if defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace samebits {
namespace {

constexpr char NAME[] = "neon-dot";

#include "isa_neon.h"

INLINE Ints dot(Ints sums, Bytes weights, Bytes x) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(x));  // clang has the intrinsic here only from 16
    return sums;
}

#include "../kernel_table.h"

}  // namespace
}  // namespace samebits
END_TARGET

const samebits::Kernels* samebits::neon_dot_kernels() {
#if defined(__linux__)
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return nullptr;
#endif
    return &KERNELS;  // every Mac has it
}
#else
const samebits::Kernels* samebits::neon_dot_kernels() { return nullptr; }
#endif
