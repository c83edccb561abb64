// What the general arithmetic asks of an instruction set. Only ../kernels.h includes it.

namespace samebits::general {

// Entry i of vector v is data[v * across + i * along].
struct Vectors {
    const float* data;
    Index count, across, along;

    Vectors part(Index first, Index most) const {
        return {data + first * across, count - first < most ? count - first : most, across, along};
    }
};

// Term i is a[i * a_along] * b[i * b_along].
struct Factors {
    const float *a, *b;
    Index a_along, b_along, length;
};

double exact_sum(const Factors&);  // of finite ones, correctly rounded

// `Op` in general/formulas.py.
enum Operation : int64_t {
    ADD, SUB, MUL, DIV, LESS, EQUAL, LEAST, MOST, LARGER, SELECT,
    ABS, ROUND, ROOT, EXPONENT, TWO_TO, WIDEN, NARROW, POLY,
    SINGLE = 32
};

struct Bytecode {
    int64_t op, result, a, b, c;  // registers; POLY's b and c are its first term and how many there are
};

constexpr int AXES = 4;

struct Operand {
    int64_t address, slot, strides[AXES];  // of float32; `slot` is its register. A result is contiguous.
};

struct Formula {
    const Bytecode* code;
    const double* numbers;  // the first `constants` fill the first registers, and the rest are polynomials' terms
    const Operand* operands;
    Index instructions, constants, inputs, outputs, sizes[AXES];
};

constexpr Index PANEL_LENGTH = 192, PANEL_COLUMNS = 144;  // of a product's block of columns
constexpr Index PANEL_HEADER = 2, FEW_ROWS = 4, SUMS_AT_ONCE = 1024;
constexpr Index panel_depth(Index length) { return PANEL_HEADER + round_up(length, 3); }
constexpr Index REGISTER = 256;  // elements, so that all of a formula's registers stay in the first cache

struct Kernels {
    Index tile_rows, tile_columns;

    // y[r * stride + c] = rows[r] · columns[c]. Scratch holds the rows, a block of columns, and their sums;
    // or for a few rows, what `total`'s does and one of them.
    void (*product)(Vectors rows, Vectors columns, Index length, float* y, Index stride, double* scratch);
    // The vectors, or else their entries, are adjacent. Scratch holds 2 * SUMS_AT_ONCE.
    void (*total)(Vectors x, Index length, bool squared, float* y, double* scratch);
    void (*evaluate)(const Formula&, Index first, Index last, double* registers);
};

}  // namespace samebits::general
