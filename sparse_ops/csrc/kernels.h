// What the driver asks of an instruction set. Each file in isa/ fills one `Kernels` from the kernel_*.h templates.
// The driver has checked every size, and owns all threads and memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

namespace samebits {

using Index = int64_t;

constexpr Index BLOCK = 256;     // columns that share one norm bound
constexpr Index STRETCH = 512;   // columns whose sum fits int32
constexpr Index WORD = 64;       // columns to a mask word; rows of masks and activations are padded to it
constexpr Index GROUP = 16;      // columns that share an 8-bit matrix's multiplier
constexpr Index PAGE = 32;       // slots of the cache that are stored, and given to a sequence, together
constexpr Index MAX_HEAD_DIM = 256, MAX_EXPERTS = 1024;
constexpr Index QUERY_TILE = 4;  // query rows that share one pass over the cache

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace samebits

#include "general/kernels.h"

namespace samebits {

// The `TAG` of each class in formats/.
enum Format : int64_t { DENSE_16, SPARSE_16, DENSE_8, SPARSE_8, INT_8, CODED, GROUPED, SPARSE_FP8, FORMAT_COUNT };

// What a GROUPED matrix has beside its codes. Two words of elements can be read after the terms and the blocks.
struct Groups {
    Index parts;  // 2 with offsets
    Index count, block_count;
    int shift;              // a group has GROUP << shift columns
    const void* terms;      // [rows][parts][count]: int8 if there are blocks, or else int16
    const int16_t* blocks;  // [rows][parts][block_count], or null
    const int16_t* levels;  // null if they are evenly spaced
    const int32_t* order;   // null if the columns are in the input's order
};

// Row-major weights, as the checkpoint stores them. A word of elements can be read before the first value, and a
// padded row and a word after the last, so no mask, however damaged, takes a kernel out of bounds.
struct Matrix {
    Format format;
    Index rows, columns, words, bits;
    Index count;  // elements in `values`
    const float* scales;
    const void* values;
    const uint8_t* mask;         // if sparse: [rows][words * 8]
    const int64_t* row_offsets;  // if sparse: [rows + 1]
    const uint8_t* multipliers;  // if narrow: [rows][padded columns / GROUP]
    const uint16_t* column_scales;  // under the byte rule: bfloat16
    const uint8_t* tables;          // if coded: [rows][words]
    const int8_t* levels;           // if coded: [256][WORD]
    const int16_t* gains;           // if sparse FP8, whose levels are in `groups`: [rows]
    Groups groups;

    constexpr bool sparse() const { return format == SPARSE_16 || format == SPARSE_8 || format == SPARSE_FP8; }
    constexpr bool narrow() const { return format == DENSE_8 || format == SPARSE_8; }
    constexpr bool byte_rule() const { return format == INT_8 || format == CODED; }
    constexpr bool in_words() const { return byte_rule() || format == GROUPED; }  // of 8 * bits bytes each
    constexpr Index value_bytes() const { return bits == 16 ? 2 : 1; }
};

// Which kernel runs, and so how the activations are held.
enum class Layout {
    ROWS,     // no tile: as `pack_rows` leaves them
    PAIRS,    // for dense weights: [column / 2][token][2], with each vector `paired`
    COLUMNS,  // for sparse weights: [column][token]; two columns are zipped on use
    PANELS,   // under the byte rule, where the weights are laid out instead
};

struct Product {
    Matrix matrix;
    const float* bias;  // may be null
    Index tokens;
    Layout layout;
    const int16_t* x;
    const float* token_scales;
    float* y;  // [token][rows]
    const void* slot_sums = nullptr;  // if grouped, by rows: [token][stretch][TERMS_BYTES]
};

struct ByteToken {
    float scale;
    int32_t offset;  // what a bias on the weights adds to each of its sums
};

// One more line, so that the tokens of a pass do not share one set of the cache.
constexpr Index byte_pitch(const Matrix& m) { return (m.words + 1) * WORD; }

struct ByteProduct {
    Matrix matrix;
    const float* bias;  // may be null
    Index count;
    const int8_t* x;  // [count][byte_pitch]
    const ByteToken* tokens;
    float* y;
};

// One head of one sequence. Neighbours along the summed axis share 32 bits, as int16 multiply-add wants.
struct Head {
    Index dim, padded_dim;  // padded to 16
    int16_t* keys;          // [page][padded_dim / 2][PAGE][2]
    int16_t* values;        // [slot / 2][padded_dim][2]
    float *key_scales, *value_scales;
    const int64_t* pages;

