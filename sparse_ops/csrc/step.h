// An instruction whose buffers have been checked, and the functions that spread one over the threads.
#pragma once

#include <functional>

#include "operands.h"
#include "team.h"

namespace samebits {

// A row of `Slots.table` in slots.py. The sequence's pages follow it.
struct Sequence {
    int64_t first, count;  // its tokens in the step
    int64_t length;        // with them, from its first page here
    int64_t skipped;       // tokens before that

    const int64_t* pages() const { return &skipped + 1; }
};

struct Step {
    Op op;
    bool starts_stage;
    Index width;  // of x
    const float *x, *other;
    float* y;
    const int64_t* ids;  // tokens or positions
    float constant;      // epsilon, amplitude, factor or limit
    Index first, count;  // of the columns that are copied or turned
    const float* curve;

    Matrix matrix;
    Layout layout;
    bool input_is_ready;  // the previous step quantised the same x in the same way

    Index experts, chosen, among;
    const float* routes;

    Index heads, kv_heads, head_dim;
    Index window;  // 0 for none
    const float *cap, *sinks;
    int16_t* cache;  // this layer's [kv_heads][keys, values][capacity * padded head_dim]
    float* cache_scales;
    const int64_t *table, *mask;  // the mask is [sequences][keys], or null
    Index table_width;

    const Sequence& sequence(Index i) const { return *reinterpret_cast<const Sequence*>(table + i * table_width); }

    // Whether `previous` is a product of the same stage and input.
    bool follows(const Step* previous) const {
        return !starts_stage && previous && previous->op == LINEAR && previous->x == x &&
               previous->matrix.columns == matrix.columns;
    }
};

struct Worker {
    const Kernels& kernels;
    const Shape& shape;
    Team& team;
    char *own, *shared;  // scratch
    int& used;           // this thread's bits of `Used`
};

struct Scratch {
    Index own = 0, shared = 0;
};

// Throws std::invalid_argument unless every buffer has the size that the instruction implies.
Step check(const Operands&, const Shape&);

// Runs `body(team, own scratch, shared scratch)` on each thread.
void with_team(int threads, Scratch, const std::function<void(Team&, char*, char*)>& body);

// Each of these has a `byte_` twin for the byte rule, to which it passes on.
Scratch plan_linear(Step&, const Step* previous, const Kernels&, Index tokens);
void linear(const Step&, const Worker&);
Scratch plan_byte_linear(Step&, const Step* previous, const Kernels&, Index tokens);
void share_rows(const Step&, const Worker&, const std::function<void(Index first, Index last)>& product);
void wait_for_linear(const Step&, const Worker&);
void byte_linear(const Step&, const Worker&);
Scratch plan_indexed(const Step&, const Kernels&, Index tokens);
void indexed(const Step&, const Worker&);
void embed(const Step&, const Worker&);
void measure(const Step&, const Worker&);

void rotary(const Step&, const Worker&);
void store_keys(const Step&, const Worker&);
void attend(const Step&, const Worker&);

namespace general {
void run(const Operands&, const Kernels&, int threads);
}

}  // namespace samebits
