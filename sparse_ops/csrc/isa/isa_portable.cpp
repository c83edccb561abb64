// No intrinsics: whatever the compiler makes of 128-bit vectors on any little-endian processor.
#include "../kernels.h"

namespace samebits {
namespace {

constexpr char NAME[] = "portable";
constexpr int LANES = 4, ROW_TOKENS = 2, TILE_VECTORS = 4, DENSE_TILE_ROWS = 2, SPARSE_SUMS = 4, ATTENTION_SUMS = 8;
constexpr int DOUBLE_ROW_VECTORS = 2;  // a tile of doubles holds its sums in 12 registers
constexpr float TILE_OVERHEAD = 2, TILE_SLOPE = 12;
constexpr int GROUPED_TILES_FROM = 5;
constexpr int BYTE_BIAS = 0, LOOK_UP_BITS = 6, BYTE_ROW_TOKENS = 2, PANEL_VECTORS = 2, PANEL_TOKENS = 3, PANELS_FROM = 4;

template <class Value> constexpr int EXPANDED = 8;

#include "../kernel_vectors.h"
#include "../products/kernel_masks.h"

template <class V> INLINE void pin(V&) {}
INLINE bool pairs_pay() { return false; }
INLINE Doubles widen_floats(HalfFloats v) { return __builtin_convertvector(v, Doubles); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles sums) { return a * b + sums; }
INLINE Shorts paired(Shorts v) { return v; }
INLINE Shorts zip_low(Shorts a, Shorts b) { return SHUFFLE_TWO(a, b, 0, 8, 1, 9, 2, 10, 3, 11); }
INLINE Shorts zip_high(Shorts a, Shorts b) { return SHUFFLE_TWO(a, b, 4, 12, 5, 13, 6, 14, 7, 15); }
template <int EACH> INLINE Shorts times(Shorts widened, const uint8_t* by) { return widened * int16_t(*by); }

INLINE Ints round_to_ints(Floats v) {
    // From 2^23 up a float32 has no fraction, so adding 2^23 rounds.
    Floats shift = Floats((Ints(v) & INT32_MIN) | Ints(Floats{} + 0x1p23f));
    return __builtin_convertvector(Floats(magnitude_bits(v)) < 0x1p23f ? (v + shift) - shift : v, Ints);
}

INLINE Ints multiply_add(Ints sums, Shorts a, Shorts b) {
    return sums + (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

INLINE Shorts rounded_product(Shorts a, Shorts b) {
    UNROLL for (int i = 0; i < SHORTS; i++) a[i] = (a[i] * b[i] + (1 << 14)) >> 15;
    return a;
}

INLINE Shorts pick(const int16_t* sixteen, Shorts places) {
    UNROLL for (int i = 0; i < SHORTS; i++) places[i] = sixteen[places[i]];
    return places;
}

template <int SHIFT> INLINE ByteHalves pick_nibbles(const int16_t* sixteen, Bytes codes) {
    return {pick(sixteen, Shorts(codes) >> SHIFT & 15), pick(sixteen, Shorts(codes) >> (8 + SHIFT) & 15)};
}

INLINE Shorts pick_top(const int8_t* bytes, Shorts places) {
    UNROLL for (int i = 0; i < SHORTS; i++) places[i] = bytes[places[i]] * 256;
    return places;
}

INLINE Ints4 lane_sums(Ints a, Ints b, Ints c, Ints d) {
    Ints rows[] = {a, b, c, d};
    transpose(rows);
    return rows[0] + rows[1] + rows[2] + rows[3];
}

INLINE Shorts widen(const int8_t* values) {
    typedef int8_t HalfBytes __attribute__((vector_size(SHORTS)));
    return __builtin_convertvector(load<HalfBytes>(values), Shorts);
}

template <class Value, class Use> INLINE void expand(const Value*& values, const uint8_t* mask, Use use) {
    const uint8_t* places = SPREAD<int16_t>.after[*mask];
    Shorts spread;
    UNROLL for (int i = 0; i < SHORTS; i++) spread[i] = values[places[2 * i] / 2 % 8];
    values += TABLES.counts[*mask];
    use(0, spread & (load<Shorts>(places) >= 0));
}

INLINE Ints dot(Ints sums, Bytes weights, Bytes x) {
    auto even = [](Bytes v) LAMBDA { return Shorts(Bits(v) << 8) >> 8; };
    const Shorts pairs = even(weights) * even(x) + (Shorts(weights) >> 8) * (Shorts(x) >> 8);
    return sums + (Ints(Bits(pairs) << 16) >> 16) + (Ints(pairs) >> 16);
}

template <int SIZE> INLINE Bytes repeated(const uint8_t* bytes) { return Bytes(Longs{} + load<uint64_t>(bytes)); }

template <int BITS> INLINE Bytes look_up(const int8_t* table, Bytes codes) {
    uint8_t found[sizeof codes];
    store(found, codes & 63);
    UNROLL for (uint8_t& one : found) one = table[one];
    return load<Bytes>(found);
}

INLINE Bytes low_bytes(const Ints (&four)[4]) {
    Bytes bytes;
    UNROLL for (int i = 0; i < 4 * LANES; i++) bytes[i] = four[i / LANES][i % LANES];
    return bytes;
}

#include "../kernel_table.h"

}  // namespace
}  // namespace samebits

const samebits::Kernels* samebits::portable_kernels() { return &KERNELS; }
