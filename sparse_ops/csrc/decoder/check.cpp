// Instruction to Step.
#include "../step.h"

namespace samebits {
namespace {

constexpr Index MAX_WIDTH = 1 << 17, MAX_ROWS = 1 << 24, MAX_KEYS = 1 << 20;

Groups check_groups(const Operands& in, const Matrix& m) {
    Groups g{};
    const Index size = in.size(4, STRETCH, "size of a group", GROUP), width = m.words * WORD;
    require(!(size & (size - 1)) && m.bits != 7, "size of a group, or of a code");
    g.shift = __builtin_ctzll(size / GROUP);
    g.parts = in.size(5, 2, "number of terms");
    g.count = ceil_div(width, size);
    g.block_count = in.size(6, ceil_div(width, BLOCK), "number of blocks", 0);
    require(!g.block_count || g.block_count == ceil_div(width, BLOCK), "number of blocks");
    const Index terms = m.rows * g.parts * g.count + 3 * WORD;
    if (g.block_count) {
        g.terms = in.array<int8_t>(5, 1, terms, "groups") + WORD;
        g.blocks = in.array<int16_t>(6, 1, m.rows * g.parts * g.block_count + 3 * WORD, "blocks") + WORD;
    } else {
        g.terms = in.array<int16_t>(5, 1, terms, "groups") + WORD;
    }
    require(!in.has(7) || (m.bits % 4 == 0 && g.parts == 1), "levels");
    if (in.has(7)) g.levels = in.array<int16_t>(7, 1, 4 * m.bits, "levels");
    if (in.has(8)) g.order = in.array<int32_t>(8, 1, m.columns, "order");
    return g;
}

// Operands 3 and 4 are the scales and the values. A format's other tensors follow, in the order of its `OPERANDS`.
Matrix check_matrix(const Operands& in) {
    Matrix m{};
    m.rows = in.size(0, MAX_ROWS, "row count");
    m.columns = in.size(1, MAX_WIDTH, "width");
    m.format = Format(in.size(2, FORMAT_COUNT - 1, "format", 0));
    m.words = ceil_div(m.columns, WORD);
    m.scales = in.array<float>(3, 1, m.rows, "row scales");
    if (m.format == CODED || m.format == GROUPED) m.bits = in.size(3, m.format == CODED ? 6 : 8, "width of a code", 2);
    else m.bits = m.format == DENSE_16 || m.format == SPARSE_16 ? 16 : 8;
    if (m.bits == 16) m.values = in.array<int16_t>(4, 1, WORD, "values") + WORD;
    else m.values = in.array<int8_t>(4, 1, WORD, "values") + WORD;
    m.count = in.buffer(4, "values").bytes / m.value_bytes() - (m.words + 2) * WORD;
    require(m.sparse() ? m.count >= 0 : m.count == m.rows * (m.in_words() ? m.words * 8 * m.bits : m.columns), "values");
    if (m.format == GROUPED) m.groups = check_groups(in, m);
    int next = 5;
    if (m.byte_rule()) m.column_scales = in.array<uint16_t>(next++, 1, m.columns, "column scales");
    if (m.format == CODED) {
        m.tables = in.array<uint8_t>(next++, 1, m.rows * m.words, "tables");
        m.levels = in.array<int8_t>(next, 1, 256 * WORD, "levels");
    }
    if (m.narrow()) m.multipliers = in.array<uint8_t>(next++, 1, m.rows * m.words * (WORD / GROUP), "multipliers");
    if (m.format == SPARSE_FP8) {
        m.gains = in.array<int16_t>(next++, 1, m.rows, "gains");
        m.groups.levels = in.array<int16_t>(next++, 1, 32, "levels");
    }
    if (m.sparse()) {
        m.mask = in.array<uint8_t>(next++, 1, m.rows * m.words * 8, "mask");
        m.row_offsets = in.array<int64_t>(next, 1, m.rows + 1, "row offsets");
    }
    return m;
}

void check_cache(Step& s, const Operands& in, const Shape& shape) {
    s.head_dim = in.size(0, MAX_HEAD_DIM, "head size");
    s.kv_heads = in.size(1, MAX_WIDTH / s.head_dim, "number of key heads");
    require(shape.capacity > 0 && shape.capacity % PAGE == 0 && shape.capacity <= INT32_MAX, "cache capacity");
    const Index layer = in.size(2, MAX_ROWS, "layer", 0), padded = round_up(s.head_dim, 16);
    const Index scales = s.kv_heads * 2 * shape.capacity;
    s.cache = in.array<int16_t>(2, layer + 1, scales * padded, "cache") + layer * scales * padded;
    s.cache_scales = in.array<float>(3, layer + 1, scales, "cache scales") + layer * scales;

    require(shape.sequences > 0 && shape.sequences <= shape.tokens, "batch");
    require(shape.held > 0 && shape.held <= shape.keys && shape.keys <= MAX_KEYS, "batch");
    s.table_width = sizeof(Sequence) / sizeof(int64_t) + ceil_div(shape.held, PAGE);
    const Index group = in.size(3, MAX_ROWS, "group of layers", 0), entries = shape.sequences * s.table_width;
    s.table = in.array<int64_t>(4, group + 1, entries, "table of sequences") + group * entries;
    Index tokens = 0;
    for (Index i = 0; i < shape.sequences; i++) {
        const Sequence& one = s.sequence(i);
        require(one.first == tokens && one.count > 0 && one.count <= one.length && one.length <= shape.held, "sequence");
        require(one.skipped >= 0 && one.skipped <= shape.keys - one.length, "sequence");
        for (Index page = 0; page < ceil_div(one.length, PAGE); page++)
            require(one.pages()[page] >= 0 && one.pages()[page] < shape.capacity / PAGE, "page");
        tokens += one.count;
    }
    require(tokens == shape.tokens, "token count");
}

}  // namespace

Step check(const Operands& in, const Shape& shape) {
    const Instruction& instruction = in.instruction;
    const Index tokens = shape.tokens;
    require(instruction.op >= 0 && instruction.op < PRODUCT, "operation");
    require(tokens > 0 && tokens <= INT32_MAX, "token count");
    auto activations = [&](int i, Index width) { return in.array<float>(i, 1, tokens * width, "activations"); };
    Step s{};
    s.op = Op(instruction.op);
    s.starts_stage = instruction.starts_stage;

    switch (s.op) {
    case EMBED:
        s.matrix = check_matrix(in);
        require(!s.matrix.sparse() && !s.matrix.groups.order, "embedding: it must be dense, and in order");
        s.ids = in.array<int64_t>(0, 1, tokens, "token ids");
        for (Index t = 0; t < tokens; t++) require(s.ids[t] >= 0 && s.ids[t] < s.matrix.rows, "token id");
        s.y = activations(1, s.matrix.columns);
        break;
    case MEASURE:
        s.matrix = check_matrix(in);
        require(s.matrix.format == GROUPED, "format");
        s.ids = in.array<int64_t>(0, 1, tokens, "rows");
        s.y = activations(1, 1);
        break;
    case LINEAR:
        s.matrix = check_matrix(in);
        s.x = activations(0, s.matrix.columns);
        s.y = activations(1, s.matrix.rows);
        if (in.has(2)) s.other = in.array<float>(2, 1, s.matrix.rows, "bias");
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
        s.heads = in.size(4, MAX_WIDTH / s.head_dim, "number of heads");
        require(s.heads % s.kv_heads == 0, "number of heads");
        s.x = activations(0, s.heads * s.head_dim);
        s.y = activations(1, s.heads * s.head_dim);
        if (in.has(5)) s.mask = in.array<int64_t>(5, shape.sequences, shape.keys, "attention mask");
        s.window = in.size(5, MAX_KEYS, "window", 0);
        if (in.has(6)) s.cap = in.array<float>(6, 1, 1, "cap");
        if (in.has(7)) s.sinks = in.array<float>(7, 1, s.heads, "sinks");
        break;
    case INDEXED:
        s.matrix = check_matrix(in);
        s.experts = in.size(7, MAX_EXPERTS, "number of experts");
        s.chosen = in.size(8, MAX_EXPERTS, "number of chosen experts");
        s.width = in.size(9, MAX_ROWS, "width");
        require(s.matrix.rows % s.experts == 0 && tokens * s.chosen <= INT32_MAX, "number of experts");
        require(s.width == s.matrix.columns || s.width == s.chosen * s.matrix.columns, "width");
        s.x = activations(0, s.width);
        s.y = activations(1, s.chosen * (s.matrix.rows / s.experts));
        if (in.has(2)) s.other = in.array<float>(2, 1, s.matrix.rows, "bias");
        s.routes = activations(9, 2 * s.chosen);
        break;
    case ROUTE:
        s.width = in.size(0, MAX_EXPERTS, "number of experts");
        s.chosen = in.size(1, s.width, "number of chosen experts");
        s.among = in.size(2, s.width, "number of shares");
        require(s.among == s.chosen || s.among == s.width, "number of shares");
        s.x = activations(0, s.width);
        s.y = activations(1, 2 * s.chosen);
        break;
    case MIX:
        s.width = in.size(0, MAX_ROWS, "width");
        s.chosen = in.size(1, MAX_EXPERTS, "number of chosen experts");
        require(s.width % s.chosen == 0, "width");
        s.x = activations(0, s.width);
        s.y = activations(1, s.width / s.chosen);
        s.routes = activations(2, 2 * s.chosen);
        break;
    case COLUMNS:
        s.width = in.size(0, MAX_ROWS, "width");
        s.first = in.size(1, s.width, "first column", 0);
        s.count = in.size(2, s.width - s.first, "number of columns");
        s.x = activations(0, s.width);
        s.y = activations(1, s.count);
        break;
    default:
        s.width = in.size(0, s.op == RMS_NORM ? MAX_WIDTH : MAX_ROWS, "width");
        s.x = activations(0, s.width);
        s.y = activations(1, s.width);
        if (s.op == RMS_NORM) {
            s.head_dim = in.size(1, s.width, "norm width");
            require(s.width % s.head_dim == 0, "norm width");
            s.other = in.array<float>(2, 1, s.head_dim, "norm weight");
            s.constant = *in.array<float>(3, 1, 1, "epsilon");
        } else if (s.op == ROTATE) {
            s.head_dim = in.size(2, MAX_HEAD_DIM, "head size");
            s.count = in.size(1, s.head_dim, "head size");
            require(s.count % 2 == 0 && s.width % s.head_dim == 0, "head size");
            s.other = activations(2, s.count);
        } else if (s.op == SCALE || s.op == CAP) {
            s.constant = *in.array<float>(2, 1, 1, "factor or limit");
        } else {
            s.other = activations(2, s.width);
            if (s.op == GATE && in.has(3)) s.curve = in.array<float>(3, 1, 4, "curve");
        }
    }
    return s;
}

}  // namespace samebits
