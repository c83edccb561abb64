// The native core's one entry point: run a list of operations over the caller's buffers.
// It knows no architecture and keeps no state. assembler.py writes the same structures.
#pragma once

#include <vector>

#include "kernels.h"

namespace samebits {

enum Op : int64_t {
    EMBED, LINEAR, RMS_NORM, ROTARY, ROTATE, STORE, ATTEND, GATE, ADD, SCALE, CAP, COLUMNS, ROUTE, INDEXED, MIX, MEASURE,
    PRODUCT, TOTAL, EVALUATE,  // the general arithmetic's, each of which is a whole program
};

struct Instruction {
    int64_t op;
    int64_t starts_stage;  // the instructions of a stage do not depend on each other
    int64_t sizes[10];
    int64_t operands[10];  // buffer numbers, or -1 for none
};

struct Buffer {
    uint64_t address;
    int64_t bytes;
};

struct Shape {
    int64_t tokens, sequences;
    int64_t keys;      // at least each sequence's length; it is the width of the mask
    int64_t held;      // at least the tokens whose pages a row of the table lists
    int64_t capacity;  // slots in the cache
};

// Bits of `run`'s result: the product kernels that ran.
enum Used {
    SPARSE_ROWS = 1, SPARSE_TILES = 2, DENSE_ROWS = 4, DENSE_TILES = 8, BYTE_ROWS = 16, BYTE_PANELS = 32,
    GROUPED_ROWS = 64, GROUPED_TILES = 128,
};

// The instruction sets that this processor can run, fastest first.
std::vector<const Kernels*> instruction_sets();

// Comes before any `run`, which takes its threads from the OpenMP runtime of that library. The core links to none,
// since a second one would fight the first for the cores, and on macOS abort. Throws std::invalid_argument.
void use_threads_of(const char* path);

// Checks every instruction before it runs any; throws std::invalid_argument.
int run(const char* isa, int threads, const Instruction* code, Index instructions, const Buffer* buffers,
        Index buffer_count, const Shape& shape);

}  // namespace samebits
