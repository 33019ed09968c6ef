#include "transforms/exported.h"

#include <deque>

#include "core/dispatch/schema.h"
#include "graph/aliases.h"
#include "graph/capture.h"
#include "op_args.h"
#include "transforms/forward.h"
#include "transforms/vmap.h"

namespace taper::detail {
namespace {

constexpr std::string_view kMarkerPrefix = "marker::";
constexpr AnyRules kMarkerRules{.tags = Tag::effect};

const std::deque<Op>& markers() {
  static const auto& ops = *[] {
    auto& schemas = *new std::deque<Schema>;  // Never freed, as other threads may load a model during exit.
    auto* made = new std::deque<Op>;
    for (const char* text : {
           "lazy_load_decompositions(int unused=0) -> ()",
           "_vmap_increment_nesting(SymInt batch_size, str randomness) -> ()",
           "_vmap_decrement_nesting(int unused=0) -> ()",
           "_add_batch_dim(Tensor self, int batch_dim, int level) -> Tensor",
           "_remove_batch_dim(Tensor self, int level, SymInt batch_size, int out_dim) -> Tensor",
           "_jvp_increment_nesting(int unused=0) -> ()",
           "_jvp_decrement_nesting(int unused=0) -> ()",
           "_enter_dual_level(int unused=0) -> ()",
           "_exit_dual_level(int? level=None) -> ()",
           "_make_dual(Tensor primal, Tensor tangent, int? level=None) -> Tensor",
           "_unpack_dual(Tensor dual, int? level=None) -> (Tensor, Tensor)",
           "_unwrap_for_grad(Tensor self, int level) -> Tensor",
         }) {
      const Schema& schema = schemas.emplace_back(format("{}{}", kMarkerPrefix, text));
      made->push_back(
          {schema.name, schema.text, schema.parameters, schema.returns, &kMarkerRules, nullptr, nullptr});
    }
    return made;
  }();
  return ops;
}

bool is_marker(const Node& node) { return node.op && node.op->rules == &kMarkerRules; }

func::Randomness randomness_named(std::string_view name) {
  if (name == "same") return func::Randomness::same;
  return name == "different" ? func::Randomness::different : func::Randomness::error;
}

// Runs a graph's nodes under the transforms that its markers begin, and captures the calls that come out.
class TransformLowering {
 public:
  explicit TransformLowering(Graph& graph) : graph_(graph), values_(graph.symbol_count()) {}
  TransformLowering(const TransformLowering&) = delete;
  TransformLowering& operator=(const TransformLowering&) = delete;
  ~TransformLowering() {
    for (; !active_.empty(); active_.pop_back()) active_.back()->end();
  }

  void run() {
    const Capture capture(graph_, nodes_, Capture::Depth::whole);
    for (Node& node : graph_.nodes) {
      substitute_all(node.inputs, values_);
      if (is_marker(node) || is_affected(node))
        on_behalf_of(node, [&] { replace(node); });
      else
        nodes_.push_back(std::move(node));
    }
    substitute_all(graph_.outputs, values_);
    check(active_.empty() && !has_wrapper(graph_.outputs), "a vmap or a jvp begins, but does not end");
    graph_.nodes = std::move(nodes_);
    const auto forget_tangents = [](Values& values) {
      for (Value& value : values)
        for_tensors(value, [](const Tensor& t) { t.impl_().transformed = nullptr; });
    };
    for (Node& node : graph_.nodes) forget_tangents(node.outputs);
  }

 private:
  template <class T>
  T& innermost() const {
    T* transform = active_.empty() ? nullptr : dynamic_cast<T*>(active_.back().get());
    check(transform != nullptr, "it stands outside the transform that it belongs to");
    return *transform;
  }

  bool has_tangent(const Values& values) const {
    bool found = false;
    for (const std::shared_ptr<Transform>& transform : active_) {
      auto* forward = dynamic_cast<ForwardMode*>(transform.get());
      if (!forward) continue;
      for (const Value& value : values) {
        for_tensors(value, [&](const Tensor& t) {
          found =
              found || forward->tangent_of(t).defined() || forward->tangent_of(unwrapped(t, true)).defined();
        });
      }
    }
    return found;
  }

  // Forward mode must see every view and write, since a tensor may get its first tangent through those.
  bool is_affected(const Node& node) const {
    if (has_wrapper(node.inputs) || has_tangent(node.inputs)) return true;
    return node.op && std::ranges::any_of(active_, [&](const std::shared_ptr<Transform>& transform) {
             return dynamic_cast<Vmap*>(transform.get()) ? is_random(node)
                                                         : may_alias(*node.op) || writes(node);
           });
  }

  void replace(const Node& node) {
    check(node.op != nullptr, "control flow inside vmap or jvp is not supported");
    // The reader adds these for a no_grad block, which must not stop a tangent.
    check(node.op != &op_detach::op || node.sources || !has_tangent(node.inputs),
          "a no_grad block inside jvp is not supported. Use detach() there");
    const size_t first = nodes_.size();
    Values results;
    try {
      if (is_marker(node))
        results = run_marker(node.op->name.substr(kMarkerPrefix.size()), node.inputs);
      else
        call(*node.op, node.inputs, results);
    } catch (const Undecided&) {
      fail("inside vmap or jvp it needs sizes that do not vary. Export the model with fixed sizes");
    }
    for (Node& made : std::span(nodes_).subspan(first)) inherit(made, node);
    check(results.size() == node.outputs.size(), "it has {} results, not {}", results.size(),
          node.outputs.size());
    for (size_t i = 0; i < results.size(); ++i) define(node.outputs[i], results[i]);
  }

