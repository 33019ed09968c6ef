// A product with a constant weight takes in the pointwise nodes that follow it, in this order: constant
// scales and shifts for each channel (which is what a batch norm has become), a sum with another
// tensor, and an activation. All packed weights then go into one block of huge pages.
#include <taper/ops.h>

#include <map>
#include <tuple>

#include "compiler/passes.h"
#include "cpu/steps.h"
#include "graph/aliases.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// A pointwise node as its step sees it.
struct Pointwise {
  Step step;
  TensorList operands;
  double p, q;
};

std::optional<Pointwise> as_pointwise(const Node& node) {
  if (!node.op || node.autocast || !node.op->rules->map || node.outputs.size() != 1 ||
      !node.outputs[0].is<Tensor>())
    return std::nullopt;
  if (!std::ranges::all_of(node.inputs, [](const Value& v) { return v.is<Tensor>() || is_constant(v); }))
    return std::nullopt;
  std::optional<Pointwise> result;
  try {
    node.op->unbox(node.inputs.data(), [&](const AnyArgs& args) {
      if (node.op->rules->accepts && !node.op->rules->accepts(args)) return;
      const Map map = node.op->rules->map(args);
      result = {map.step, {}, map.p.to<double>(), map.q.to<double>()};
      for (const Tensor* operand : map.operands) {
        if (operand) result->operands.push_back(*operand);
      }
    });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a run reports it.
  }
  return result;
}

class Product {
 public:
  static bool can_pack(const Node& node) {
    const bool is_linear = node.op == &op_linear::op;
    if (node.autocast || node.outputs.size() != 1 || !node.outputs[0].is<Tensor>() ||
        (!is_linear && node.op != &op_convolution::op))
      return false;
    if (!std::ranges::all_of(std::span(node.inputs).subspan(1), is_constant)) return false;
    bool accepted = false;
    try {
      const Values examples = examples_of(node.inputs);
      Values results;
      call_meta(*node.op, examples, results);
      node.op->unbox(examples.data(), [&](const AnyArgs& args) { accepted = node.op->rules->accepts(args); });
      accepted = accepted && results[0].get<Tensor>().shape() == node.result().shape() &&
                 results[0].get<Tensor>().dtype() == node.result().dtype();
    } catch (const Error&) {
      return false;
    }
    return accepted && node.input("weight").get<Tensor>().numel() > 0;
  }

  explicit Product(const Node& node)
      : node_(node),
        weight_(node.input("weight").get<Tensor>()),
        bias_(node.input("bias").as<Tensor>()),
        result_(node.result()) {}

  const Tensor& result() const { return result_; }
  const Tensor& weight() const { return weight_; }
  const Tensor& scale() const { return scale_; }
  int64_t groups() const { return is_linear() ? 1 : node_.input("groups").as<int64_t>(); }

  // Takes in the only reader of the result, if it can.
  bool absorb(const Node& next) {
    const std::optional<Pointwise> step = as_pointwise(next);
    if (!step || activation_ != Step::identity || next.result().dtype() != result_.dtype() ||
        next.result().shape() != result_.shape())
      return false;
    if (step->operands.size() == 1) {
      activation_ = step->step;
      p_ = step->p;
      q_ = step->q;
    } else if (!absorb_affine(*step) && !absorb_residual(*step)) {
      return false;
    }
    result_ = next.result();
    return true;
  }

  Node packed_node(const Tensor& packed) const {
    Node node{is_linear() ? &op_packed_linear::op : &op_packed_convolution::op,
              {node_.inputs[0], packed, weight_.shape(),
               bias_.defined() ? bias_.to(DType::float32).contiguous() : bias_, residual_,
               static_cast<int64_t>(activation_), p_, q_},
              {result_},
              std::nullopt,
              node_.module};
    for (const char* name : {"stride", "padding", "dilation", "groups"}) {
      if (!is_linear()) node.inputs.push_back(node_.input(name));
    }
    return node;
  }

 private:
  bool is_linear() const { return node_.op == &op_linear::op; }
  bool is_result(const Tensor& t) const { return symbol_of(t) == symbol_of(result_); }

  // One finite value for each channel, if that is all that `t` is.
  Tensor per_channel(const Tensor& t) const {
    const int64_t from_end = is_linear() ? 1 : result_.dim() - 1;
    const int64_t channels = weight_.size(0);
    if (symbol_of(t) != kNoSymbol ||
        (t.numel() != 1 && (t.numel() != channels || t.dim() < from_end || t.size(-from_end) != channels)))
      return {};
    const Tensor values = t.flatten().to(DType::float32).expand({channels});
    return all(isfinite(values)).item<bool>() ? values : Tensor();
  }

  bool absorb_affine(const Pointwise& step) {
    const TensorList& x = step.operands;
    const bool is_sum = step.step == Step::add && step.p == 1;
    const bool has_both = step.step == Step::mul_add && step.p == 1 && !is_result(x[0]);
    if (residual_.defined() || (!is_sum && !has_both && step.step != Step::mul)) return false;
    const Tensor other = per_channel(is_result(x.back()) ? x[x.size() - 2] : x.back());
    const Tensor shift = is_sum ? other : has_both ? per_channel(x[0]) : Tensor();
    if (!other.defined() || (has_both && !shift.defined())) return false;
    if (!is_sum) {
      scale_ = scale_.defined() ? scale_ * other : other;
      if (bias_.defined()) bias_ = bias_ * other;
    }
    if (shift.defined()) bias_ = bias_.defined() ? bias_ + shift : shift;
    return true;
  }

