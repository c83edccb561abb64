// Checks the general arithmetic's instructions, and cuts each into tasks for the threads.
#include <algorithm>

#include "../step.h"

namespace samebits::general {
namespace {

constexpr Index ROW_BLOCK = 1 << 21;  // doubles of packed rows; each block of them packs the columns again
constexpr Index TASK = 1 << 15;       // elements that are worth waking a thread for
constexpr Index MAX_SIZE = Index(1) << 40, MAX_LENGTH = 1 << 22, MAX_REGISTERS = 1 << 12;

// Float32 with these sizes and strides.
float* strided(const Buffer& buffer, std::initializer_list<std::pair<Index, Index>> axes) {
    __int128 last = 0;
    for (auto [size, stride] : axes) require(stride >= 0, "stride"), last += __int128(size - 1) * stride;
    require(last < MAX_SIZE, "stride");
    return Operands::elements<float>(buffer, 1, Index(last) + 1, "operand");
}

template <class Run> void share(int threads, Index tasks, Index doubles, Run run) {
    with_team(tasks > 1 ? threads : 1, {doubles * Index(sizeof(double)), 0}, [&](Team& team, char* own, char*) {
        team.share(tasks, [&](Index task) { run(task, reinterpret_cast<double*>(own)); });
    });
}

struct Stack {
    Vectors first;
    Index stride;

    Vectors at(Index i) const { return {first.data + i * stride, first.count, first.across, first.along}; }
};

// Sizes: the batch and the length, and then for each side its count of vectors and its three strides.
void product(const Operands& in, const Kernels& k, int threads) {
    const Index batch = in.size(0, MAX_SIZE, "batch"), length = in.size(1, MAX_LENGTH, "width");
    auto side = [&](int i) {
        const Index count = in.size(2 + 4 * i, INT32_MAX, "count");
        const int64_t* by = in.instruction.sizes + 3 + 4 * i;
        const float* data = strided(in.buffer(i, "operand"), {{batch, by[0]}, {count, by[1]}, {length, by[2]}});
        return Stack{{data, count, by[1], by[2]}, by[0]};
    };
    const Stack a = side(0), b = side(1);
    const Index rows = a.first.count, columns = b.first.count;
    float* y = in.array<float>(2, batch, rows * columns, "result");

    Index row_parts = ceil_div(rows, std::clamp<Index>(ROW_BLOCK / length, 128, 512)), column_parts = 1;
    // Cutting one side packs the other again, so cut the longer one.
    while (batch * row_parts * column_parts < 4 * threads && batch * row_parts * column_parts % threads &&
           batch * rows * columns * length > 16 * TASK)
        (rows / row_parts > columns / column_parts ? row_parts : column_parts)++;
    const Index height = round_up(ceil_div(rows, row_parts), k.tile_rows), down = ceil_div(rows, height);
    const Index width = round_up(ceil_div(columns, column_parts), k.tile_columns), over = ceil_div(columns, width);
    const Index block = (height > k.tile_rows ? PANELS : 1) * k.tile_columns;
    share(threads, batch * down * over, (height + block) * length + height * block, [&](Index task, double* scratch) {
        const Index i = task / over / down, row = task / over % down * height, column = task % over * width;
        float* corner = y + (i * rows + row) * columns + column;
        k.product(a.at(i).part(row, height), b.at(i).part(column, width), length, corner, columns, scratch);
    });
}

// Sizes: x's [outer, length, inner], and whether the terms are squared.
void total(const Operands& in, const Kernels& k, int threads) {
    const Index outer = in.size(0, MAX_SIZE, "size"), length = in.size(1, MAX_SIZE, "size");
    const Index inner = in.size(2, MAX_SIZE / length, "size");
    const float* x = in.array<float>(0, outer, length * inner, "operand");
    float* y = in.array<float>(1, outer, inner, "result");
    const Stack all = inner == 1 ? Stack{{x, outer, length, 1}, 0} : Stack{{x, inner, 1, inner}, length * inner};
    const Index step = ceil_div(TASK, 16 * length) * 16, parts = ceil_div(all.first.count, step);
    share(threads, (inner == 1 ? 1 : outer) * parts, 0, [&](Index task, double*) {
        const Index i = task / parts, first = task % parts * step;
        k.total(all.at(i).part(first, step), length, in.instruction.sizes[3], y + i * inner + first);
    });
}

// Operands: the code, its numbers, and a table of `Operand`s in which a buffer's number stands for each address.
void evaluate(const Operands& in, const Kernels& k, int threads) {
    Formula f;
    const Index rows = in.size(0, MAX_SIZE, "size"), registers = in.size(2, MAX_REGISTERS, "formula");
    f.columns = in.size(1, MAX_SIZE / rows, "size"), f.constants = in.size(3, registers, "formula", 0);
    f.inputs = in.size(4, registers, "formula"), f.outputs = in.size(5, registers, "formula");
    f.instructions = in.buffer(0, "formula").bytes / sizeof(Bytecode);
    f.code = f.instructions ? in.array<Bytecode>(0, 1, f.instructions, "formula") : nullptr;
    const Index numbers = in.buffer(1, "formula").bytes / sizeof(double);
    f.numbers = numbers || f.constants ? in.array<double>(1, 1, std::max(f.constants, numbers), "formula") : nullptr;
    auto is_register = [&](Index i) { return i >= 0 && i < registers; };
    for (const Bytecode* x = f.code; x < f.code + f.instructions; x++) {
        const bool has_terms = x->b >= 0 && x->c > 0 && x->b <= numbers - x->c;
        require(is_register(x->result) && is_register(x->a), "formula");
        require(x->op == POLY ? has_terms : is_register(x->b) && is_register(x->c), "formula");
    }
    const Operand* table = in.array<Operand>(2, 1, f.inputs + f.outputs, "formula");
    std::vector<Operand> operands(table, table + f.inputs + f.outputs);
    for (Operand& x : operands) {
        require(is_register(x.slot), "formula");
        if (&x >= &operands[f.inputs]) x.row_stride = f.columns, x.column_stride = 1;
        const Buffer& buffer = in.numbered(x.address, "operand");
        x.address = int64_t(strided(buffer, {{rows, x.row_stride}, {f.columns, x.column_stride}}));
    }
    f.operands = operands.data();
    const Index count = rows * f.columns;
    share(threads, ceil_div(count, TASK), registers * REGISTER, [&](Index task, double* scratch) {
        k.evaluate(f, task * TASK, std::min(count, (task + 1) * TASK), scratch);
    });
}

}  // namespace

void run(const Operands& in, const Kernels& kernels, int threads) {
    (in.instruction.op == PRODUCT ? product : in.instruction.op == TOTAL ? total : evaluate)(in, kernels, threads);
}

}  // namespace samebits::general