  Values run_marker(std::string_view name, const Values& in) {
    const auto tensor = [&](size_t i) { return settled(in[i].get<Tensor>()); };
    if (name == "_vmap_increment_nesting") {
      begin(std::make_shared<Vmap>(in[0].as<Size>(), randomness_named(in[1].get<std::string>())));
    } else if (name == "_jvp_increment_nesting" || name == "_enter_dual_level") {
      begin(std::make_shared<ForwardMode>(/*is_block=*/true));
    } else if (name.ends_with("_decrement_nesting") || name == "_exit_dual_level") {
      innermost<Transform>().end();
      active_.pop_back();
    } else if (name == "_add_batch_dim") {
      return {innermost<Vmap>().add_batch_dim(tensor(0), in[1].as<int64_t>())};
    } else if (name == "_remove_batch_dim") {
      return {innermost<Vmap>().remove_batch_dim(tensor(0), in[3].as<int64_t>())};
    } else if (name == "_make_dual") {
      return {innermost<ForwardMode>().make_dual(tensor(0), tensor(1))};
    } else if (name == "_unpack_dual") {
      auto& forward = innermost<ForwardMode>();
      const Tensor tangent = forward.tangent_of(tensor(0));
      return {forward.primal_of(tensor(0)), tangent.defined() ? tangent : zeros_like(tensor(0))};
    } else if (name == "_unwrap_for_grad") {
      return {tensor(0)};
    }
    return {};
  }

  void begin(std::shared_ptr<Transform> transform) {
    constexpr size_t kMaxDepth = 16;  // Each transform makes several calls for one, and takes some stack.
    check(active_.size() < kMaxDepth, "transforms are nested more than {} deep", kMaxDepth);
    active_.push_back(std::move(transform));
    active_.back()->begin();
  }

  void inherit(Node& made, const Node& original) {
    Node like = original;
    like.op = made.op;
    like.inputs = std::move(made.inputs);
    like.outputs = std::move(made.outputs);
    made = std::move(like);
    for (const Value& output : made.outputs) {
      for_tensors(output, [&](const Tensor& t) {
        graph_.pinned[symbol_of(t)] = !may_alias(*made.op) && !writes(made) && is_dense(t);
      });
    }
  }

  // Makes `value` stand for what the file declared. The file knows best which sizes vary.
  void define(const Value& declared, const Value& value) {
    if (declared.is<TensorList>()) {
      const auto& list = declared.get<TensorList>();
      check(list.size() == value.get<TensorList>().size(),
            "it has another number of results than the file says");
      for (size_t i = 0; i < list.size(); ++i) define(list[i], value.get<TensorList>()[i]);
    }
    if (symbol_of(declared) == kNoSymbol) return;
    values_[symbol_of(declared)] = value;
    if (!declared.is<Tensor>()) return;
    const auto& expected = declared.get<Tensor>();
    const auto& t = value.get<Tensor>();
    check(t.dim() == expected.dim() && t.dtype() == expected.dtype(),
          "it gives {} of shape {}, not {} of shape {}", t.dtype(), t.shape(), expected.dtype(),
          expected.shape());
    uint64_t may_vary = expected.impl_().dynamic_dims;
    for (Tensor part = t;; part = unwrapped(part, false)) {
      part.impl_().dynamic_dims &= may_vary;
      if (!is_wrapper(part)) break;
      const auto& vmap = static_cast<const Vmap&>(*static_cast<const Link&>(*wrapper_link(part)).owner);
      may_vary = may_vary << 1 | (vmap.size().id_() != kNoSymbol ? 1 : 0);
    }
  }

  Graph& graph_;
  Values values_;  // By the symbols of the file's graph: what each has been replaced by.
  std::vector<Node> nodes_;
  std::vector<std::shared_ptr<Transform>> active_;
};

}  // namespace

const Op* find_transform_marker(std::string_view target) {
  for (const std::string_view home : {"torch._functorch.predispatch.", "aten::"}) {
    if (!target.starts_with(home)) continue;
    const auto name_of = [](const Op& op) { return op.name.substr(kMarkerPrefix.size()); };
    const auto found = std::ranges::find(markers(), target.substr(home.size()), name_of);
    if (found != markers().end()) return &*found;
  }
  return nullptr;
}

void lower_transforms(Graph& graph, std::set<std::string>& operators) {
  for (Node& node : graph.nodes) {
    for (Graph& block : node.blocks) lower_transforms(block, operators);
  }
  if (std::ranges::none_of(graph.nodes, is_marker)) return;
  const DispatchGuard guard(dispatch_state().for_internal_work());
  TransformLowering(graph).run();
  for (const Node& node : graph.nodes) {
    if (node.op && !node.op->name.starts_with("taper::")) operators.emplace(node.op->name);
  }
}

}  // namespace taper::detail
