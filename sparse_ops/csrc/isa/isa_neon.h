// What isa_neon.cpp and isa_neon_dot.cpp share: every primitive but `dot`.

constexpr int LANES = 4, ROW_TOKENS = 4, TILE_VECTORS = 8, DENSE_TILE_ROWS = 2, SPARSE_SUMS = 8, ATTENTION_SUMS = 16;
constexpr int DOUBLE_ROW_VECTORS = 4;  // a tile of doubles holds its sums in 24 registers
constexpr float TILE_OVERHEAD = 4, TILE_SLOPE = 20;
constexpr int GROUPED_TILES_FROM = 9;
constexpr int BYTE_BIAS = 0, LOOK_UP_BITS = 6, BYTE_ROW_TOKENS = 4, PANEL_VECTORS = 4, PANEL_TOKENS = 6, PANELS_FROM = 24;

template <class Value> constexpr int EXPANDED = 8;

#include "../kernel_vectors.h"
#include "../products/kernel_masks.h"

INLINE Ints round_to_ints(Floats v) { return vcvtnq_s32_f32(v); }
template <class V> INLINE void pin(V& v) { asm("" : "+w"(v)); }
INLINE bool pairs_pay() { return false; }
INLINE Doubles widen_floats(HalfFloats v) { return vcvt_f64_f32(v); }
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles sums) { return vfmaq_f64(sums, a, b); }
INLINE Shorts paired(Shorts v) { return SHUFFLE_TWO(v, v, 0, 2, 4, 6, 1, 3, 5, 7); }
INLINE Shorts zip_low(Shorts a, Shorts b) { return vcombine_s16(vget_low_s16(a), vget_low_s16(b)); }
INLINE Shorts zip_high(Shorts a, Shorts b) { return vcombine_s16(vget_high_s16(a), vget_high_s16(b)); }
INLINE Shorts widen(const int8_t* values) { return vmovl_s8(vld1_s8(values)); }
template <int EACH> INLINE Shorts times(Shorts widened, const uint8_t* by) { return widened * int16_t(*by); }
INLINE Ints4 lane_sums(Ints a, Ints b, Ints c, Ints d) { return vpaddq_s32(vpaddq_s32(a, b), vpaddq_s32(c, d)); }

INLINE Shorts rounded_product(Shorts a, Shorts b) { return vqrdmulhq_s16(a, b); }

INLINE Shorts pick(const int16_t* sixteen, Shorts places) {
    return Shorts(vqtbl2q_u8(vld1q_u8_x2(reinterpret_cast<const uint8_t*>(sixteen)), Bytes(places * 0x0202 + 0x0100)));
}

template <int SHIFT> INLINE ByteHalves pick_nibbles(const int16_t* sixteen, Bytes codes) {
    return {pick(sixteen, Shorts(codes) >> SHIFT & 15), pick(sixteen, Shorts(codes) >> (8 + SHIFT) & 15)};
}

INLINE Shorts pick_top(const int8_t* bytes, Shorts places) {
    return Shorts(vqtbl1q_s8(vld1q_s8(bytes), Bytes(places << 8 | 0x80)));
}

// So a lane's pair is one short of each half.
INLINE Ints multiply_add(Ints sums, Shorts a, Shorts b) {
    return vmlal_high_s16(vmlal_s16(sums, vget_low_s16(a), vget_low_s16(b)), a, b);
}

template <class Value, class Use> INLINE void expand(const Value*& values, const uint8_t* mask, Use use) {
    values += TABLES.counts[*mask];
    Shorts spread = Shorts(vqtbl1q_u8(load<uint8x16_t>(values - 8), vld1q_u8(SPREAD<Value>.before[*mask])));
    use(0, sizeof(Value) == 2 ? spread : spread >> 8);
}

template <int SIZE> INLINE Bytes repeated(const uint8_t* bytes) { return Bytes(Longs{} + load<uint64_t>(bytes)); }

template <int BITS> INLINE Bytes look_up(const int8_t* table, Bytes codes) {
    codes &= uint8_t((1 << BITS) - 1);
    if constexpr (BITS == 6) return Bytes(vqtbl4q_s8(vld1q_s8_x4(table), codes));
    else if constexpr (BITS == 5) return Bytes(vqtbl2q_s8(vld1q_s8_x2(table), codes));
    else return Bytes(vqtbl1q_s8(vld1q_s8(table), codes));
}

INLINE Bytes low_bytes(const Ints (&four)[4]) {
    auto evens = [](Ints a, Ints b) LAMBDA { return int8x16_t(vuzp1q_s16(Shorts(a), Shorts(b))); };
    return Bytes(vuzp1q_s8(evens(four[0], four[1]), evens(four[2], four[3])));
}
