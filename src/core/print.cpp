// Printing a tensor.
#include <taper/ops.h>

#include "core/dispatch/op.h"
#include "core/dispatch/transform_hooks.h"

namespace taper {
namespace {

// A tensor with more elements is printed with only kEdge entries at each end of a dimension.
constexpr int64_t kShortenAbove = 200;
constexpr int64_t kEdge = 3;

std::string print_element(const Tensor& t) {
  if (is_complex(t.dtype())) return "(" + print_element(real(t)) + ", " + print_element(imag(t)) + "j)";
  if (t.dtype() == DType::uint64) return std::to_string(*detail::pointer<uint64_t>(t));
  if (!is_floating_point(t.dtype())) return to_string(t.item());
  return detail::show_digits(t.item<double>(), 6);
}

std::string print_nested(const Tensor& t, bool shorten, int64_t indent) {
  if (t.dim() == 0) return print_element(t);
  const std::string separator = t.dim() == 1 ? ", " : ",\n" + std::string(indent + 1, ' ');
  std::vector<std::string> items;
  const int64_t size = t.size(0);
  const int64_t edge = t.dim() > 3 ? 1 : kEdge;
  for (int64_t i = 0; i < size; ++i) {
    if (shorten && i == edge && size > 2 * edge) {
      items.emplace_back("...");
      i = size - edge;
    }
    items.push_back(print_nested(t[i], shorten, indent + 1));
  }
  return "[" + detail::join(items, separator) + "]";
}

// As in PyTorch, the default device is not printed.
std::string device_suffix(const Tensor& tensor) {
  const std::string name = to_string(tensor.device());
  return name == "cpu" || name == "meta" ? "" : detail::format(", device='{}'", name);
}

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "None";
  const detail::EagerScope eagerly;
  const Tensor values = detail::is_wrapper(tensor) ? detail::transform_hooks()->unwrapped(tensor) : tensor;
  const detail::DispatchGuard plain(detail::dispatch_state().with_grad(false).with_transform(nullptr));
  if (detail::is_batched(tensor))
    return detail::format("an example of shape {} from the batch {}", tensor.shape(), values);
  const bool shown = !detail::is_meta(tensor) && tensor.numel() > 0 &&
                     (tensor.dim() <= 8 || tensor.numel() <= kShortenAbove);
  constexpr int64_t kIndent = std::string_view("tensor(").size();
  return detail::format("tensor({}, shape={}, dtype={}{}{})",
                        shown ? print_nested(values.cpu(), tensor.numel() > kShortenAbove, kIndent) : "...",
                        tensor.shape(), tensor.dtype(), device_suffix(tensor),
                        detail::is_tracked(tensor) ? ", requires_grad=True" : "");
}

}  // namespace taper
