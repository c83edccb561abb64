// Vector types, and what the compiler can do with them unaided. An isa_*.cpp defines LANES, includes this inside
// its own anonymous namespace, defines the primitives declared at the end, and then includes kernel_table.h.

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
// One vector's lanes by a vector of places, or two vectors' by a list of constants.
#if defined(__clang__)
#define SHUFFLE __builtin_shufflevector
#define SHUFFLE_TWO __builtin_shufflevector
#else
#define SHUFFLE __builtin_shuffle
#define SHUFFLE_TWO(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif

typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int16_t Shorts __attribute__((vector_size(LANES * 4)));  // 2 * LANES of them
typedef int16_t HalfShorts __attribute__((vector_size(LANES * 2)));
typedef double Doubles __attribute__((vector_size(LANES * 4)));  // LANES / 2 of them
typedef float HalfFloats __attribute__((vector_size(LANES * 2)));
typedef uint8_t Bytes __attribute__((vector_size(LANES * 4)));
typedef uint64_t Longs __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints4 __attribute__((vector_size(16)));
typedef float Floats4 __attribute__((vector_size(16)));

struct ByteHalves {
    Shorts even, odd;  // what was made of a vector's even bytes, and of its odd ones
};

constexpr int SHORTS = 2 * LANES, BYTES = 4 * LANES;

// Each gives b if either is NaN.
template <class T> constexpr INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> constexpr INLINE T greater(T a, T b) { return a > b ? a : b; }

template <class V> INLINE V load(const void* from) {
    V v;
    memcpy(&v, from, sizeof v);
    return v;
}

template <class V> INLINE void store(void* to, V v) { memcpy(to, &v, sizeof v); }

// The first `count` floats, or all LANES; the rest are zero.
INLINE Floats load_some(const float* from, Index count) {
    if (count >= LANES) return load<Floats>(from);
    float part[LANES] = {};
    memcpy(part, from, count * sizeof(float));
    return load<Floats>(part);
}

template <class V> INLINE void store_some(float* to, V v, Index count) {
    if (count * sizeof(float) >= sizeof v) return store(to, v);
    float part[sizeof v / sizeof(float)];
    store(part, v);
    memcpy(to, part, count * sizeof(float));
}

template <class V, int... I> INLINE V listed(std::integer_sequence<int, I...>) { return V{I...}; }
template <class V, int COUNT> INLINE V counting() { return listed<V>(std::make_integer_sequence<int, COUNT>()); }

INLINE Shorts broadcast_pair(const int16_t* pair) { return Shorts(Ints{} + load<int32_t>(pair)); }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE HalfShorts narrow(Ints v) { return __builtin_convertvector(v, HalfShorts); }

// Magnitudes order as their bits do, and a NaN comes out on top, so that it reaches the result.
INLINE Ints magnitude_bits(Floats v) { return Ints(v) & 0x7fffffff; }

INLINE float largest_magnitude(Ints bits, float floor) {
    int32_t top = load<int32_t>(&floor);
    UNROLL for (int i = 0; i < LANES; i++) top = greater(top, bits[i]);
    return load<float>(&top);
}

template <int SIDE, class V, int... I> INLINE void swap_corners(V& a, V& b, std::integer_sequence<int, I...>) {
    constexpr int N = sizeof...(I);
    const V upper = SHUFFLE_TWO(a, b, (I & SIDE ? N + I - SIDE : I)...);
    b = SHUFFLE_TWO(a, b, (I & SIDE ? N + I : I + SIDE)...);
    a = upper;
}

template <class V, int N, int SIDE = N / 2> INLINE void transpose(V (&rows)[N]) {
    UNROLL for (int i = 0; i < N; i++)
        if (!(i & SIDE)) swap_corners<SIDE>(rows[i], rows[i + SIDE], std::make_integer_sequence<int, N>());
    if constexpr (SIDE > 1) transpose<V, N, SIDE / 2>(rows);
}

// A sum too long for int32 is kept as high * 2^BITS + low. Carrying empties `low` for the next stretch.
template <int BITS, class I> INLINE void carry(I& high, I& low) {
    high += low >> BITS;
    low &= (1 << BITS) - 1;
}

// Both terms are below 2^24 times a power of two, so the addition is the only rounding.
template <class F, class I> INLINE F carried_to_float(I high, I low) {
    return __builtin_convertvector(high, F) * 65536.0f + __builtin_convertvector(low, F);
}

// Calls f with `count`, from 1 to MOST, as a constant.
template <int MOST, class F> INLINE void with_constant(Index count, F f) {
    if (count >= MOST) f(std::integral_constant<int, MOST>());
    else if constexpr (MOST > 1) with_constant<MOST - 1>(count, f);
}

// --- The primitives of an instruction set.

template <class V> INLINE void pin(V& v);                   // holds it in a register, out of the optimiser's sight
INLINE Ints round_to_ints(Floats v);                        // half to even
INLINE Ints multiply_add(Ints sums, Shorts a, Shorts b);    // each lane gains the products of its two pairs
INLINE Shorts paired(Shorts v);                             // gives lane i shorts 2i and 2i + 1 as its pair
INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles sums);  // for estimates, so fused or not
INLINE bool pairs_pay();                                    // see general/kernel_product.h
INLINE Doubles widen_floats(HalfFloats v);
INLINE Shorts zip_low(Shorts a, Shorts b);                  // within each 128 bits, the pairs a0 b0 to a3 b3
INLINE Shorts zip_high(Shorts a, Shorts b);                 // and a4 b4 to a7 b7
INLINE Ints4 lane_sums(Ints a, Ints b, Ints c, Ints d);
INLINE Shorts widen(const int8_t* values);                  // in whatever form `times` takes
template <int EACH> INLINE Shorts times(Shorts widened, const uint8_t* multipliers);  // one for EACH shorts
INLINE Shorts rounded_product(Shorts a, Shorts b);          // (a * b + 2^14) >> 15, unless both are -2^15
INLINE Shorts pick(const int16_t* sixteen, Shorts places);
template <int SHIFT> INLINE ByteHalves pick_nibbles(const int16_t* sixteen, Bytes codes);  // by each byte's bits from SHIFT
INLINE Shorts pick_top(const int8_t* bytes, Shorts places);  // one of SHORTS bytes, times 256
// Spreads values over the set bits of a mask, widening 8-bit ones, and steps past those that it used. It takes
// EXPANDED<Value> bits, and calls use(first bit, vector) for each SHORTS of them.
template <class Value, class Use> INLINE void expand(const Value*& values, const uint8_t* mask, Use use);
// `next(mask, out)` takes 32 more mask bits, writes STRIDE times the number of each set one, counted from the
// lister's first, and returns how many there are. It writes at most 32 entries.
template <int16_t STRIDE> struct ColumnLister;
// Each lane gains four products of signed bytes. The weights come with BYTE_BIAS added.
INLINE Ints dot(Ints sums, Bytes weights, Bytes x);
template <int SIZE> INLINE Bytes repeated(const uint8_t* bytes);  // SIZE of them, which are fewer than a vector's
template <int BITS> INLINE Bytes look_up(const int8_t* table, Bytes codes);  // by each code's low BITS, up to LOOK_UP_BITS
INLINE Bytes low_bytes(const Ints (&four)[4]);                    // of integers that fit a byte
