// Turns nodes and values into a string of bytes, for use as the key of a cache. Two nodes with equal keys
// compute the same, so the key serves common-subexpression elimination and the cache of lazily traced graphs.
#pragma once

#include <string>
#include <type_traits>

#include "graph/graph.h"

namespace taper::detail {

class Key {
 public:
  // Adds the operator, the precision marks and the arguments. The node's results are not part of its key.
  void add(const Node& node) {
    put(node.op);
    put(node.is_exact);
    put(node.autocast.value_or(DType::float32));
    add(node.inputs);
  }

  void add(const Values& values) {
    put(values.size());
    for (const Value& value : values) add(value);
  }

  std::string bytes;
  bool complete = true;  // False if a value, such as a generator, could not be represented.

 private:
  template <class T>
  void put(const T& plain) {
    bytes.append(reinterpret_cast<const char*>(&plain), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
  }

  // A value of the graph is known by its symbol, a constant of one element by that element, and any other
  // constant by where it lies in memory.
  void add(const Tensor& t) {
    put(t.defined() ? symbol_of(t) : kNoSymbol - 1);
    if (!t.defined() || symbol_of(t) != kNoSymbol) return;
    put(is_wrapped(t));
    put(t.dtype());
    put(t.dim());
    if (t.numel() == 1 && has_host_memory(t.device()))
      bytes.append(reinterpret_cast<const char*>(pointer(t)), nbytes(t));
    else
      bytes += view_key(t);
  }

  void add(const Scalar& number) {
    put(number.id_());
    put(number.is_bool());
    put(number.is_integer());
    put(number.is_complex());
    if (number.is_integer())
      put(number.example_().to<int64_t>());
    else
      put(number.example_().to<Complex>());
  }

  // Adds the value if it holds a T. `kind` keeps values of different types apart.
  template <class T>
  bool add_if(const Value& value, char kind) {
    if (!value.is<T>()) return false;
    put(kind);
    const T& held = value.get<T>();
    if constexpr (std::is_same_v<T, Tensor> || std::is_same_v<T, Scalar>) {
      add(held);
    } else if constexpr (std::is_same_v<T, std::string>) {
      put(held.size());
      bytes += held;
    } else if constexpr (requires { held.begin(); }) {
      put(held.size());
      for (const auto& item : held) add(Value(item));
    } else {
      put(held);
    }
    return true;
  }

  // A text form holds every field of a fused program or of a set of parameters, and so can stand for it.
  bool add_text_form(const Value& value) {
    const std::optional<std::string> text = text_form_of(value);
    return text && add_if<std::string>(std::string_view(*text), 'x');
  }

  void add(const Value& v) {
    const bool known = add_if<Tensor>(v, 't') || add_if<Scalar>(v, 'n') || add_if<TensorList>(v, 'T') ||
                       add_if<SizeList>(v, 'N') || add_if<Floats>(v, 'F') || add_if<std::string>(v, 's') ||
                       add_if<DType>(v, 'd') || add_if<Device>(v, 'D') || add_if<Layout>(v, 'l') ||
                       add_if<MemoryFormat>(v, 'm') || add_text_form(v);
    if (!known) put('-');
    complete = complete && (known || v.is_none());
  }
};

}  // namespace taper::detail
