#include <unordered_map>

#include "compiler/passes.h"
#include "compiler/rewriter.h"

namespace taper::detail {
namespace {

// Spells a node out as bytes, which are equal only for nodes that compute the same.
class Key {
 public:
  explicit Key(const Node& node) {
    put(node.op);
    for (const Value& input : node.inputs) add(input);
  }
  std::string bytes;
  bool complete = true;

 private:
  template <class T>
  void put(const T& plain) {
    bytes.append(reinterpret_cast<const char*>(&plain), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
  }

  void add(const Tensor& t) {
    put(t.defined() ? symbol_of(t) : kNoSymbol - 1);
    if (!t.defined() || symbol_of(t) != kNoSymbol) return;
    put(is_wrapped(t)), put(t.dtype()), put(t.dim());
    t.numel() == 1 ? bytes.append(reinterpret_cast<const char*>(pointer(t)), nbytes(t))
                   : bytes += view_key(t);
  }

  void add(const Scalar& number) {
    put(number.id_()), put(number.is_bool()), put(number.is_integer());
    number.is_floating_point() ? put(number.example_().to<double>()) : put(number.example_().to<int64_t>());
  }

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

  void add(const Value& v) {
    const bool known = add_if<Tensor>(v, 't') || add_if<Scalar>(v, 'n') || add_if<TensorList>(v, 'T') ||
                       add_if<SizeList>(v, 'N') || add_if<Floats>(v, 'F') || add_if<std::string>(v, 's') ||
                       add_if<DType>(v, 'd') || add_if<Device>(v, 'D') || add_if<Layout>(v, 'l') ||
                       add_if<MemoryFormat>(v, 'm');
    if (!known) put('-');
    complete = complete && (known || v.is_none());
  }
};

}  // namespace

void merge_common_subexpressions(Graph& graph) {
  Rewriter rewriter(graph);
  const Aliases& aliases = rewriter.aliases();
  std::unordered_map<std::string, Values> seen;
  const auto changes = [&](const Value& v) { return aliases.may_change(v); };
  // Two results that the caller gets, or that are written, must stay two.
  const auto is_own = [&](const Value& v) {
    return symbol_of(v) == kNoSymbol || aliases.has_visible_layout(v) || aliases.reaches_output(v);
  };
  rewriter.run([&](Node& node) {
    if (node.outputs.empty() || node.op->has(Tag::random) || std::ranges::any_of(node.inputs, changes) ||
        std::ranges::any_of(node.outputs, is_own))
      return false;
    Key key(node);
    if (!key.complete) return false;
    const auto [place, added] = seen.try_emplace(std::move(key.bytes), node.outputs);
    if (added || place->second.size() != node.outputs.size()) return false;
    for (size_t i = 0; i < node.outputs.size(); ++i) rewriter.forward(node.outputs[i], place->second[i]);
    return true;
  });
}

}  // namespace taper::detail
