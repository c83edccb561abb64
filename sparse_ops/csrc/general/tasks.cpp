// Checks the general arithmetic's instructions, and cuts each into tasks for the threads.
#include <algorithm>

#include "../step.h"

namespace samebits::general {
namespace {

constexpr Index ROW_BLOCK = 1 << 20;  // doubles of packed rows; each block of them packs the columns again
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
    Index stride, inner = 1, inner_stride = 0;

    Vectors at(Index i) const {
        return {first.data + i / inner * stride + i % inner * inner_stride, first.count, first.across, first.along};
    }
};

// Sizes: [outer, inner, rows, length] of one side, and the other's columns. The first operand is both sides' strides.
void product(const Operands& in, const Kernels& k, int threads) {
    const Index outer = in.size(0, INT32_MAX, "batch"), inner = in.size(1, INT32_MAX, "batch"), batch = outer * inner;
    const Index length = in.size(3, MAX_LENGTH, "width");
    Index rows = in.size(2, INT32_MAX, "count"), columns = in.size(4, INT32_MAX, "count");
    const int64_t* by = in.array<int64_t>(0, 1, 8, "operand");
    auto side = [&](int i, Index count, Index across, Index along) {
        const Index outside = by[4 * i], inside = by[4 * i + 1];
        const Buffer& buffer = in.buffer(1 + i, "operand");
        const float* data = strided(buffer, {{outer, outside}, {inner, inside}, {count, across}, {length, along}});
        return Stack{{data, count, across, along}, outside, inner, inside};
    };
    Stack a = side(0, rows, by[2], by[3]), b = side(1, columns, by[7], by[6]);
    float* y = in.array<float>(3, batch, rows * columns, "result");
    if (columns == 1) std::swap(a, b), std::swap(rows, columns);

    const Index work = std::max(rows, k.tile_rows) * columns * length, wanted = work > 16 * TASK / batch ? threads : 1;
    Index row_parts = ceil_div(rows, std::clamp<Index>(ROW_BLOCK / length, 128, 512)), column_parts = 1;
    // Cutting one side packs the other again, so cut the longer one.
    while (batch * row_parts * column_parts < 4 * wanted && batch * row_parts * column_parts % wanted)
        (rows / row_parts > columns / column_parts ? row_parts : column_parts)++;
    const Index height = round_up(ceil_div(rows, row_parts), k.tile_rows), down = ceil_div(rows, height);
    const Index width = round_up(ceil_div(columns, column_parts), k.tile_columns), over = ceil_div(columns, width);
    const Index block = round_up(height > k.tile_rows ? PANEL_COLUMNS : 1, k.tile_columns);
    const Index doubles = (height + block) * panel_depth(length) + height * block + 2 * SUMS_AT_ONCE;
    share(wanted, batch * down * over, doubles, [&](Index task, double* scratch) {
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
    share(threads, (inner == 1 ? 1 : outer) * parts, 2 * SUMS_AT_ONCE, [&](Index task, double* scratch) {
        const Index i = task / parts, first = task % parts * step;
        k.total(all.at(i).part(first, step), length, in.instruction.sizes[3], y + i * inner + first, scratch);
    });
}

// Operands: the code, its numbers, and a table of `Operand`s in which a buffer's number stands for each address.
void evaluate(const Operands& in, const Kernels& k, int threads) {
    Formula f;
    Index count = 1;
    for (int i = 0; i < AXES; i++) count *= f.sizes[i] = in.size(i, MAX_SIZE / count, "size");
    const Index registers = in.size(AXES, MAX_REGISTERS, "formula");
    f.constants = in.size(AXES + 1, registers, "formula", 0);
    f.inputs = in.size(AXES + 2, registers, "formula"), f.outputs = in.size(AXES + 3, registers, "formula");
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
        const Buffer& buffer = in.numbered(x.address, "operand");
        auto axis = [&](int i) { return std::pair(f.sizes[i], Index(x.strides[i])); };
        const bool is_result = &x >= &operands[f.inputs];
        x.address = int64_t(is_result ? strided(buffer, {{count, 1}}) : strided(buffer, {axis(0), axis(1), axis(2), axis(3)}));
    }
    f.operands = operands.data();
    share(threads, ceil_div(count, TASK), registers * REGISTER, [&](Index task, double* scratch) {
        k.evaluate(f, task * TASK, std::min(count, (task + 1) * TASK), scratch);
    });
}

}  // namespace

void run(const Operands& in, const Kernels& kernels, int threads) {
    (in.instruction.op == PRODUCT ? product : in.instruction.op == TOTAL ? total : evaluate)(in, kernels, threads);
}

}  // namespace samebits::general
