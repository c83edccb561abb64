// No intrinsics: whatever the compiler makes of 128-bit vectors on any little-endian processor.
#include "kernels.h"

namespace samebits {
namespace {

constexpr char NAME[] = "portable";
constexpr int LANES = 4, ROW_TOKENS = 2, TILE_VECTORS = 4, DENSE_TILE_ROWS = 2, SPARSE_CHAINS = 1, ATTENTION_SUMS = 8;
constexpr float TILE_OVERHEAD = 2, TILE_SLOPE = 4;

#define KEEP_IN_REGISTERS(a, b)

#include "kernel_vectors.h"
#include "kernel_bytes.h"

INLINE Shorts zip_low(Shorts a, Shorts b) { return __builtin_shuffle(a, b, Shorts{0, 8, 1, 9, 2, 10, 3, 11}); }
INLINE Shorts zip_high(Shorts a, Shorts b) { return __builtin_shuffle(a, b, Shorts{4, 12, 5, 13, 6, 14, 7, 15}); }
INLINE Shorts dense_multipliers(const uint8_t* first) { return Shorts{} + int16_t(*first); }

INLINE Ints round_to_ints(Floats v) {
    // From 2^23 up a float32 has no fraction, so adding 2^23 rounds.
    Floats shift = Floats((Ints(v) & INT32_MIN) | Ints(Floats{} + 0x1p23f));
    return __builtin_convertvector(Floats(magnitude_bits(v)) < 0x1p23f ? (v + shift) - shift : v, Ints);
}

INLINE Ints multiply_add(Ints sums, Shorts a, Shorts b) {
    return sums + (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

INLINE Ints4 lane_sums(Ints a, Ints b, Ints c, Ints d) {
    Ints rows[] = {a, b, c, d};
    transpose(rows);
    return rows[0] + rows[1] + rows[2] + rows[3];
}

INLINE Shorts widen(const int8_t* values) {
    typedef int8_t Bytes __attribute__((vector_size(SHORTS)));
    return __builtin_convertvector(load<Bytes>(values), Shorts);
}

template <class Value> INLINE Shorts spread(const Value*& values, unsigned bits) {
    Shorts out;
    UNROLL for (int i = 0; i < SHORTS; i++) out[i] = values[TABLES.counts[bits & ((1 << i) - 1)]];
    values += TABLES.counts[bits];
    return out & (load<Shorts>(TABLES.spread_shorts[bits]) >= 0);
}

INLINE Shorts expand(const int16_t*& values, const uint8_t* mask) { return spread(values, *mask); }

INLINE void expand(const int8_t*& values, const uint8_t* mask, Shorts (&out)[8]) {
    for (int v = 0; v < 8; v++) out[v] = spread(values, mask[v]);
}

#include "kernel_table.h"

}  // namespace
}  // namespace samebits

const samebits::Kernels* samebits::portable_kernels() { return &KERNELS; }
