// The backward pass. It runs the tape's nodes on the calling thread, newest first.
#include <taper/autograd.h>
#include <taper/ops.h>

#include <array>
#include <memory_resource>
#include <queue>
#include <unordered_map>

#include "autograd/saved.h"
#include "core/promotion.h"

namespace taper::detail {
namespace {

std::atomic<bool> detects_anomalies{false};

using FinalCallbacks = std::vector<std::function<void(bool has_succeeded)>>;
// Those of this thread's outermost backward pass. Null outside one.
constinit thread_local FinalCallbacks* final_callbacks = nullptr;
constinit thread_local bool is_for_all_leaves = false;

// Gives a gradient the shape, type and device of the tensor that it belongs to. `from` computed it.
Tensor conform_gradient(Tensor grad, const Tensor& like, const BackwardNode& from) {
  if (grad.shape() != like.shape()) {
    bool is_broadcast = grad.dim() >= like.dim();
    for (int64_t d = 1; is_broadcast && d <= like.dim(); ++d)
      is_broadcast = like.size(-d) == 1 || like.size(-d) == grad.size(-d);
    if (!is_broadcast)
      fail("{} gave a gradient of shape {} for a tensor of {}", from.name(), grad.shape(), like.shape());
    grad = sum_to(grad, like);
  }
  if (is_complex(grad.dtype()) && !is_complex(like.dtype())) grad = real(grad);
  if (grad.dtype() != like.dtype()) grad = grad.to(like.dtype());
  if (!is_meta(grad) && grad.device() != home_of(like)) grad = grad.to(home_of(like));
  if (grad.impl_().symbol != kNoSymbol) grad.impl_().dynamic_dims = like.impl_().dynamic_dims;
  return grad;
}

// One backward pass. The constructor finds the nodes that lie between the roots and the targets. run() then
// runs each node once all the nodes that contribute to its gradients have run.
class BackwardPass {
 public:
  // With no `targets`, every leaf is a target. If the pass `accumulates`, the targets' gradients are added to
  // their `grad`. Otherwise run() returns them.
  BackwardPass(const TensorList& roots, const TensorList& targets, bool accumulates)
      : accumulates_(accumulates), target_grads_(targets.size()) {
    // This can change a target's history, so it must come before the graph is walked.
    std::ranges::for_each(targets, watched_edge);
    for (const Tensor& t : roots) {
      roots_.push_back(edge_of(t));
      check(roots_.back().node != nullptr,
            "output {} does not require grad, so there is nothing to differentiate. Call requires_grad_() on "
            "the inputs or parameters first, and compute it outside no_grad",
            roots_.size() - 1);
    }
    std::vector<Task*> tasks = create_tasks();
    mark_targets(targets);
    sort_topologically(tasks);
    prune(tasks, targets.empty());
  }

  // `seeds` are the gradients of the roots.
  TensorList run(const TensorList& seeds, bool retain_graph) && {
    for (size_t i = 0; i < roots_.size(); ++i)
      add_gradient(tasks_[roots_[i].node.get()], roots_[i].index, seeds[i]);
    for (auto& [node, task] : tasks_) {
      if (task.dependencies == 0 && task.is_needed()) ready_.push(&task);
    }
    while (!ready_.empty()) {
      Task& task = *ready_.top();
      ready_.pop();
      run_task(task, retain_graph);
    }
    return std::move(target_grads_);
  }

 private:
  static constexpr size_t kUsualTasks = 32;

  struct Target {
    size_t output;    // Of the node.
    size_t position;  // In the list of targets.
  };

  // What this pass knows of a node.
  struct Task {
    bool is_needed() const { return runs || !targets.empty(); }

    std::shared_ptr<BackwardNode> node;
    // By output: the sum of the gradients that have arrived.
    TensorList grads;
    // By input: the task that the gradient goes to, or null if none is wanted.
    std::vector<Task*> next = {};
    std::vector<Target> targets = {};
    // How many gradients have yet to arrive.
    int64_t dependencies = 0;
    // Whether the node's apply() is needed.
    bool runs = false;
  };

  // Leaves run first, which frees their incoming gradients early. Other nodes run newest first.
  struct RunsLater {
    bool operator()(const Task* a, const Task* b) const {
      return std::pair(a->node->is_leaf(), a->node->sequence) <
             std::pair(b->node->is_leaf(), b->node->sequence);
    }
  };

