#include "backends/cpu/kernels/matmul/gemm_tasks.h"

#include <algorithm>
#include <limits>

#include "core/fused/quant_params.h"

namespace taper::detail::cpu {
namespace {

// The costs below count the time in which one row meets one panel.
//
// Bringing a packed panel into the cache, where that overlaps with the work on the panel before it.
constexpr double kStreamCost = 4;
// Packing a panel on the spot, or widening it.
constexpr double kRepackCost = 16;
// No panel takes less than this, since it must come from memory.
constexpr double kMinPanelCost = 20;
// Fetching a row of A from another core's cache, and packing it too.
constexpr double kRowFetchCost = 0.2;
constexpr double kRowPackCost = 0.4;

}  // namespace

DepthBlocks::DepthBlocks(const GemmPlan& plan)
    : max_count_(std::max<int64_t>(1, ceil_div(plan.shape.k, plan.max_block_depth))),
      segments_(std::ssize(plan.shape.segments) + max_count_),
      starts_(max_count_ + 1) {
  const GemmShape& shape = plan.shape;
  // A group of int4 values is also a whole number of words in every other format.
  const bool widens = plan.strategy == GemmStrategy::widen_each_block;
  const int64_t multiple = widens ? kInt4Group : plan.kernel->tile.depth;
  const int64_t block_length = round_up(ceil_div(shape.k, max_count_), multiple);

  const Segment whole{0, shape.k};
  Start next{0, 0};
  starts_[0] = next;
  for (Segment rest : shape.segments.empty() ? std::span(&whole, 1) : shape.segments) {
    while (rest.length > 0) {
      const int64_t block_end = starts_[count_].k + block_length;
      const int64_t length = std::min(rest.length, block_end - next.k);
      segments_[next.segment] = {rest.offset, length};
      rest = {rest.offset + length, rest.length - length};
      next = {next.k + length, next.segment + 1};
      if (next.k == block_end && next.k < shape.k) starts_[++count_] = next;
    }
  }
  starts_[++count_] = next;
}

WorkUnits::WorkUnits(const Context& context, const GemmPlan& plan)
    : plan_(plan),
      panels_(ceil_div(plan.shape.n, plan.layout.width)),
      panel_groups_(panels_),
      items_in_sweep_(plan.order == LoopOrder::rows_then_items ? plan.shape.batch : 1),
      blocks_(ceil_div(plan.shape.m, plan.max_block_rows)) {
  const GemmShape& shape = plan.shape;
  // With up to three rows, reading B takes longer than multiplying.
  const int64_t products_per_operation = shape.m <= 3 ? 2 : 16;
  const int64_t row_cost = shape.k * plan.layout.width / products_per_operation + plan.layout.width;
  const int64_t threads = context.threads_for(shape.batch * panels_ * shape.m, row_cost);
  if (const int64_t joined = plan.panels_at_once; joined > 1) {
    // The panels that fill no group are units too, and would leave the last thread with less to do.
    const bool divides_evenly = shape.n % (joined * threads * plan.layout.width) == 0;
    if (divides_evenly || panels_ >= 8 * joined * threads) panels_in_group_ = joined;
    whole_groups_ = shape.n / (panels_in_group_ * plan.layout.width);
    panel_groups_ = panels_ - whole_groups_ * (panels_in_group_ - 1);
  } else if (threads > 1) {
    choose_blocks(threads);
  }
  cost_ = row_cost * max_block_rows() * panels_in_group_ / halves_;
}

// More blocks make more units, and let each thread read fewer rows of A. But each block reads all of B.
void WorkUnits::choose_blocks(int64_t threads) {
  const GemmShape& shape = plan_.shape;
  const bool repacks = plan_.strategy == GemmStrategy::pack_each_block ||
                       plan_.strategy == GemmStrategy::pack_each_panel ||
                       plan_.strategy == GemmStrategy::widen_each_block;
  const double extra_panel_cost = repacks ? kRepackCost : kStreamCost;
  const double row_cost = plan_.kernel->left_packer.pack ? kRowPackCost : kRowFetchCost;
  const auto panel_cost = [&](double rows) { return std::max(rows + extra_panel_cost, kMinPanelCost); };
  const int64_t fewest = blocks_;
  const int64_t most = std::clamp(shape.m / plan_.kernel->tile.rows, fewest, fewest + threads);
  double least_cost = std::numeric_limits<double>::infinity();
  for (int64_t blocks = fewest; blocks <= most; ++blocks) {
    const auto rows = static_cast<double>(ceil_div(shape.m, blocks));
    for (const int64_t halves : {1, 2}) {
      // The slowest thread's units, and the blocks that they lie in.
      const int64_t units = ceil_div(shape.batch * blocks * panels_ * halves, threads);
      const int64_t in_block = panels_ * halves;
      const bool straddles = units % in_block != 0 && in_block % units != 0;
      const int64_t blocks_read = ceil_div(units, in_block) + (straddles ? 1 : 0);
      const int64_t whole_panels = units / halves;
      const double cost = static_cast<double>(whole_panels) * panel_cost(rows) +
                          static_cast<double>(units % halves) * panel_cost(rows / 2) +
                          static_cast<double>(blocks_read) * rows * row_cost;
      if (cost >= least_cost || rows < static_cast<double>(2 * halves)) continue;
      least_cost = cost;
      blocks_ = blocks;
      halves_ = halves;
    }
  }
}

GemmTask WorkUnits::take_task(ItemRange& units) const {
  const GemmShape& shape = plan_.shape;
  const int64_t width = plan_.layout.width;
  const int64_t half = units.begin % halves_;
  const int64_t group = units.begin / halves_;
  const int64_t groups_in_block = items_in_sweep_ * panel_groups_;
  const int64_t block = group / groups_in_block % blocks_;
  const int64_t item =
      group / (groups_in_block * blocks_) * items_in_sweep_ + group % groups_in_block / panel_groups_;
  const ItemRange rows{shape.m * block / blocks_, shape.m * (block + 1) / blocks_};
  // The panels that do not fill a group are units of their own.
  const int64_t whole_groups = std::min(group % panel_groups_, whole_groups_);
  const int64_t panel = group % panel_groups_ + whole_groups * (panels_in_group_ - 1);

  const int64_t joined = plan_.panels_at_once;
  const bool joins_panels =
      joined > 1 && joined <= units.size() * panels_in_group_ && (panel + joined) * width <= shape.n;
  const int64_t panels = joins_panels ? joined : 1;
  const int64_t halves = std::min(halves_ - half, units.size());
  units.begin += ceil_div(panels, panels_in_group_) * halves;

  const int64_t first_row = rows.begin + rows.size() * half / halves_;
  const bool item_goes_on = panel + panels < panels_ || (items_in_sweep_ == 1 && block + 1 < blocks_);
  return {.item = item,
          .block = rows,
          .row = first_row,
          .rows = rows.begin + rows.size() * (half + halves) / halves_ - first_row,
          .panel = panel,
          .columns = std::min(panels * width, shape.n - panel * width),
          .next_panel = item_goes_on && panels_ > 1 ? (panel + panels) % panels_ : -1};
}

}  // namespace taper::detail::cpu
