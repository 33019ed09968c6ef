// The numbers, dtypes and shapes in a .pt2 file's JSON.
#include "base/dtype_names.h"
#include "formats/pt2/json_readers.h"

namespace taper::detail {
namespace {

void check_is_strided(const Json& layout) {
  constexpr int64_t kStrided = 7;  // In the archive's numbering.
  check(layout.integer() == kStrided, "sparse and other non-strided tensors are not supported");
}

}  // namespace

std::optional<Scalar> read_example(const Json& number) {
  const Json choice = number.choice();
  if (choice.name() != "as_expr") return read_literal(choice).get<Scalar>();
  const std::optional<Json> hint = choice.find("hint");
  return hint ? std::optional(read_literal(hint->choice()).get<Scalar>()) : std::nullopt;
}

std::optional<Shape> read_examples(const Json& list) {
  Shape shape;
  for (const Json& item : list.items()) {
    const std::optional<Scalar> example = read_example(item);
    if (!example) return std::nullopt;
    shape.push_back(example->to<int64_t>());
  }
  return shape;
}

DType read_dtype(const Json& code) {
  const std::optional<DType> dtype = find_dtype(&DTypeNames::pt2, code.integer());
  const bool is_float8 = code.integer() >= 29 && code.integer() <= 33;
  check(dtype.has_value(), "dtype {} of the archive's numbering is not supported{}", code.integer(),
        is_float8 ? ": it is a float8 type" : "");
  return *dtype;
}

Spec read_spec(const Json& meta) {
  check_is_strided(meta["layout"]);
  Spec spec{{}, read_dtype(meta["dtype"]), read_examples(meta["strides"]).value_or(Shape())};
  for (const Json& size : meta["sizes"].items())
    spec.shape.push_back(read_example(size).value_or(kUnknownSize).to<int64_t>());
  return spec;
}

bool read_requires_grad(const Json& meta) {
  const std::optional<Json> flag = meta.find("requires_grad");
  return !flag || flag->boolean();
}

Value read_literal(const Json& choice) {
  const std::string_view tag = choice.name();
  if (tag == "as_none") return {};
  if (tag == "as_int") return choice.integer();
  if (tag == "as_float") return choice.real();
  if (tag == "as_complex") return Scalar(Complex(choice["real"].real(), choice["imag"].real()));
  if (tag == "as_bool") return choice.boolean();
  if (tag == "as_string") return choice.string();
  if (tag == "as_scalar_type") return read_dtype(choice);
  if (tag == "as_device") return Device();  // Loading decides the device, and not the export.
  if (tag == "as_layout") {
    check_is_strided(choice);
    return Layout::strided;
  }
  if (tag == "as_memory_format") {
    using enum MemoryFormat;
    check(choice.integer() >= 1 && choice.integer() <= 4, "memory format {} is not known", choice.integer());
    return std::array{contiguous_format, channels_last, channels_last_3d,
                      preserve_format}[choice.integer() - 1];
  }
  if (tag == "as_floats") {
    Floats list;
    for (const Json& item : choice.items()) list.push_back(item.real());
    return list;
  }
  check(tag == "as_ints" || tag == "as_bools" || (choice.is_list() && choice.items().empty()),
        "arguments of kind '{}' are not supported", tag);
  Shape list;
  for (const Json& item : choice.items())
    list.push_back(tag == "as_ints" ? item.integer() : int64_t{item.boolean()});
  return list;
}

}  // namespace taper::detail