  // Creates a task for each node that the roots reach, and counts the edges into each.
  std::vector<Task*> create_tasks() {
    std::vector<Task*> tasks;
    tasks.reserve(kUsualTasks);
    const auto task_for = [&](const Edge& edge) {
      const auto [entry, is_new] = tasks_.try_emplace(edge.node.get());
      Task* task = &entry->second;
      if (is_new) {
        *task = {edge.node, TensorList(edge.node->outputs.size())};
        tasks.push_back(task);
      }
      return task;
    };
    for (const Edge& edge : roots_) task_for(edge);
    for (size_t i = 0; i < tasks.size(); ++i) {  // The list grows meanwhile.
      tasks[i]->next.reserve(tasks[i]->node->inputs.size());
      for (const Edge& edge : tasks[i]->node->inputs) {
        Task* next = edge.node ? task_for(edge) : nullptr;
        tasks[i]->next.push_back(next);
        if (next) ++next->dependencies;
      }
    }
    return tasks;
  }

  void mark_targets(const TensorList& targets) {
    for (size_t i = 0; i < targets.size(); ++i) {
      const Edge edge = edge_of(targets[i]);
      check(edge.node != nullptr, "input {} does not require grad", i);
      if (const auto found = tasks_.find(edge.node.get()); found != tasks_.end())
        found->second.targets.push_back({edge.index, i});
    }
  }

  // Puts each task after all those that send it a gradient. This counts every `dependencies` down to 0.
  static void sort_topologically(std::vector<Task*>& tasks) {
    std::erase_if(tasks, [](const Task* task) { return task->dependencies > 0; });
    for (size_t i = 0; i < tasks.size(); ++i) {
      for (Task* next : tasks[i]->next) {
        if (!next) continue;
        --next->dependencies;
        if (next->dependencies == 0) tasks.push_back(next);
      }
    }
  }

  // Works from the leaves to the roots. It cuts the edges that lead to no target, and counts the others.
  void prune(const std::vector<Task*>& sorted, bool targets_all_leaves) const {
    for (size_t i = sorted.size(); i > 0; --i) {
      Task& task = *sorted[i - 1];
      for (Task*& next : task.next) {
        if (next && !next->is_needed()) next = nullptr;
        if (!next) continue;
        ++next->dependencies;
        task.runs = true;
      }
      if (task.node->is_leaf()) task.runs = accumulates_ && (targets_all_leaves || !task.targets.empty());
    }
  }

  static void add_gradient(Task& task, size_t output, Tensor grad) {
    Tensor& total = task.grads[output];
    if (total.defined())
      total = conform_gradient(total + grad, task.node->outputs[output], *task.node);
    else
      total = std::move(grad);
  }

  void run_task(Task& task, bool retain_graph) {
    const BackwardNode& node = *task.node;
    const DispatchGuard guard(dispatch_state().with_sources(node.is_leaf() ? nullptr : &node.sources));
    const Span span(profiler::Kind::backward, profiler_hooks() ? node.name() : "",
                    node.is_leaf() ? -1 : static_cast<int64_t>(node.sequence));
    run_hooks(task);
    store_gradients(task);
    if (task.runs) propagate(task, retain_graph);
  }

  static void run_hooks(Task& task) {
    // A hook may add or remove hooks, so both the list and each function are copied.
    for (const auto& hook : std::vector(task.node->hooks)) {
      Tensor& grad = task.grads[hook->index];
      const auto function = hook->function;
      if (!function || !grad.defined()) continue;
      const Tensor replacement = function(grad);
      if (!replacement.defined()) continue;
      check(replacement.shape() == grad.shape() && replacement.dtype() == grad.dtype(),
            "a hook returned {} of shape {} for a gradient that is {} of shape {}", replacement.dtype(),
            replacement.shape(), grad.dtype(), grad.shape());
      grad = replacement;
    }
  }