  bool absorb_residual(const Pointwise& step) {
    if (residual_.defined() || step.step != Step::add || step.p != 1) return false;
    const Tensor& other = step.operands[is_result(step.operands[0]) ? 1 : 0];
    if (other.shape() != result_.shape() || is_wrapped(other)) return false;
    residual_ = other;
    return true;
  }

  Node node_;
  Tensor weight_, bias_, result_, scale_, residual_;
  Step activation_ = Step::identity;
  double p_ = 0, q_ = 0;
};

// The pages of a mapped weight are not needed once it is packed. Unwritten ones come back if they are.
void drop_pages(const Tensor& weight) {
  const Storage& storage = *storage_of(weight);
  if (storage.mapped && storage.stamp() == 0)
    drop_mapped_pages(pointer(weight), extent(weight.shape(), weight.strides()) * itemsize(weight.dtype()));
}

void pack_into(const Tensor& packed, const Product& product) {
  Tensor weight = product.weight();
  if (product.scale().defined())
    weight = weight * product.scale().view(Shape{-1} + Shape::filled(weight.dim() - 1, 1));
  op_pack_weight::rules.cpu(Context(), op_pack_weight::Args{{false}, weight, product.groups()}, packed);
  drop_pages(product.weight());
}

// A weight that several products use unscaled is packed once.
TensorList pack_all(const std::vector<Product>& products) {
  struct Job {
    const Product* product;
    Shape shape;
    int64_t offset;
  };
  std::vector<Job> jobs;
  std::vector<size_t> job_of;
  std::map<std::tuple<std::byte*, std::string, const void*>, size_t> known;
  int64_t total = 0;
  for (const Product& product : products) {
    const Tensor& w = product.weight();
    const std::string geometry = format("{} {} {} {}", w.shape(), w.strides(), w.dtype(), product.groups());
    const auto [place, added] = known.try_emplace(
        {pointer(w), geometry, product.scale().defined() ? &product : nullptr}, jobs.size());
    job_of.push_back(place->second);
    if (!added) continue;
    const Tensor example = pack_weight(example_of(w).get<Tensor>(), product.groups());
    jobs.push_back({&product, example.shape(), total});
    total += round_up(example.numel(), 16);
  }
  const Tensor block = allocate({{total}, DType::float32});
  const auto place_of = [&](const Job& job) {
    return block.narrow(0, job.offset, product(job.shape)).view(job.shape);
  };
  // Each thread takes a stretch of the block, so that two seldom fault on one page.
  Context().parallel_for(total, 1, [&](int64_t begin, int64_t end) {
    for (const Job& job : jobs) {
      const int64_t middle = job.offset + product(job.shape) / 2;
      if (middle >= begin && middle < end) pack_into(place_of(job), *job.product);
    }
  });
  TensorList packed;
  for (const size_t job : job_of) packed.push_back(place_of(jobs[job]));
  return packed;
}

}  // namespace

void fuse_and_pack(Graph& graph) {
  constexpr int64_t kUnread = -1;
  constexpr int64_t kShared = -2;
  const auto count = std::ssize(graph.nodes);
  std::vector<int64_t> reader(graph.symbol_count(), kUnread);
  std::vector<int64_t> writes_before(count + 1);
  for (int64_t i = 0; i < count; ++i) {
    for_symbols(graph.nodes[i].inputs,
                [&](Symbol symbol) { reader[symbol] = reader[symbol] == kUnread ? i : kShared; });
    writes_before[i + 1] = writes_before[i] + (writes(graph.nodes[i]) ? 1 : 0);
  }
  for_symbols(graph.outputs, [&](Symbol symbol) { reader[symbol] = kShared; });

  // A product moves down to the last node that it took in, so no write may lie between them.
  std::vector<Product> products;
  std::vector<int64_t> positions;
  std::vector<bool> taken(count);
  for (int64_t i = 0; i < count; ++i) {
    if (!Product::can_pack(graph.nodes[i])) continue;
    Product& product = products.emplace_back(graph.nodes[i]);
    int64_t last = i;
    for (;;) {
      taken[last] = true;
      const int64_t next = reader[symbol_of(product.result())];
      if (next < 0 || taken[next] || writes_before[next] != writes_before[i] ||
          !product.absorb(graph.nodes[next]))
        break;
      last = next;
    }
    positions.push_back(last);
  }

  const TensorList packed = pack_all(products);
  for (size_t i = 0; i < products.size(); ++i) {
    graph.nodes[positions[i]] = products[i].packed_node(packed[i]);
    taken[positions[i]] = false;
  }
  std::vector<Node> kept;
  for (int64_t i = 0; i < count; ++i) {
    if (!taken[i]) kept.push_back(std::move(graph.nodes[i]));
  }
  graph.nodes = std::move(kept);
}

}  // namespace taper::detail
