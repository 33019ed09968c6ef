// The table of micro-kernels, and the function that gathers all the inner loops of one instruction set.
#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// On Arm, a block of B and a tile of A share L1. AMX's block stays in L2, since each block more costs a pass
// over the sums.
[[maybe_unused]] constexpr int64_t kMatrixBlockBytes = TAPER_IS_NEON ? 16 << 10 : 0;

// The driver takes the first row that fits, so a special kernel stands before the default one for its
// formats.
constexpr MicroKernel kMicroKernels[] = {
  {.name = "float32_grouped",
   .left = NumberFormat::float32,
   .right = NumberFormat::float32,
   .tile = {kGroupedTileRows, kLanes},
   .multiply = multiply_grouped,
   .right_packer = {pack_plain_panel},
   .suits = suits_grouped_convolution},
#if TAPER_HAS_PAIRED_KERNEL
  {.name = "float32_paired",
   .left = NumberFormat::float32,
   .right = NumberFormat::float32,
   .tile = {kPairedTileRows, kTileColumns, kPairedChunk},
   .multiply = multiply_paired,
   .left_packer = {pack_balanced_rows, sizeof(BalancedRow<float>) / sizeof(Word)},
   .right_packer = {pack_balanced_panel, kBalancedPanelRows},
   .block_bytes = 24 << 10,  // The tile reads B faster than L2 delivers it, so the block stays in L1.
   .is_paired = true,
   .needs = &CpuFeatures::separate_adders,
   .suits = repays_balancing_both},
#endif
  {.name = "float32",
   .left = NumberFormat::float32,
   .right = NumberFormat::float32,
   .tile = {kTileRows, kTileColumns},
   .multiply = multiply_float32,
   .right_packer = {pack_plain_panel},
   .panels_at_once = float_panels_at_once},
#if TAPER_HAS_MATRIX_UNITS
  {.name = "bfloat16_matrix",
   .left = NumberFormat::bfloat16,
   .right = NumberFormat::bfloat16,
   .tile = {kMatrixTileRows, kTileColumns, kMatrixChunk},
   .multiply = multiply_bfloat16_by_matrices,
   .left_packer = {pack_chunks},
   .right_packer = {pack_plain_panel},
   .block_bytes = kMatrixBlockBytes,
   .is_matrix_unit = true,
   .speed = TAPER_IS_NEON ? 3 : 8,
   .needs = &CpuFeatures::bfloat16_matrices,
   .suits = suits_matrix_units},
  {.name = "int8_matrix",
   .left = NumberFormat::uint8,
   .right = NumberFormat::int8,
   .tile = {kMatrixTileRows, kTileColumns, kMatrixChunk},
   .multiply = multiply_bytes_by_matrices,
   .left_packer = {pack_chunks},
   .right_packer = {pack_plain_panel},
   .block_bytes = kMatrixBlockBytes,
   .is_matrix_unit = true,
   .needs = &CpuFeatures::byte_matrices,
   .suits = suits_matrix_units},
#endif
#if TAPER_HAS_BFLOAT16_DOT_PRODUCTS
  {.name = "bfloat16_dot",
   .left = NumberFormat::bfloat16,
   .right = NumberFormat::bfloat16,
   .tile = {kTileRows, kTileColumns},
   .multiply = multiply_bfloat16,
   .right_packer = {pack_plain_panel},
   .speed = 2,
   .needs = &CpuFeatures::bfloat16_dots,
   .panels_at_once = float_panels_at_once},
#endif
#if TAPER_HAS_BYTE_DOT_PRODUCTS
  {.name = "int8_dot",
   .left = NumberFormat::uint8,
   .right = NumberFormat::int8,
   .tile = {kTileRows, kTileColumns},
   .multiply = multiply_bytes_by_dot_products,
   .right_packer = {pack_plain_panel},
   .needs = &CpuFeatures::byte_dots},
#endif
  {.name = "int8",
   .left = NumberFormat::uint8,
   .right = NumberFormat::int8,
   .tile = {kPlainByteTileRows, kTileColumns},
   .multiply = multiply_bytes,
   .right_packer = {pack_plain_panel}},
};

}  // namespace

Kernels make_kernels(const CpuFeatures& cpu_features) {
  Kernels table{};
  table.lanes = kLanes;
  table.micro_kernels = kMicroKernels;
  table.cpu_features = cpu_features;
  table.max_panel_width = kTileColumns;
#if TAPER_HAS_PAIRED_KERNEL
  table.balance_panel = balance_float_panel;
  if (cpu_features.separate_adders) table.paired_doubles = paired_double_loops();
#endif
  add_pointwise_loops(table);
  add_copy_loops(table);
  add_row_loops(table);
  add_float32_matmul_loops(table);
  add_widening_loops(table);
  add_group_matmul_loops(table);
  add_int4_search(table);
  add_float64_loops(table);
  add_attention_loops(table);
  add_convolution_loops(table);
  add_filter_loops(table);
  add_quantization_loops(table);
  add_training_loops(table);
  add_probe_loops(table);
  return table;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
