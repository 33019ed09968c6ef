// The backward pass: it runs the tape's steps on the calling thread, latest first.
#include <taper/autograd.h>
#include <taper/ops.h>

#include <queue>
#include <unordered_map>

#include "autograd/saved.h"
#include "core/promotion.h"

namespace taper::detail {
namespace {

std::atomic<bool> detects_anomalies{false};

constinit thread_local std::vector<std::function<void(bool)>>* callbacks = nullptr;  // Of the outermost pass.
constinit thread_local bool is_for_all_leaves = false;

// A gradient in the shape and type of what it belongs to.
Tensor conformed(Tensor grad, const Tensor& like, const Backward& from) {
  if (grad.shape() != like.shape()) {
    bool fits = grad.dim() >= like.dim();
    for (int64_t d = 1; fits && d <= like.dim(); ++d)
      fits = like.size(-d) == 1 || like.size(-d) == grad.size(-d);
    if (!fits)
      fail("{} gave a gradient of shape {} for a tensor of {}", from.name(), grad.shape(), like.shape());
    grad = sum_to(grad, like);
  }
  if (is_complex(grad.dtype()) && !is_complex(like.dtype())) grad = real(grad);
  if (grad.dtype() != like.dtype()) grad = grad.to(like.dtype());
  if (!is_meta(grad) && grad.device() != home_of(like)) grad = grad.to(home_of(like));
  if (grad.impl_().symbol != kNoSymbol) grad.impl_().dynamic_dims = like.impl_().dynamic_dims;
  return grad;
}

class Pass {
 public:
  // With no `targets`, every leaf is one. Unless it `accumulates`, their gradients are returned.
  Pass(const TensorList& roots, const TensorList& targets, bool accumulates)
      : accumulates_(accumulates), found_(targets.size()) {
    std::ranges::for_each(targets, watched_edge);
    for (const Tensor& t : roots) {
      roots_.push_back(edge_of(t));
      check(roots_.back().node != nullptr,
            "output {} does not require grad, so there is nothing to differentiate. Call requires_grad_() on "
            "the inputs or parameters first, and compute it outside no_grad",
            roots_.size() - 1);
    }
    std::vector<Task*> all;
    const auto reach = [&](const Edge& edge) -> Task& {
      const auto [place, added] = tasks_.try_emplace(edge.node.get());
      if (added) all.push_back(&(place->second = {edge.node, TensorList(edge.node->outputs.size())}));
      return place->second;
    };
    for (const Edge& edge : roots_) reach(edge);
    for (size_t i = 0; i < all.size(); ++i) {
      for (const Edge& edge : all[i]->step->inputs) {
        Task* next = all[i]->next.emplace_back(edge.node ? &reach(edge) : nullptr);
        if (next) ++next->waits_for;
      }
    }
    for (size_t i = 0; i < targets.size(); ++i) {
      const Edge edge = edge_of(targets[i]);
      check(edge.node != nullptr, "input {} does not require grad", i);
      if (const auto task = tasks_.find(edge.node.get()); task != tasks_.end())
        task->second.targets.emplace_back(edge.index, i);
    }
    // Into an order in which each step comes after those that read it, and then back through that.
    std::erase_if(all, [](const Task* task) { return task->waits_for > 0; });
    for (size_t i = 0; i < all.size(); ++i) {
      for (Task* next : all[i]->next) {
        if (next && --next->waits_for == 0) all.push_back(next);
      }
    }
    std::ranges::reverse(all);
    for (Task* task : all) {
      for (Task*& next : task->next) {
        if (next && !next->runs && next->targets.empty()) next = nullptr;
        if (next) {
          ++next->waits_for;
          task->runs = true;
        }
      }
      if (task->step->is_leaf()) task->runs = accumulates && (targets.empty() || !task->targets.empty());
    }
  }

  TensorList run(const TensorList& seeds, bool retain) && {
    for (size_t i = 0; i < roots_.size(); ++i) add(tasks_[roots_[i].node.get()], roots_[i].index, seeds[i]);
    for (auto& [step, task] : tasks_) {
      if (task.waits_for == 0 && (task.runs || !task.targets.empty())) ready_.push(&task);
    }
    while (!ready_.empty()) {
      Task& task = *ready_.top();
      ready_.pop();
      visit(task, retain);
    }
    return std::move(found_);
  }