  // Gives the finished gradients of a node's outputs to retain_grad(), or to the caller of run().
  void store_gradients(const Task& task) {
    if (!accumulates_) {
      for (const Target& target : task.targets) target_grads_[target.position] = task.grads[target.output];
      return;
    }
    for (const auto& [output, keeper] : task.node->retained) {
      const std::shared_ptr<AccumulateGrad> leaf = keeper.lock();
      if (leaf && task.grads[output].defined()) leaf->apply({task.grads[output]}, {}, leaf);
    }
  }

  // Sends the gradient of one of the node's inputs to `next`. Returns whether `next` now has all its
  // gradients.
  static bool send_gradient(const BackwardNode& node, size_t input, Task& next, Tensor grad) {
    if (grad.defined()) {
      const bool can_inspect =
          detects_anomalies && !is_meta(grad) && !dispatch_state().mode && !is_batched(grad);
      if (can_inspect && any(grad != grad).item<bool>()) {
        fail("the gradient of {} holds a NaN, for its input {}{}{}", node.name(), input,
             node.origin.empty() ? "" : ". It was called from:\n", node.origin);
      }
      const size_t output = node.inputs[input].index;
      add_gradient(next, output, conform_gradient(std::move(grad), next.node->outputs[output], node));
    }
    --next.dependencies;
    return next.dependencies == 0;
  }

  // True for a leaf that has a listener and lacks only one more gradient. Accumulating that gradient early
  // lets data parallelism overlap its reduction with the rest of a long node.
  static bool wants_gradient_early(const Task* task) {
    return task && task->runs && task->dependencies == 1 && task->node->is_leaf() &&
           !dispatch_state().grad_enabled &&
           !static_cast<const AccumulateGrad&>(*task->node).listeners.empty();
  }

  // Applies the node, and sends its inputs' gradients on.
  void propagate(Task& task, bool retain_graph) {
    BackwardNode& node = *task.node;
    std::vector<bool> needs;
    for (const Task* next : task.next) needs.push_back(next != nullptr);
    std::vector<bool> wanted_early;
    if (std::ranges::any_of(task.next, wants_gradient_early))
      std::ranges::transform(task.next, std::back_inserter(wanted_early), wants_gradient_early);
    const auto accumulate_now = [&](size_t input, Tensor grad) {
      Task& leaf = *std::exchange(task.next[input], nullptr);
      send_gradient(node, input, leaf, std::move(grad));
      run_task(leaf, retain_graph);
    };
    const OutputReadyCallback early{wanted_early, accumulate_now};
    TensorList grads(needs.size());
    if (std::ranges::any_of(task.grads, &Tensor::defined)) {
      if (!retain_graph) node.expect_release();
      grads =
          node.apply_early(std::move(task.grads), needs, task.node, wanted_early.empty() ? nullptr : &early);
    }
    if (!retain_graph) node.release();
    for (size_t i = 0; i < needs.size(); ++i) {
      Task* next = task.next[i];
      if (!next) continue;
      const bool is_ready = send_gradient(node, i, *next, std::move(grads[i]));
      if (is_ready) ready_.push(next);
    }
  }

