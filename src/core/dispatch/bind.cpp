#include "core/dispatch/bind.h"

namespace taper::detail {
namespace {

bool is_empty_list(const Value& v) {
  return (v.is<SizeList>() && v.get<SizeList>().empty()) ||
         (v.is<TensorList>() && v.get<TensorList>().empty()) || (v.is<Floats>() && v.get<Floats>().empty());
}

// Python and .taper files give these types as strings.
template <class T>
bool coerce_text_form(Value& value) {
  if (value.is<std::string>()) value = T::parse(value.get<std::string>());
  return value.is<T>();
}

bool coerce_number(Type type, Value& v, Match match) {
  if (match == Match::convert && v.is<Tensor>() && v.get<Tensor>().dim() == 0 && !is_meta(v.get<Tensor>())) {
    // An integer tensor is not a flag, or x.var(dim) would bind it to `unbiased`.
    if (type == Type::bool_ && v.get<Tensor>().dtype() != DType::bool_) return false;
    v = v.get<Tensor>().item();
  }
  if (!v.is<Scalar>()) return false;
  const Scalar& number = v.get<Scalar>();
  if (type == Type::bool_) return number.is_bool() || (match == Match::convert && number.is_integer());
  if (type == Type::int_ || type == Type::size)
    return number.is_integer() || (match == Match::convert && number.is_bool());
  return true;
}

// Where a list of numbers is expected, converts tensors that each hold one number. Other values stay as they
// are.
void read_numbers(const Parameter& p, Value& v) {
  const auto is_number = [](const Tensor& t) {
    return t.defined() && t.dim() == 0 && !is_meta(t) && !is_complex(t.dtype());
  };
  if (p.length > 0 && v.is<Tensor>() && is_number(v.get<Tensor>())) v = v.get<Tensor>().item();
  if (!v.is<TensorList>() || !std::ranges::all_of(v.get<TensorList>(), is_number)) return;
  SizeList sizes;
  Floats floats;
  for (const Tensor& t : v.get<TensorList>()) {
    floats.push_back(t.item<double>());
    if (is_integral(t.dtype())) sizes.push_back(t.item<int64_t>());
  }
  v = sizes.size() == std::ssize(floats) ? Value(sizes) : Value(floats);
}

// On a mismatch this returns refuse(pattern, arguments...), which may raise an Error with that message
// instead.
template <class Refuse>
bool bind_or(const Op& op, std::span<const Argument> arguments, Match match, Values& bound, Refuse refuse) {
  const auto count = static_cast<int>(op.parameters.size());
  bound.resize(count);
  uint64_t given = 0;  // A bit for each parameter.
  int position = 0;
  for (const auto& [name, value] : arguments) {
    const int i = name.empty() ? position++ : op.find(name);
    if (i < 0) return refuse("there is no argument '{}'", name);
    if (i >= count || (name.empty() && op.parameters[i].keyword_only))
      return refuse("there are only {} positional arguments", i);
    const Parameter& p = op.parameters[i];
    if ((given >> i & 1) != 0) return refuse("argument '{}' is given twice", p.name);
    given |= uint64_t{1} << i;
    bound[i] = value;
    if (!coerce(p, bound[i], match)) return refuse("argument '{}' cannot be {}", p.name, value.kind());
  }
  for (int i = 0; i < count; ++i) {
    if ((given >> i & 1) != 0) continue;
    const Parameter& p = op.parameters[i];
    if (!p.default_value && !p.constant) return refuse("argument '{}' is missing", p.name);
    bound[i] = p.constant ? *p.constant : p.default_value();
  }
  return true;
}

}  // namespace

bool coerce(const Parameter& p, Value& v, Match match) {
  if (v.is_none()) return p.optional && p.type != Type::tensors;
  switch (p.type) {
    case Type::tensor:
      if (match == Match::convert && v.is<Scalar>() && !p.written) v = wrap(v.get<Scalar>());
      return v.is<Tensor>();
    case Type::tensors:
      if (is_empty_list(v)) v = TensorList();
      return v.is<TensorList>() && (p.optional || std::ranges::all_of(v.get<TensorList>(), &Tensor::defined));
    case Type::ints:
    case Type::sizes:
      if (match == Match::convert) read_numbers(p, v);
      if (is_empty_list(v)) v = SizeList();
      if (v.is<Scalar>() && v.get<Scalar>().is_integer() && (p.length > 0 || match == Match::convert)) {
        v = SizeList::filled(std::max<int>(p.length, 1), v.as<Size>());
      }
      return v.is<SizeList>();
    case Type::floats:
      if (match == Match::convert) read_numbers(p, v);
      if (is_empty_list(v)) v = Floats();
      if (v.is<SizeList>()) {
        const Shape whole = examples(v.get<SizeList>());
        v = Floats(whole.begin(), whole.end());
      }
      return v.is<Floats>();
    case Type::string:
      return v.is<std::string>();
    case Type::dtype:
      return v.is<DType>();
    case Type::layout:
      return v.is<Layout>();
    case Type::device:
      if (v.is<std::string>()) v = Device(v.get<std::string>());
      return v.is<Device>();
    case Type::memory_format:
      return v.is<MemoryFormat>();
    case Type::generator:
      return v.is<Generator>();
    case Type::fused_program:
      return coerce_text_form<FusedProgram>(v);
    case Type::conv_params:
      return coerce_text_form<ConvParams>(v);
    case Type::quant_params:
      return coerce_text_form<QuantParams>(v);
    default:
      return coerce_number(p.type, v, match);
  }
}

bool try_bind(const Op& op, std::span<const Argument> arguments, Match match, Values& bound) {
  return bind_or(op, arguments, match, bound, [](const auto&...) { return false; });
}

Values bind_arguments(const Op& op, std::span<const Argument> arguments) {
  Values bound;
  bind_or(op, arguments, Match::convert, bound, [&](const char* pattern, const auto&... subject) -> bool {
    fail_type("{} in {}", format(pattern, subject...), op.schema);
  });
  return bound;
}

}  // namespace taper::detail
