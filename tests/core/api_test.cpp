// Tensors and operators through the public C++ interface, and modes.
#include <gtest/gtest.h>
#include <taper/taper.h>

#include "core/dispatch/op.h"

namespace taper {
namespace {

TEST(Tensor, ComputesWithOperatorsAndMethods) {
  const Tensor x = arange(6, DType::float32).view({2, 3});
  EXPECT_EQ((2 * x + 1).sum(1).to_vector<int>(), (std::vector{9, 27}));
  EXPECT_EQ(x.t()[2].to_vector<float>(), (std::vector<float>{2, 5}));
  EXPECT_EQ(x.softmax(-1).argmax(-1).to_vector<int64_t>(), (std::vector<int64_t>{2, 2}));
  EXPECT_EQ(x.var(1).to_vector<float>(), (std::vector<float>{1, 1}));
  EXPECT_EQ(cat({x, x > 2}).sum().item<double>(), 18);
  const auto [largest, places] = x.max(0);
  EXPECT_EQ(largest.to_vector<int>(), (std::vector{3, 4, 5}));
  EXPECT_EQ(places.dtype(), DType::int64);
  EXPECT_EQ(to_string(tensor({1.5F, -2.0F})), "tensor([1.5, -2], shape=[2], dtype=float32)");
}

TEST(Tensor, FromBlobSharesTheCallersMemory) {
  std::vector<float> values{0, 1, 2, 3, 4, 5};
  const Tensor columns = from_blob(values.data(), {2, 3}, {1, 2});
  EXPECT_EQ(columns.to_vector<int>(), (std::vector{0, 2, 4, 1, 3, 5}));
  columns[1].neg_();
  EXPECT_EQ(values, (std::vector<float>{0, -1, 2, -3, 4, -5}));
  EXPECT_EQ(columns.data<float>(), values.data());
  EXPECT_THROW(columns.data<double>(), Error);
  EXPECT_THROW(from_blob(static_cast<float*>(nullptr), {2}), Error);
}

TEST(Tensor, MisuseIsAnError) {
  EXPECT_THROW(Tensor().numel(), Error);
  EXPECT_THROW(Tensor() + 1, Error);
  try {
    ones({2, 3}).softplus().matmul(ones({4, 5}));
    FAIL();
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(), "matmul: inner sizes differ: [2, 3] times [4, 5]");
  }
}

TEST(Tensor, HoldsMoreDimensionsThanFitInline) {
  const Tensor x = ones(Shape::filled(12, 2));
  EXPECT_EQ((x.transpose(0, 11) + x).sum({3, 9}).shape(), Shape::filled(10, 2));
  EXPECT_THROW(ones(Shape::filled(65, 1)), Error);
}

TEST(Random, ASeedRepeatsItsSequence) {
  manual_seed(7);
  const Tensor first = randn({5});
  EXPECT_FALSE(equal(first, randn({5})));
  manual_seed(7);
  EXPECT_TRUE(equal(first, randn({5})));
  EXPECT_TRUE(equal(first, empty({5}).normal_(0, 1, Generator(7))));
}

class Recorder : public detail::Mode {
 public:
  Recorder(std::vector<std::string_view>& log, bool open) : log_(log), open_(open) {}

 private:
  void handle(const detail::Op& op, std::span<const detail::Value> arguments,
              detail::Values& results) override {
    log_.push_back(op.name);
    open_ && !op.rules->has_kernel ? decompose(op, arguments, results) : call(op, arguments, results);
  }
  std::vector<std::string_view>& log_;
  bool open_;
};

TEST(Mode, NestedModesSeeCallsFromTheInsideOut) {
  using Log = std::vector<std::string_view>;
  const Tensor x = tensor({-1.0F, 2.0F});
  Log outer;
  Log inner;
  Tensor result;
  {
    Recorder whole(outer, false);
    Recorder opening(inner, true);
    result = relu(x);
  }
  EXPECT_EQ(result.to_vector<int>(), (std::vector{0, 2}));
  EXPECT_EQ(inner, (Log{"aten::relu", "aten::clamp"}));
  EXPECT_EQ(outer, (Log{"aten::clamp"}));
}

}  // namespace
}  // namespace taper
