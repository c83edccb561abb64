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

// `Op` in general/formulas.py.
enum Operation : int64_t {
    ADD, SUB, MUL, DIV, LESS, EQUAL, LEAST, MOST, SELECT, ABS, ROUND, ROOT, EXPONENT, TWO_TO, POLY
};

struct Bytecode {
    int64_t op, result, a, b, c;  // registers; POLY's b and c are its first term and how many there are
};

struct Operand {
    int64_t address, row_stride, column_stride, slot;  // of float32 [rows][columns]; `slot` is its register
};

struct Formula {
    const Bytecode* code;
    const double* numbers;  // the first `constants` fill the first registers, and the rest are polynomials' terms
    const Operand* operands;
    Index instructions, constants, inputs, outputs, columns;
};

constexpr Index PANEL_LENGTH = 384, PANELS = 6;  // a product's block of columns: so long, and so many tiles wide
constexpr Index REGISTER = 128;  // doubles, so that all of a formula's registers stay in the first cache

struct Kernels {
    Index tile_rows, tile_columns;

    // y[r * stride + c] = rows[r] · columns[c]. Scratch holds the rows, a block of columns, and their sums.
    void (*product)(Vectors rows, Vectors columns, Index length, float* y, Index stride, double* scratch);
    // The vectors, or else their entries, are adjacent.
    void (*total)(Vectors x, Index length, bool squared, float* y);
    void (*evaluate)(const Formula&, Index first, Index last, double* registers);
};

}  // namespace samebits::general
