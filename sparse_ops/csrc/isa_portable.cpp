// No intrinsics: whatever the compiler makes of 128-bit vectors on any little-endian processor.
#include "kernels.h"

namespace samebits {
namespace {

constexpr char NAME[] = "portable";
constexpr int LANES = 4, ROW_TOKENS = 2, TILE_VECTORS = 4, DENSE_TILE_ROWS = 2, SPARSE_SUMS = 4, ATTENTION_SUMS = 8;
constexpr int DOUBLE_ROW_VECTORS = 2;  // a tile of doubles holds its sums in 12 registers
constexpr float TILE_OVERHEAD = 2, TILE_SLOPE = 12;

template <class Value> constexpr int EXPANDED = 8;

#include "kernel_vectors.h"
#include "decoder/kernel_bytes.h"

template <class V> INLINE void pin(V&) {}
INLINE Doubles widen_floats(HalfFloats v) { return __builtin_convertvector(v, Doubles); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles sums) { return a * b + sums; }
INLINE Shorts zip_low(Shorts a, Shorts b) { return __builtin_shuffle(a, b, Shorts{0, 8, 1, 9, 2, 10, 3, 11}); }
INLINE Shorts zip_high(Shorts a, Shorts b) { return __builtin_shuffle(a, b, Shorts{4, 12, 5, 13, 6, 14, 7, 15}); }
template <int EACH> INLINE Shorts times(Shorts widened, const uint8_t* by) { return widened * int16_t(*by); }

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

template <class Value, class Use> INLINE void expand(const Value*& values, const uint8_t* mask, Use use) {
    const uint8_t* places = SPREAD<int16_t>.after[*mask];
    Shorts spread;
    UNROLL for (int i = 0; i < SHORTS; i++) spread[i] = values[places[2 * i] / 2 % 8];
    values += TABLES.counts[*mask];
    use(0, spread & (load<Shorts>(places) >= 0));
}

#include "kernel_table.h"

}  // namespace
}  // namespace samebits

const samebits::Kernels* samebits::portable_kernels() { return &KERNELS; }
