#include "core/print.h"

#include <fmt/format.h>
#include <taper/ops.h>

#include "core/dispatch/op.h"
#include "core/dispatch/transform_hooks.h"

namespace taper {
namespace {

using detail::PrintOptions;

std::string print_float(double value, const PrintOptions& options) {
  if (!options.precision && !options.scientific) return detail::show_digits(value, 6);
  const int decimals = options.precision.value_or(4);
  const bool is_extreme = value != 0 && (std::abs(value) < 1e-4 || std::abs(value) > 1e8);
  if (options.scientific.value_or(is_extreme)) return fmt::format("{:.{}e}", value, decimals);
  return detail::show_fixed(value, decimals);
}

std::string print_element(const Tensor& t, const PrintOptions& options) {
  if (is_complex(t.dtype()))
    return "(" + print_element(real(t), options) + ", " + print_element(imag(t), options) + "j)";
  if (t.dtype() == DType::uint64) return std::to_string(*detail::pointer<uint64_t>(t));
  if (!is_floating_point(t.dtype())) return to_string(t.item());
  return print_float(t.item<double>(), options);
}

std::string print_nested(const Tensor& t, const PrintOptions& options, bool shorten, int64_t indent) {
  if (t.dim() == 0) return print_element(t, options);
  const int64_t size = t.size(0);
  const int64_t edge = t.dim() > 3 ? std::min<int64_t>(options.edge_items, 1) : options.edge_items;
  std::string text = "[";
  int64_t column = indent + 1;
  const auto add = [&](const std::string& item) {
    const bool is_full = options.line_width && column + std::ssize(item) + 3 > *options.line_width;
    if (text.size() > 1 && (t.dim() > 1 || is_full)) {
      text += ",\n" + std::string(indent + 1, ' ');
      column = indent + 1;
    } else if (text.size() > 1) {
      text += ", ";
      column += 2;
    }
    text += item;
    column += std::ssize(item);
  };
  for (int64_t i = 0; i < size; ++i) {
    if (shorten && i == edge && size - edge > edge) {
      add("...");
      i = size - edge;
    }
    if (i < size) add(print_nested(t[i], options, shorten, indent + 1));
  }
  return text + "]";
}

// As in PyTorch, the default device is not printed.
std::string device_suffix(const Tensor& tensor) {
  const std::string name = to_string(tensor.device());
  if (tensor.device().is_fake()) return detail::format(", device='{}', fake=True", name);
  return name == "cpu" || name == "meta" ? "" : detail::format(", device='{}'", name);
}

}  // namespace

std::string detail::print_tensor(const Tensor& tensor, const PrintOptions& options) {
  if (!tensor.defined()) return "None";
  const EagerScope eagerly;
  const Tensor values = is_wrapper(tensor) ? transform_hooks()->unwrapped(tensor) : tensor;
  const DispatchGuard plain(dispatch_state().with_grad(false).with_transform(nullptr));
  if (is_batched(tensor))
    return format("an example of shape {} from the batch {}", tensor.shape(), print_tensor(values, options));
  const bool shorten = tensor.numel() > options.threshold;
  const bool shown =
      !is_meta(tensor) && !tensor.device().is_fake() && tensor.numel() > 0 && (tensor.dim() <= 8 || !shorten);
  constexpr int64_t kIndent = std::string_view("tensor(").size();
  return format("tensor({}, shape={}, dtype={}{}{})",
                shown ? print_nested(values.cpu(), options, shorten, kIndent) : "...", tensor.shape(),
                tensor.dtype(), device_suffix(tensor), is_tracked(tensor) ? ", requires_grad=True" : "");
}

std::string to_string(const Tensor& tensor) { return detail::print_tensor(tensor, {}); }

}  // namespace taper
