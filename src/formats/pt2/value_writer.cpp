// Writes the numbers, dtypes and shapes in a .pt2 file's JSON.
#include <numeric>

#include "base/dtype_names.h"
#include "formats/pt2/json_writers.h"

namespace taper::detail {
namespace {

constexpr int64_t kStridedCode = 7;  // In the archive's numbering of layouts.

std::string write_cpu() { return JsonObject().add("type", "cpu").encoded("index", json_null()).text(); }

std::string write_number(const Scalar& number) {
  if (number.is_bool()) return tagged("as_bool", json_boolean(number.to<bool>()));
  if (number.is_integer()) return tagged("as_int", json_integer(number.to<int64_t>()));
  if (!number.is_complex()) return tagged("as_float", json_real(number.to<double>()));
  const auto value = number.to<Complex>();
  return tagged(
      "as_complex",
      JsonObject().encoded("real", json_real(value.real())).encoded("imag", json_real(value.imag())).text());
}

int64_t code_of(MemoryFormat format) {
  using enum MemoryFormat;
  constexpr std::array kFormats{contiguous_format, channels_last, channels_last_3d, preserve_format};
  return std::ranges::find(kFormats, format) - kFormats.begin() + 1;
}

// Returns the strides of a dense tensor, each as the product of the sizes that lie within it in memory.
std::vector<std::string> write_dense_strides(const Tensor& t, const std::vector<std::string>& formulas) {
  std::vector<int64_t> innermost_first(t.dim());
  std::iota(innermost_first.rbegin(), innermost_first.rend(), 0);
  std::ranges::stable_sort(innermost_first, {}, [&](int64_t d) { return t.stride(d); });
  std::vector<std::string> strides(t.dim());
  std::vector<std::string> factors;
  int64_t fixed = 1;
  int64_t example = 1;
  for (const int64_t d : innermost_first) {
    strides[d] = factors.empty()
                     ? write_number(fixed)
                     : write_symbolic(format("Mul(Integer({}), {})", fixed, join(factors)), example);
    const int64_t size = std::max<int64_t>(t.size(d), 1);
    example *= size;
    if (formulas[d].empty())
      fixed *= size;
    else
      factors.push_back(formulas[d]);
  }
  return strides;
}

}  // namespace

std::string tagged(std::string_view tag, std::string json) {
  return JsonObject().encoded(tag, std::move(json)).text();
}

std::string size_symbol(std::string_view name) {
  return format("Symbol('{}', positive=True, integer=True)", name);
}

std::string write_literal(const Value& value) {
  if (value.is_none()) return tagged("as_none", json_boolean(true));
  if (value.is<Scalar>()) return write_number(value.get<Scalar>());
  if (value.is<std::string>()) return tagged("as_string", json_string(value.get<std::string>()));
  if (value.is<DType>()) return tagged("as_scalar_type", json_integer(names_of(value.get<DType>()).pt2));
  if (value.is<Device>()) return tagged("as_device", write_cpu());
  if (value.is<Layout>()) return tagged("as_layout", json_integer(kStridedCode));
  if (value.is<MemoryFormat>())
    return tagged("as_memory_format", json_integer(code_of(value.get<MemoryFormat>())));
  if (value.is<Floats>()) return tagged("as_floats", json_array(value.get<Floats>(), json_real));
  check(value.is<SizeList>(), "an archive cannot hold {} as an argument", value.kind());
  return tagged("as_ints", json_integers(value.as<Shape>()));
}

std::string write_symbolic(const std::string& formula, const Scalar& example) {
  return tagged("as_expr",
                JsonObject().add("expr_str", formula).encoded("hint", write_number(example)).text());
}

std::string write_tensor_meta(const Tensor& t, const std::vector<std::string>& formulas, bool requires_grad,
                              bool symbolic_strides) {
  std::vector<std::string> sizes;
  std::vector<std::string> strides;
  bool is_dynamic = false;
  for (int64_t d = 0; d < t.dim(); ++d) {
    const bool has_formula = !formulas.empty() && !formulas[d].empty();
    is_dynamic = is_dynamic || has_formula;
    sizes.push_back(has_formula ? write_symbolic(formulas[d], t.size(d)) : write_number(t.size(d)));
    strides.push_back(write_number(t.stride(d)));
  }
  if (is_dynamic && symbolic_strides) strides = write_dense_strides(t, formulas);
  return JsonObject()
      .add("dtype", names_of(t.dtype()).pt2)
      .encoded("sizes", json_list(sizes))
      .add("requires_grad", requires_grad)
      .encoded("device", write_cpu())
      .encoded("strides", json_list(strides))
      .encoded("storage_offset", write_number(t.storage_offset()))
      .add("layout", kStridedCode)
      .text();
}

}  // namespace taper::detail
