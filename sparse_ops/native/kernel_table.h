// Instantiates every kernel on the primitives and register budgets that the including file has defined.

#include "kernel_elementwise.h"
#include "kernel_weights.h"
#include "kernel_attention.h"
#include "kernel_rows.h"
#include "kernel_tile_layouts.h"
#include "kernel_tiles.h"

constexpr Kernels KERNELS = {
    NAME, TILE, TILE_OVERHEAD, TILE_SLOPE, quantise, pack_rows, row_product, pack_tile, tile_product, attend, rms_norm, rotate,
    gate, add,
};