 private:
  struct Task {
    std::shared_ptr<Backward> step;
    TensorList grads;
    std::vector<Task*> next = {};                         // By input. Null where no gradient is wanted.
    std::vector<std::pair<size_t, size_t>> targets = {};  // An output, and its place among the targets.
    int64_t waits_for = 0;
    bool runs = false;
  };
  // Leaves go first, which frees their gradients' memory early.
  struct Order {
    bool operator()(const Task* a, const Task* b) const {
      return std::pair(a->step->is_leaf(), a->step->sequence) <
             std::pair(b->step->is_leaf(), b->step->sequence);
    }
  };

  static void add(Task& task, size_t index, Tensor grad) {
    Tensor& total = task.grads[index];
    total =
        total.defined() ? conformed(total + grad, task.step->outputs[index], *task.step) : std::move(grad);
  }

  void visit(Task& task, bool retain) {
    const Backward& step = *task.step;
    const DispatchGuard here(dispatch_state().with_sources(step.is_leaf() ? nullptr : &step.places));
    const Span span(profiler::Kind::backward, profiler_hooks() ? step.name() : "",
                    step.is_leaf() ? -1 : static_cast<int64_t>(step.sequence));
    finish(task);
    if (task.runs) advance(task, retain);
  }

  // The gradients of a step's outputs are complete.
  void finish(Task& task) {
    Backward& step = *task.step;
    for (const auto& hook : std::vector(step.hooks)) {
      Tensor& grad = task.grads[hook->index];
      const auto function = hook->function;  // It may remove itself.
      const Tensor changed = function && grad.defined() ? function(grad) : Tensor();
      if (!changed.defined()) continue;
      check(changed.shape() == grad.shape() && changed.dtype() == grad.dtype(),
            "a hook returned {} of shape {} for a gradient that is {} of shape {}", changed.dtype(),
            changed.shape(), grad.dtype(), grad.shape());
      grad = changed;
    }
    for (const auto& [index, keeper] : step.retained) {
      const std::shared_ptr<Leaf> leaf = keeper.lock();
      if (leaf && accumulates_ && task.grads[index].defined()) leaf->apply({task.grads[index]}, {}, leaf);
    }
    for (const auto& [index, place] : task.targets) {
      if (!accumulates_) found_[place] = task.grads[index];
    }
  }

  // To the step of input `i`. It returns whether that now has all of its own.
  static bool hand_on(const Backward& step, size_t i, Task& next, Tensor grad) {
    if (grad.defined()) {
      if (detects_anomalies && !is_meta(grad) && !dispatch_state().mode && any(grad != grad).item<bool>()) {
        fail("the gradient of {} holds a NaN, for its input {}{}{}", step.name(), i,
             step.origin.empty() ? "" : ". It was called from:\n", step.origin);
      }
      const size_t index = step.inputs[i].index;
      add(next, index, conformed(std::move(grad), next.step->outputs[index], step));
    }
    return --next.waits_for == 0;
  }

  // A leaf that someone listens to, and that waits for nothing else.
  static bool is_eager_for_gradient(const Task* task) {
    return task && task->runs && task->waits_for == 1 && task->step->is_leaf() &&
           !dispatch_state().grad_enabled && !static_cast<const Leaf&>(*task->step).listeners.empty();
  }

  void advance(Task& task, bool retain) {
    Backward& step = *task.step;
    std::vector<bool> needs;
    std::vector<bool> is_eager;
    for (const Task* next : task.next) needs.push_back(next != nullptr);
    if (std::ranges::any_of(task.next, is_eager_for_gradient))
      std::ranges::transform(task.next, std::back_inserter(is_eager), is_eager_for_gradient);
    const auto take = [&](size_t i, Tensor grad) {
      Task& leaf = *std::exchange(task.next[i], nullptr);
      hand_on(step, i, leaf, std::move(grad));
      visit(leaf, retain);
    };
    const OutputReadyCallback early{is_eager, take};
    TensorList grads(needs.size());
    if (std::ranges::any_of(task.grads, &Tensor::defined))
      grads = step.apply_early(std::move(task.grads), needs, task.step, is_eager.empty() ? nullptr : &early);
    if (!retain) step.release();
    for (size_t i = 0; i < needs.size(); ++i) {
      if (Task* next = task.next[i]; next && hand_on(step, i, *next, std::move(grads[i]))) ready_.push(next);
    }
  }