    constexpr Index slot(size_t key) const { return pages[key / PAGE] * PAGE + key % PAGE; }
};

struct Queries {
    Index count;
    const float* q[QUERY_TILE];
    float* y[QUERY_TILE];
    Index end[QUERY_TILE];      // a query sees the keys before this one; ascending
    int32_t after[QUERY_TILE];  // and whose rank is above this
    const int32_t* ranks;       // real tokens count from 1, and padding has 0 or less; padded to PAGE
    float sinks[QUERY_TILE];    // -infinity for none
    const float* cap;           // may be null
};

struct Kernels {
    const char* name;
    Index tile_tokens;      // a tile is [padded columns] by this many tokens
    float tile_overhead;    // tiles beat rows from tile_overhead + tile_slope * density tokens up
    float tile_slope;
    Index grouped_tile_tokens;  // or from here up, where each pass over the rows must decode them

    float (*quantise)(const float* x, Index n, int16_t* q);  // fills q to a multiple of WORD; returns the scale
    void (*pack_rows)(const float* x, Index tokens, const Matrix&, int16_t* q, float* scales, void* slot_sums);
    void (*row_product)(const Product&, Index first_row, Index last_row, void* scratch);
    // Quantises up to tile_tokens vectors into a tile. Scratch: 32 padded rows of int16.
    void (*pack_tile)(const float* x, Index tokens, const Matrix&, Layout, int16_t* tile, float* scales, void* scratch);
    void (*tile_product)(const Product&, Index first_row, Index last_row, void* scratch);
    void (*grouped_row)(const Matrix&, Index row, float* y);
    float (*largest_block)(const Matrix&, Index row);  // of a GROUPED row's squared norms

    Index panel_rows, panel_tokens;  // panels beat rows from panel_tokens up
    ByteToken (*quantise_bytes)(const float* x, const Matrix&, int8_t* q, void* scratch);
    void (*byte_rows)(const ByteProduct&, Index first_row, Index last_row);
    void (*byte_panel)(const ByteProduct&, Index first_row, void* scratch);  // for at most TILE_TOKENS
    void (*restore_row)(const Matrix&, Index row, float* y);

    void (*attend)(const Head&, const Queries&, void* scratch);

    void (*rms_norm)(const float* x, Index n, const float* weight, float eps, float* y);
    void (*rotate)(const float* x, Index n, const float* cos_sin, Index turned, Index head_dim, float* y);
    void (*gate)(const float* x, const float* up, Index n, const float* curve, float* y);  // which may be null
    void (*add)(const float* a, const float* b, Index n, float* y);
    void (*scale)(const float* x, Index n, float factor, float* y);
    void (*cap)(const float* x, Index n, float limit, float* y);
    void (*route)(const float* logits, Index experts, Index chosen, Index among, float* routes);
    void (*mix)(const float* x, Index n, const float* shares, Index chosen, float* y);  // n is y's

    general::Kernels general;
};

constexpr int ROW_GROUP = 4;        // rows that share one pass over the activations
constexpr Index TERMS_BYTES = 128;
// Of a row's terms, or of a token's sums. `row_product` takes ROW_GROUP of them as scratch.
constexpr Index terms_bytes(const Matrix& m) { return m.format == GROUPED ? ceil_div(m.columns, STRETCH) * TERMS_BYTES : 0; }
constexpr Index TILE_ROWS = 96;     // the most rows in one call of tile_product
constexpr Index TILE_TOKENS = 256;  // and the most tokens
constexpr Index ROW_BUFFER = STRETCH + WORD + 32;
constexpr Index TILE_SCRATCH = TILE_ROWS * (TILE_TOKENS * 8 + ROW_BUFFER * 4);
constexpr Index PANEL_DEPTH = 2048;  // the most columns that are unpacked at once
constexpr Index PANEL_SCRATCH = 64 * (PANEL_DEPTH + 4 * TILE_TOKENS);
constexpr Index attend_scratch(Index keys) { return QUERY_TILE * round_up(keys, PAGE) * 8; }

// Each is null where this build or this processor lacks the instruction set.
const Kernels* avx512_kernels();
const Kernels* avx512_vnni_kernels();
const Kernels* avx_vnni_kernels();
const Kernels* avx2_kernels();
const Kernels* neon_dot_kernels();
const Kernels* neon_kernels();
const Kernels* portable_kernels();

}  // namespace samebits