  bool accumulates_;
  std::vector<Edge> roots_;
  // The tasks all end together, and those of a small model need no allocation.
  std::array<std::byte, 4096> first_block_;
  std::pmr::monotonic_buffer_resource memory_{first_block_.data(), first_block_.size()};
  std::pmr::unordered_map<const BackwardNode*, Task> tasks_{kUsualTasks, &memory_};
  std::priority_queue<Task*, std::vector<Task*>, RunsLater> ready_;
  TensorList target_grads_;
};

// Checks the gradients that the caller gave for the outputs, and supplies 1 for a scalar that has none.
TensorList seed_gradients(const TensorList& outputs, TensorList seeds) {
  check(seeds.empty() || seeds.size() == outputs.size(), "there are {} gradients for {} outputs",
        seeds.size(), outputs.size());
  seeds.resize(outputs.size());
  for (size_t i = 0; i < seeds.size(); ++i) {
    const Tensor& output = outputs[i];
    Tensor& seed = seeds[i];
    if (!seed.defined()) {
      check(output.numel() == 1 && !is_complex(output.dtype()),
            "output {} is {} of shape {}. Only a real scalar needs no gradient to be given", i,
            output.dtype(), output.shape());
      seed = ones_like(output);
    }
    check(seed.shape() == output.shape() && is_complex(seed.dtype()) == is_complex(output.dtype()),
          "output {} is {} of shape {}, but its gradient is {} of shape {}", i, output.dtype(),
          output.shape(), seed.dtype(), seed.shape());
    if (seed.dtype() != output.dtype()) seed = seed.to(output.dtype());
  }
  return seeds;
}

TensorList run_backward(const TensorList& outputs, const TensorList& inputs, const autograd::Options& options,
                        bool accumulates) {
  const EagerScope eagerly;
  if (dispatch_state().transform || is_transformed(outputs))
    return transform_hooks()->run_backward(outputs, inputs, options, accumulates);
  return run_backward_pass(outputs, inputs, options, accumulates);
}

}  // namespace

TensorList run_backward_pass(const TensorList& outputs, const TensorList& inputs,
                             const autograd::Options& options, bool accumulates) {
  const DispatchGuard guard(dispatch_state().for_backward(options.create_graph));
  const ThreadScope threads;
  BackwardPass pass(outputs, inputs, accumulates);
  const TensorList seeds = seed_gradients(outputs, options.grad_outputs);

  // A nested pass leaves this empty, as its callbacks go to the outermost one.
  FinalCallbacks callbacks;
  size_t next_callback = 0;
  // Each callback runs once, even if an earlier one throws.
  const auto run_callbacks = [&](bool has_succeeded) {
    while (next_callback < callbacks.size()) callbacks[next_callback++](has_succeeded);
  };
  TensorList grads;
  try {
    {
      const Scoped outermost(final_callbacks, final_callbacks ? final_callbacks : &callbacks);
      const Scoped all_leaves(is_for_all_leaves, accumulates && inputs.empty());
      grads = std::move(pass).run(seeds, options.retain_graph.value_or(options.create_graph));
    }
    run_callbacks(true);
  } catch (...) {
    run_callbacks(false);
    throw;
  }
  return grads;
}

bool is_in_backward() { return final_callbacks != nullptr; }
bool reaches_all_leaves() { return is_for_all_leaves; }
void after_backward(std::function<void(bool)> callback) { final_callbacks->push_back(std::move(callback)); }

TensorList pull_back(FunctionRef<Tensor(const TensorList&)> forward, const TensorList& inputs,
                     const Tensor& grad) {
  if (dispatch_state().transform) return transform_hooks()->pull_back(forward, inputs, grad);
  const bool create_graph = dispatch_state().grad_enabled;
  const DispatchGuard guard(dispatch_state().with_grad(true).with_packer(nullptr));
  // The inner pass stops at these new handles. For a higher derivative they stay connected to the inputs.
  TensorList handles(inputs.size());
  TensorList targets;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& t = inputs[i];
    if (!t.defined()) continue;
    handles[i] = create_graph && is_tracked(t) ? t.alias() : bare(t).requires_grad_();
    targets.push_back(handles[i]);
  }
  const bool records = create_graph && (is_tracked(inputs) || is_tracked(grad));
  const TensorList target_grads = run_backward({forward(handles)}, targets, {{grad}, {}, records}, false);
  TensorList grads(inputs.size());
  size_t target = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) continue;
    grads[i] = target_grads[target].defined() ? target_grads[target] : zeros_like(handles[i]);
    ++target;
  }
  return grads;
}

}  // namespace taper::detail

namespace taper::autograd {

void backward(const TensorList& outputs, const Options& options, const TensorList& inputs) {
  for (const Tensor& t : inputs) {
    if (t.requires_grad()) t.retain_grad();
  }
  detail::run_backward(outputs, inputs, options, true);
}

TensorList grad(const TensorList& outputs, const TensorList& inputs, const Options& options) {
  detail::check(!inputs.empty(), "there are no inputs to differentiate by");
  TensorList grads = detail::run_backward(outputs, inputs, options, false);
  for (size_t i = 0; i < grads.size(); ++i) {
    detail::check(grads[i].defined() || options.allow_unused,
                  "the outputs do not depend on input {}. Pass allow_unused=True if that is expected", i);
  }
  return grads;
}

void set_detect_anomaly(bool enabled) { detail::detects_anomalies = enabled; }
bool is_anomaly_enabled() { return detail::detects_anomalies.load(std::memory_order_relaxed); }

}  // namespace taper::autograd
