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

INLINE void execute(const Bytecode& step, const double* numbers, Doubles* registers) {
    Doubles* y = registers + step.result * SPAN;
    const Doubles* a = registers + step.a * SPAN;
    if (step.op == POLY) return polynomial(a, numbers + step.b, step.c, y);
    const Doubles *b = registers + step.b * SPAN, *c = registers + step.c * SPAN;
#define EACH(OP, VALUE) case OP: _Pragma("GCC unroll 8") for (int i = 0; i < SPAN; i++) y[i] = VALUE; break
    switch (step.op) {
        EACH(ADD, a[i] + b[i]);
        EACH(SUB, a[i] - b[i]);
        EACH(MUL, a[i] * b[i]);
        EACH(DIV, a[i] / b[i]);
        EACH(LESS, a[i] < b[i] ? splat(1) : Doubles{});
        EACH(EQUAL, a[i] == b[i] ? splat(1) : Doubles{});
        EACH(LEAST, lesser(b[i], a[i]));
        EACH(MOST, greater(b[i], a[i]));
        EACH(SELECT, a[i] != 0 ? b[i] : c[i]);
        EACH(ABS, magnitude(a[i]));
        EACH(ROUND, round_even(a[i]));
        EACH(ROOT, root(a[i]));
        EACH(EXPONENT, Doubles(exponent(a[i]) + Longs(splat(0x1.8p52))) - 0x1.8p52);
        EACH(TWO_TO, Doubles(Bits(a[i] + (0x1p52 + 1023)) << 52));
    }
#undef EACH
}

INLINE void read(const Operand& x, Index columns, Index first, Index count, double* to) {
    for (Index row = first / columns, column = first % columns; count; row++, column = 0) {
        const float* from = reinterpret_cast<const float*>(x.address) + row * x.row_stride + column * x.column_stride;
        const Index run = lesser(count, columns - column);
        Index i = 0;
        for (; x.column_stride <= 1 && i + LANES <= run; i += LANES) {
            const Doubles v = x.column_stride ? load(from + i) : splat(*from);
            memcpy(to + i, &v, sizeof v);
        }
        for (; i < run; i++) to[i] = from[i * x.column_stride];
        to += run, count -= run;
    }
}

void evaluate(const Formula& f, Index first, Index last, double* scratch) {
    Doubles* registers = reinterpret_cast<Doubles*>(scratch);
    for (Index i = 0; i < f.constants * SPAN; i++) registers[i] = splat(f.numbers[i / SPAN]);
    for (; first < last; first += REGISTER) {
        const Index count = lesser(REGISTER, last - first);
        const Operand* x = f.operands;
        for (; x < f.operands + f.inputs; x++) read(*x, f.columns, first, count, scratch + x->slot * REGISTER);
        for (Index i = 0; i < f.instructions; i++) execute(f.code[i], f.numbers, registers);
        for (; x < f.operands + f.inputs + f.outputs; x++)
            for (Index i = 0; i < count; i += LANES)
                store(reinterpret_cast<float*>(x->address) + first + i, registers[x->slot * SPAN + i / LANES], count - i);
    }
}
