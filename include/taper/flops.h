// Counting floating-point operations.
#pragma once

#include <functional>

namespace taper {

// Of the matrix products, convolutions and attention that `work` runs on this thread, forward or backward.
// Meta tensors give the same count without the work.
double count_flops(const std::function<void()>& work);

}  // namespace taper
