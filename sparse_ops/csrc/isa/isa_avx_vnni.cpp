// AVX2 with AVX-VNNI: Alder Lake, Sierra Forest and later.
#include "../kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#include "target.h"

BEGIN_TARGET("avx2,bmi2,fma,popcnt")
namespace samebits {
namespace {

constexpr char NAME[] = "avx-vnni";
constexpr int BYTE_BIAS = 128, PANEL_VECTORS = 2, PANEL_TOKENS = 6, PANELS_FROM = 7;

#include "isa_avx2.h"

// Without {vex}, the assembler would choose AVX-512's encoding.
INLINE Ints multiply_add(Ints sums, Shorts a, Shorts b) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}

INLINE Ints dot(Ints sums, Bytes weights, Bytes x) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
    return sums;
}

#include "../kernel_table.h"

}  // namespace
}  // namespace samebits
END_TARGET

const samebits::Kernels* samebits::avx_vnni_kernels() {
    unsigned features = 0, others;  // older compilers have no name for it
    __get_cpuid_count(7, 1, &features, &others, &others, &others);
    return avx2_kernels() && features >> 4 & 1 ? &KERNELS : nullptr;
}
#else
const samebits::Kernels* samebits::avx_vnni_kernels() { return nullptr; }
#endif