  bool accumulates_;
  std::vector<Edge> roots_;
  std::unordered_map<const Backward*, Task> tasks_;
  std::priority_queue<Task*, std::vector<Task*>, Order> ready_;
  TensorList found_;
};

TensorList differentiate(const TensorList& outputs, const TensorList& inputs,
                         const autograd::Options& options, bool accumulates) {
  const Eagerly eagerly;
  const DispatchGuard guard(dispatch_state().for_backward(options.create_graph));
  const ThreadScope turn;
  Pass pass(outputs, inputs, accumulates);
  TensorList seeds = options.grad_outputs;
  check(seeds.empty() || seeds.size() == outputs.size(), "there are {} gradients for {} outputs",
        seeds.size(), outputs.size());
  seeds.resize(outputs.size());
  for (size_t i = 0; i < seeds.size(); ++i) {
    const Tensor& output = outputs[i];
    if (!seeds[i].defined()) {
      check(output.numel() == 1 && !is_complex(output.dtype()),
            "output {} is {} of shape {}. Only a real scalar needs no gradient to be given", i,
            output.dtype(), output.shape());
      seeds[i] = ones_like(output);
    }
    check(seeds[i].shape() == output.shape() && is_complex(seeds[i].dtype()) == is_complex(output.dtype()),
          "output {} is {} of shape {}, but its gradient is {} of shape {}", i, output.dtype(),
          output.shape(), seeds[i].dtype(), seeds[i].shape());
    if (seeds[i].dtype() != output.dtype()) seeds[i] = seeds[i].to(output.dtype());
  }
  std::vector<std::function<void(bool)>> own;
  TensorList found;
  size_t called = 0;
  try {
    {
      const Scoped outermost(callbacks, callbacks ? callbacks : &own);
      const Scoped whole(is_for_all_leaves, accumulates && inputs.empty());
      found = std::move(pass).run(seeds, options.retain_graph.value_or(options.create_graph));
    }
    while (called < own.size()) own[called++](true);
  } catch (...) {
    while (called < own.size()) own[called++](false);
    throw;
  }
  return found;
}

}  // namespace

bool is_in_backward() { return callbacks != nullptr; }
bool reaches_all_leaves() { return is_for_all_leaves; }
void after_backward(std::function<void(bool)> callback) { callbacks->push_back(std::move(callback)); }

TensorList pull_back(FunctionRef<Tensor(const TensorList&)> forward, const TensorList& inputs,
                     const Tensor& grad) {
  const bool create_graph = dispatch_state().grad_enabled;
  const DispatchGuard guard(dispatch_state().with_grad(true).with_packer(nullptr));
  TensorList own;
  TensorList targets;
  for (const Tensor& t : inputs) {
    own.push_back(!t.defined() ? t : create_graph && is_tracked(t) ? t.alias() : bare(t).requires_grad_());
    if (t.defined()) targets.push_back(own.back());
  }
  const bool records = create_graph && (is_tracked(inputs) || is_tracked(grad));
  const TensorList found = differentiate({forward(own)}, targets, {{grad}, {}, records}, false);
  for (auto next = found.begin(); Tensor & t : own) {
    if (t.defined()) t = next++->defined() ? next[-1] : zeros_like(t);
  }
  return own;
}

}  // namespace taper::detail

namespace taper::autograd {

void backward(const TensorList& outputs, const Options& options, const TensorList& inputs) {
  for (const Tensor& t : inputs) {
    if (t.requires_grad()) t.retain_grad();
  }
  detail::differentiate(outputs, inputs, options, true);
}

TensorList grad(const TensorList& outputs, const TensorList& inputs, const Options& options) {
  detail::check(!inputs.empty(), "there are no inputs to differentiate by");
  TensorList grads = detail::differentiate(outputs, inputs, options, false);
  for (size_t i = 0; i < grads.size(); ++i) {
    detail::check(grads[i].defined() || options.allow_unused,
                  "the outputs do not depend on input {}. Pass allow_unused=True if that is expected", i);
  }
  return grads;
}

void set_detect_anomaly(bool enabled) { detail::detects_anomalies = enabled; }
bool is_anomaly_enabled() { return detail::detects_anomalies.load(std::memory_order_relaxed); }

}  // namespace taper::autograd
