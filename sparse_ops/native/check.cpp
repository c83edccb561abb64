// Instruction to Step. No kernel sees a pointer that has not been through here.
#include <stdexcept>
#include <string>

#include "step.h"

namespace samebits {
namespace {

constexpr Index MAX_WIDTH = 1 << 17, MAX_ROWS = 1 << 24, MAX_KEYS = 1 << 20;

void require(bool ok, const char* what) {
    if (!ok) throw std::invalid_argument(std::string("native core: bad ") + what);
}

struct Operands {
    const Instruction& instruction;
    const Buffer* buffers;
    Index buffer_count;

    Index size(int i, Index most, const char* what) const {
        require(instruction.sizes[i] > 0 && instruction.sizes[i] <= most, what);
        return instruction.sizes[i];
    }

    bool has(int i) const { return instruction.operands[i] >= 0; }

    const Buffer& buffer(int i, const char* what) const {
        require(has(i) && instruction.operands[i] < buffer_count, what);
        return buffers[instruction.operands[i]];
    }

    // At least `outer * inner` elements; dividing cannot overflow.
    template <class T> T* array(int i, Index outer, Index inner, const char* what) const {
        const Buffer& b = buffer(i, what);
        require(b.address && b.address % alignof(T) == 0 && b.bytes / Index(sizeof(T)) >= inner, what);
        require(outer == 1 || b.bytes / Index(sizeof(T)) / inner >= outer, what);
        return reinterpret_cast<T*>(b.address);
    }
};

Matrix check_matrix(const Operands& in) {
    Matrix m{};
    m.rows = in.size(0, MAX_ROWS, "row count");
    m.columns = in.size(1, MAX_WIDTH, "width");
    m.words = ceil_div(m.columns, WORD);
    const bool sparse = in.has(4), narrow = in.has(6);
    if (narrow) m.values = in.array<int8_t>(2, 1, WORD, "values") + WORD;
    else m.values = in.array<int16_t>(2, 1, WORD, "values") + WORD;
    m.count = in.buffer(2, "values").bytes / (narrow ? 1 : 2) - (m.words + 2) * WORD;
    require(sparse ? m.count >= 0 : m.count == m.rows * m.columns, "values");
    m.scales = in.array<float>(3, 1, m.rows, "row scales");
    if (sparse) {
        m.mask = in.array<uint8_t>(4, 1, m.rows * m.words * 8, "mask");
        m.row_offsets = in.array<int64_t>(5, 1, m.rows + 1, "row offsets");
    }
    if (narrow) m.multipliers = in.array<uint8_t>(6, 1, m.rows * m.words * (WORD / GROUP), "multipliers");
    return m;
}

void check_cache(Step& s, const Operands& in, const Shape& shape) {
    s.head_dim = in.size(0, MAX_HEAD_DIM, "head size");
    s.kv_heads = in.size(1, MAX_WIDTH / s.head_dim, "number of key heads");
    require(shape.capacity % KEY_BLOCK == 0 && shape.capacity <= MAX_KEYS, "cache capacity");
    require(shape.past >= 0 && shape.past <= shape.capacity - shape.length, "cache length");
    const Index layer = in.instruction.sizes[2], padded = round_up(s.head_dim, 16);
    require(layer >= 0 && layer < MAX_ROWS, "layer");
    const Index scales = s.kv_heads * 2 * shape.capacity, sequences = (layer + 1) * shape.batch;
    s.cache = in.array<int16_t>(2, sequences, scales * padded, "cache") + layer * shape.batch * scales * padded;
    s.cache_scales = in.array<float>(3, sequences, scales, "cache scales") + layer * shape.batch * scales;
}

}  // namespace

Step check(const Instruction& instruction, const Buffer* buffers, Index buffer_count, const Shape& shape) {
    require(instruction.op >= 0 && instruction.op < OP_COUNT, "operation");
    require(shape.batch > 0 && shape.length > 0 && shape.batch <= INT32_MAX / shape.length, "token count");
    const Operands in{instruction, buffers, buffer_count};
    const Index tokens = shape.batch * shape.length;
    auto activations = [&](int i, Index width) { return in.array<float>(i, 1, tokens * width, "activations"); };
    Step s{};
    s.op = Op(instruction.op);
    s.starts_stage = instruction.starts_stage;

    switch (s.op) {
    case EMBED:
        s.matrix = check_matrix(in);
        require(!s.matrix.mask, "embedding: it must be dense");
        s.ids = in.array<int64_t>(0, 1, tokens, "token ids");
        for (Index t = 0; t < tokens; t++) require(s.ids[t] >= 0 && s.ids[t] < s.matrix.rows, "token id");
        s.y = activations(1, s.matrix.columns);
        break;
    case LINEAR:
        s.matrix = check_matrix(in);
        s.x = activations(0, s.matrix.columns);
        s.y = activations(1, s.matrix.rows);
        if (in.has(7)) s.other = in.array<float>(7, 1, s.matrix.rows, "bias");
        break;
    case ROTARY:
        s.head_dim = in.size(0, MAX_HEAD_DIM, "head size");
        require(s.head_dim % 2 == 0, "head size");
        s.ids = in.array<int64_t>(0, 1, tokens, "positions");
        s.y = activations(1, s.head_dim);
        s.other = in.array<float>(2, 1, s.head_dim / 2, "frequencies");
        s.constant = *in.array<float>(3, 1, 1, "amplitude");
        break;
    case STORE:
        check_cache(s, in, shape);
        s.x = activations(0, s.kv_heads * s.head_dim);
        s.other = activations(1, s.kv_heads * s.head_dim);
        break;
    case ATTEND:
        check_cache(s, in, shape);
        s.heads = in.size(3, MAX_WIDTH / s.head_dim, "number of heads");
        require(s.heads % s.kv_heads == 0, "number of heads");
        s.x = activations(0, s.heads * s.head_dim);
        s.y = activations(1, s.heads * s.head_dim);
        s.mask = in.array<int64_t>(4, shape.batch, shape.past + shape.length, "attention mask");
        break;
    default:
        s.width = in.size(0, MAX_WIDTH, "width");
        s.x = activations(0, s.width);
        s.y = activations(1, s.width);
        if (s.op == RMS_NORM) {
            s.head_dim = in.size(1, s.width, "norm width");
            require(s.width % s.head_dim == 0, "norm width");
            s.other = in.array<float>(2, 1, s.head_dim, "norm weight");
            s.constant = *in.array<float>(3, 1, 1, "epsilon");
        } else if (s.op == ROTATE) {
            s.head_dim = in.size(1, MAX_HEAD_DIM, "head size");
            require(s.head_dim % 2 == 0 && s.width % s.head_dim == 0, "head size");
            s.other = activations(2, s.head_dim);
        } else {
            s.other = activations(2, s.width);
        }
    }
    return s;
}

}  // namespace samebits
