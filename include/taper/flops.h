// Counting floating-point operations.
#pragma once

#include <functional>

namespace taper {

// Runs `work`, and returns the floating-point operations of the matmuls, convolutions and attention that it
// ran on this thread, forward or backward. Meta tensors give the same count without computing anything.
double count_flops(const std::function<void()>& work);

}  // namespace taper
