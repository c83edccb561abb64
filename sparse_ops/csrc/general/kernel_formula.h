// Runs a formula (general/formulas.py) over REGISTER elements at a time.

constexpr int SPAN = REGISTER / LANES;

INLINE Doubles round_even(Doubles v) {
    const Doubles size = magnitude(v), whole = size < 0x1p52 ? snap(size, splat(0x1p52)) : size;
    return Doubles(Longs(whole) | (Longs(v) & INT64_MIN));
}

INLINE Doubles root(Doubles v) {
    Floats narrow = __builtin_convertvector(v, Floats);
    for (int i = 0; i < LANES; i++) narrow[i] = __builtin_sqrtf(narrow[i]);
    return widen(narrow);
}

INLINE void polynomial(const Doubles* x, const double* terms, Index count, Doubles* y) {
    constexpr int CHAINS = 8;  // enough to hide a multiplication's and an addition's latency
    for (int first = 0; first < SPAN; first += CHAINS) {
        Doubles totals[CHAINS];
        UNROLL for (int j = 0; j < CHAINS; j++) totals[j] = splat(terms[count - 1]);
        for (Index n = count - 2; n >= 0; n--)
            UNROLL for (int j = 0; j < CHAINS; j++) totals[j] = totals[j] * x[first + j] + terms[n];
        UNROLL for (int j = 0; j < CHAINS; j++) y[first + j] = totals[j];
    }
}

typedef float Singles __attribute__((vector_size(LANES * 8)));  // twice as many

#define EACH(OP, VALUE) case OP: _Pragma("GCC unroll 8") for (int i = 0; i < COUNT; i++) y[i] = VALUE; break

// What floats of either width can do.
template <class V, int COUNT> INLINE void combine(int64_t op, const V* a, const V* b, const V* c, V* y) {
    switch (op) {
        EACH(ADD, a[i] + b[i]);
        EACH(SUB, a[i] - b[i]);
        EACH(MUL, a[i] * b[i]);
        EACH(DIV, a[i] / b[i]);
        EACH(LESS, a[i] < b[i] ? V{} + 1 : V{});
        EACH(EQUAL, a[i] == b[i] ? V{} + 1 : V{});
        EACH(LEAST, lesser(b[i], a[i]));
        EACH(MOST, greater(b[i], a[i]));
        EACH(LARGER, (a[i] != a[i] ? a[i] : greater(a[i], b[i])) + V{});
        EACH(SELECT, a[i] != 0 ? b[i] : c[i]);
    }
}

INLINE void execute(const Bytecode& step, const double* numbers, Doubles* registers) {
    constexpr int COUNT = SPAN;
    Doubles* y = registers + step.result * SPAN;
    Doubles* a = registers + step.a * SPAN;
    if (step.op == POLY) return polynomial(a, numbers + step.b, step.c, y);
    Doubles *b = registers + step.b * SPAN, *c = registers + step.c * SPAN;
    auto singles = [](Doubles* x) LAMBDA { return reinterpret_cast<Singles*>(x); };
    switch (step.op) {
        EACH(ABS, magnitude(a[i]));
        EACH(ROUND, round_even(a[i]));
        EACH(ROOT, root(a[i]));
        EACH(EXPONENT, Doubles(exponent(a[i]) + Longs(splat(0x1.8p52))) - 0x1.8p52);
        EACH(TWO_TO, Doubles(Bits(a[i] + (0x1p52 + 1023)) << 52));
        EACH(WIDEN, load(reinterpret_cast<float*>(a) + i * LANES));
    case NARROW:
        _Pragma("GCC unroll 8") for (int i = 0; i < SPAN; i++) store(reinterpret_cast<float*>(y) + i * LANES, a[i]);
        break;
    default:
        if (step.op < SINGLE) combine<Doubles, SPAN>(step.op, a, b, c, y);
        else combine<Singles, SPAN / 2>(step.op - SINGLE, singles(a), singles(b), singles(c), singles(y));
    }
}
#undef EACH

INLINE void fence() { asm volatile("" ::: "memory"); }  // a register may hold the other type next

// A run may spill past its end, into the half of a register that float32 leaves unused.
INLINE void read(const float* from, Index stride, Index count, float* to) {
    constexpr int WIDE = 2 * LANES;
    Index i = 0;
    if (stride == 0)
        for (const Singles v = *from - Singles{}; i < count; i += WIDE) memcpy(to + i, &v, sizeof v);
    for (; stride == 1 && i + WIDE <= count; i += WIDE)
        __builtin_prefetch(from + i + 4 * REGISTER), memcpy(to + i, from + i, sizeof(Singles));
    for (; i < count; i++) to[i] = from[i * stride];
}

void evaluate(const Formula& f, Index first, Index last, double* scratch) {
    Doubles* registers = vectors(scratch);
    auto floats = [&](const Operand& x) LAMBDA { return reinterpret_cast<float*>(scratch + x.slot * REGISTER); };
    for (Index i = 0; i < f.constants * SPAN; i++) registers[i] = splat(f.numbers[i / SPAN]);
    Index place[AXES];
    for (Index axis = AXES, rest = first; axis--; rest /= f.sizes[axis]) place[axis] = rest % f.sizes[axis];
    for (; first < last; first += REGISTER) {
        const Index count = lesser(REGISTER, last - first);
        for (Index done = 0; done < count;) {
            const Index run = lesser(count - done, f.sizes[AXES - 1] - place[AXES - 1]);
            for (const Operand* x = f.operands; x < f.operands + f.inputs; x++) {
                const float* from = reinterpret_cast<const float*>(x->address);
                UNROLL for (int axis = 0; axis < AXES; axis++) from += place[axis] * x->strides[axis];
                read(from, x->strides[AXES - 1], run, floats(*x) + done);
            }
            done += run, place[AXES - 1] += run;
            for (int axis = AXES - 1; axis && place[axis] == f.sizes[axis]; axis--) place[axis] = 0, place[axis - 1]++;
        }
        for (Index i = 0; i < f.instructions; i++) fence(), execute(f.code[i], f.numbers, registers);
        fence();
        for (const Operand* x = f.operands + f.inputs; x < f.operands + f.inputs + f.outputs; x++) {
            float* to = reinterpret_cast<float*>(x->address) + first;
            if (count < REGISTER) memcpy(to, floats(*x), count * sizeof(float));
            else UNROLL for (int i = 0; i < REGISTER; i += 2 * LANES) memcpy(to + i, floats(*x) + i, sizeof(Singles));
        }
    }
}
