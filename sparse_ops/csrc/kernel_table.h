// Instantiates every kernel on the primitives and register budgets that the including file has defined.

#include "decoder/kernel_elementwise.h"
#include "products/kernel_weights.h"
#include "products/kernel_codes.h"
#include "products/kernel_grouped.h"
#include "decoder/kernel_attention.h"
#include "decoder/kernel_routing.h"
#include "products/kernel_rows.h"
#include "products/kernel_tile_layouts.h"
#include "products/kernel_tiles.h"
#include "products/kernel_byte_rule.h"
#include "products/kernel_byte_products.h"

namespace doubles {
using namespace general;
#include "general/kernel_sums.h"
#include "general/kernel_formula.h"
#include "general/kernel_product.h"
}  // namespace doubles

constexpr Kernels KERNELS = {
    NAME, TILE, TILE_OVERHEAD, TILE_SLOPE, GROUPED_TILES_FROM,
    quantise, pack_rows, row_product, pack_tile, tile_product, grouped_row, largest_block,
    PANEL_ROWS, PANELS_FROM, quantise_bytes, byte_rows, byte_panel, restore_row, attend, rms_norm, rotate, gate, add,
    scale, cap, route, mix,
    {doubles::ROWS, doubles::COLUMNS, doubles::product, doubles::total, doubles::evaluate},
};
