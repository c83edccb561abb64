// NEON: every 64-bit Arm processor.
#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>

namespace samebits {
namespace {

constexpr char NAME[] = "neon";
constexpr int LANES = 4, ROW_TOKENS = 4, TILE_VECTORS = 8, DENSE_TILE_ROWS = 2, SPARSE_CHAINS = 1, ATTENTION_SUMS = 16;
constexpr float TILE_OVERHEAD = 3, TILE_SLOPE = 5;

#define KEEP_IN_REGISTERS(a, b)

#include "kernel_vectors.h"
#include "kernel_bytes.h"

INLINE Ints round_to_ints(Floats v) { return vcvtnq_s32_f32(v); }
INLINE Shorts zip_low(Shorts a, Shorts b) { return vzip1q_s16(a, b); }
INLINE Shorts zip_high(Shorts a, Shorts b) { return vzip2q_s16(a, b); }
INLINE Shorts widen(const int8_t* values) { return vmovl_s8(vld1_s8(values)); }
INLINE Shorts dense_multipliers(const uint8_t* first) { return vdupq_n_s16(*first); }
INLINE Ints4 lane_sums(Ints a, Ints b, Ints c, Ints d) { return vpaddq_s32(vpaddq_s32(a, b), vpaddq_s32(c, d)); }

INLINE Ints multiply_add(Ints sums, Shorts a, Shorts b) {
    return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
}

template <class Value> INLINE Shorts spread(const Value*& values, unsigned bits, const uint8_t (*table)[16]) {
    uint8x16_t packed = load<uint8x16_t>(values);
    values += TABLES.counts[bits];
    return Shorts(vqtbl1q_u8(packed, vld1q_u8(table[bits])));
}

INLINE Shorts expand(const int16_t*& values, const uint8_t* mask) { return spread(values, *mask, TABLES.spread_shorts); }

INLINE void expand(const int8_t*& values, const uint8_t* mask, Shorts (&out)[8]) {
    UNROLL for (int v = 0; v < 8; v++) out[v] = spread(values, mask[v], TABLES.spread_bytes) >> 8;
}

#include "kernel_table.h"

}  // namespace
}  // namespace samebits

const samebits::Kernels* samebits::neon_kernels() { return &KERNELS; }
#else
const samebits::Kernels* samebits::neon_kernels() { return nullptr; }
#endif
