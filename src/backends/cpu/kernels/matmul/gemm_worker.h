// Runs tasks of a matmul on one thread. The driver has one for each thread, and so has a kernel that does its
// own blocking, as depthwise convolution does.
#pragma once

#include <optional>

#include "backends/cpu/kernels/matmul/gemm_tasks.h"
#include "backends/cpu/kernels/matmul/packed_rows.h"

namespace taper::detail::cpu {

// A plan for at least this many rows has no strategy for few rows, and so serves tasks of any height.
inline constexpr int64_t kMinRowsOfWorker = 8;

class GemmWorker {
 public:
  // No task's block may have more than `max_rows` rows.
  GemmWorker(const GemmPlan& plan, int64_t max_rows);

  void run(const GemmOperands& operands, const GemmTask& task);

 private:
  const GemmPlan& plan_;
  DepthBlocks blocks_;
  std::optional<PackedRows> packed_rows_;  // Only for a kernel that has a left packer.
};

}  // namespace taper::detail::cpu
