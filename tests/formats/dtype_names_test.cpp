// The table of dtype names.
#include "support/format_testing.h"

namespace taper::detail::format_tests {
namespace {

TEST(DTypeNames, EveryNameLeadsBackToItsDType) {
  for (size_t i = 0; i < kDTypeNames.size(); ++i) {
    const DTypeNames& row = kDTypeNames[i];
    SCOPED_TRACE(row.torch);
    EXPECT_EQ(static_cast<size_t>(row.dtype), i);
    EXPECT_EQ(to_string(row.dtype), row.torch);
    for (const auto column : {&DTypeNames::torch, &DTypeNames::scalar_type, &DTypeNames::storage,
                              &DTypeNames::numpy, &DTypeNames::safetensors})
      EXPECT_EQ(find_dtype(column, row.*column),
                (row.*column).empty() ? std::nullopt : std::optional(row.dtype));
    for (const auto column : {&DTypeNames::pt2, &DTypeNames::onnx})
      EXPECT_EQ(find_dtype(column, row.*column), row.dtype);
    if (row.numpy.empty()) continue;
    EXPECT_EQ(row.numpy.substr(1), std::to_string(itemsize(row.dtype)));
  }
  EXPECT_EQ(kDTypeNames.back().dtype, DType::complex128);
}

}  // namespace
}  // namespace taper::detail::format_tests
