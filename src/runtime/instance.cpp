#include "runtime/instance.h"

#include "autograd/tape.h"
#include "compiler/passes/passes.h"
#include "core/dispatch/autocast.h"
#include "formats/pt2/modes.h"
#include "runtime/inputs.h"
#include "runtime/modes.h"
#include "runtime/saving.h"

namespace taper::detail {
namespace {

void check_has_operators(const Exported& model) {
  const std::set<std::string>& missing = model.missing_operators;
  const bool is_for_gpu =
      std::ranges::any_of(std::array{"cudnn", "miopen", "flash_attention", "efficient_attention"},
                          [&](const char* word) { return join(missing).find(word) != std::string::npos; });
  check(missing.empty(), "the model needs {} that {} does not have: {}{}",
        missing.size() == 1 ? "an operator" : format("{} operators", missing.size()),
        is_selective() ? "this selective build of Taper" : "Taper", join(missing),
        is_for_gpu ? ". Export it on the CPU, or without run_decompositions()" : "");
}

}  // namespace

struct Instance::Shared {
  Shared(Exported exported, std::string name, bool optimized)
      : store(std::exchange(exported.tilings, {})),
        model(std::move(exported)),
        state(model),
        path(std::move(name)),
        optimize(optimized) {}

  WeightStore store;
  const Exported model;
  const State state;
  const std::string path;
  const bool optimize;
  Device device;
  ExecutableCache executables;
};

Instance::Instance(Exported model, const std::string& path, const LoadOptions& options)
    : threads(options.threads), is_training_(model.starts_training.value_or(model.is_training)) {
  const DispatchGuard guard(dispatch_state().without_autocast());
  check_has_operators(model);
  std::optional<Graph> ready = std::exchange(model.optimized, std::nullopt);
  if (!options.optimize || !backend_of(options.device).capabilities.packs_weights) ready.reset();
  shared_ = std::make_shared<Shared>(std::move(model), path, options.optimize);
  // A file has its state whole, unless it is damaged.
  const auto is_whole = [](const Storage* storage) { return storage->external || storage->size == 0; };
  if (!std::ranges::all_of(shared_->state.all, is_whole)) shared_->store.restore();
  for (const Weight& weight : shared_->model.weights) weights_.push_back(bare(weight.tensor));
  copy_state(TensorList(weights_));
  track(false);
  if (options.device.is_meta()) {
    for (const Tensor& t : weights_)
      (stand_ins_.emplace_back(outline(t))).impl_().tracking = t.impl_().tracking;
    return;
  }
  move_to(options.device);
  const Variant variant{is_training_, shared_->model.precision, options.device};
  executable(variant, {}, {options.optimize, std::move(ready), &shared_->store})->compiled().inference();
}

Instance::Instance(const Instance& other)
    : threads(other.threads.load()),
      shared_(other.shared_),
      weights_(other.weights_),
      stand_ins_(other.stand_ins_),
      executables_(shared_->executables.copy_of(other.executables_)),
      is_training_(other.is_training()) {
  const std::lock_guard lock(other.state_mutex_);
  copy_state(other.weights_);
  track(true);
}

Instance::~Instance() = default;

std::shared_ptr<Executable> Instance::executable(const Variant& variant, const TensorList& substitutes,
                                                 Executable::Options options) const {
  return shared_->executables.find_or_make(executables_, variant, weights_, substitutes, [&] {
    const TensorList& values = options.ready ? weights_ : weights();  // Optimizing reads them.
    return std::make_shared<Executable>(model(), variant, shared_->state, values, substitutes,
                                        std::move(options));
  });
}

// Whole storages are copied, so that views of one stay views of one.
void Instance::copy_state(const TensorList& from) {
  std::map<const Storage*, std::shared_ptr<Storage>> copies;
  for (size_t i = 0; i < from.size(); ++i) {
    if (!shared_->state.all.contains(storage_of(model().weights[i].tensor))) continue;
    const Storage& source = *storage_of(from[i]);
    std::shared_ptr<Storage>& copy = copies[&source];
    if (!copy) copy = source.copy();
    weights_[i] = make_view(Geometry(from[i]));
    weights_[i].impl_().storage = copy;
  }
}

Device Instance::device() const { return stand_ins_.empty() ? shared_->device : stand_ins_[0].device(); }

void Instance::move_to(Device device) {
  if (device == this->device()) return;
  const Eagerly eagerly;
  check(!device.is_meta() && stand_ins_.empty(), "a loaded program cannot move to or from the meta device");
  check(shared_.use_count() == 1,
        "a program cannot move while it has clones. Move it first, and then clone it");
  const std::lock_guard lock(state_mutex_);
  TensorList copies;
  for (Mover move(device); const Tensor& t : weights()) copies.push_back(move(t));
  backend_of(device).synchronize(device);
  executables_.clear();
  shared_->device = device;
  for (size_t i = 0; i < weights_.size(); ++i) {
    storage_of(copies[i])->writes = storage_of(weights_[i])->stamp();
    const Scoped unanchored(variable_of(weights_[i]).anchored, false);
    set_data(weights_[i], copies[i]);
    if (handles_[i].defined()) become(handles_[i], copies[i]);
  }
}

TensorList Instance::weights_on_cpu() const {
  TensorList copies;
  for (Mover move({}); const Tensor& t : weights()) copies.push_back(move(t));
  return copies;
}

// Tied weights are one leaf.
void Instance::track(bool state_only) {
  std::map<std::string, std::shared_ptr<Tracking>> leaves;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Tensor& t = weights_[i];
    if (state_only && t.impl_().tracking) continue;
    variable_of(t).anchored = true;
    if (t.numel() > 0) t.impl_().tracking = leaves.try_emplace(view_key(t), t.impl_().tracking).first->second;
  }
  handles_.resize(weights_.size());
}

// Changing a handle's shape in place cannot change the program's.
Tensor Instance::handle(size_t index) const {
  const Tensor& weight = (stand_ins_.empty() ? weights() : stand_ins_)[index];
  const std::lock_guard lock(handles_mutex_);
  Tensor& handle = handles_[index];
  if (!handle.defined() || (stand_ins_.empty() && view_key(handle) != view_key(weight))) {
    (handle = bare(weight)).impl_().tracking = weight.impl_().tracking;
    handle.impl_().is_parameter = model().weights[index].kind == Weight::Kind::parameter;
  }
  return handle;
}

void Instance::set_training(bool training) {
  about(path(), [&] {
    check_mode(model(), training);
    if (!training && is_training_ && model().is_training) graph_in_mode(model(), training);  // It may refuse.
    is_training_ = training;
  });
}

TensorList Instance::substitutes_for(const TensorDict& tensors, bool tie_weights) const {
  TensorList substitutes(weights_.size());
  for (const auto& [name, tensor] : tensors) {
    const auto index = std::ranges::find(model().weights, name, &Weight::name) - model().weights.begin();
    check(index < std::ssize(weights_), "{}: there is no parameter or buffer '{}'", path(), name);
    const Tensor& weight = weights_[index];
    check(tensor.shape() == weight.shape() && tensor.dtype() == weight.dtype() &&
              (!is_meta(tensor) || !stand_ins_.empty()),
          "{}: '{}' must hold {} of shape {}, not {} of shape {}", path(), name, weight.dtype(),
          weight.shape(), tensor.dtype(), tensor.shape());
    check(is_meta(tensor) || tensor.device() == weight.device(), "{}: '{}' must be on {}, not on {}", path(),
          name, weight.device(), tensor.device());
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (weights_[i].impl_().tracking != weight.impl_().tracking) continue;
      check(tie_weights || std::cmp_equal(i, index),
            "{}: '{}' and '{}' were exported as one weight, and cannot be untied", path(), name,
            model().weights[i].name);
      check(!substitutes[i].defined() || is_same(substitutes[i], tensor),
            "{}: '{}' is tied to a weight that was given another value", path(), name);
      substitutes[i] = tensor;
    }
  }
  return substitutes;
}

void Instance::save(const std::string& path) const {
  about(path, [&] {
    const DispatchGuard guard(dispatch_state().for_internal_work());
    const std::lock_guard lock(state_mutex_);
    save_program(snapshot(), path);
  });
}

Exported Instance::snapshot() const {
  Exported present = model();
  present.starts_training = is_training_;
  present.payloads.clear();
  warn_of_training(present, is_training_);
  std::map<const Storage*, std::shared_ptr<Storage>> own;
  for (size_t i = 0; const Tensor& t : weights_on_cpu()) {
    const std::shared_ptr<Storage>& storage = t.impl_().storage;
    std::shared_ptr<Storage>& made = own[storage.get()];
    if (!made) made = std::make_shared<Storage>(Bytes{storage->data, storage->size, storage});
    Tensor& weight = present.weights[i++].tensor;
    if (const auto payload = model().payloads.find(storage_of(weight)); payload != model().payloads.end())
      present.payloads[made.get()] = payload->second;
    (weight = make_view(Geometry(t))).impl_().storage = made;
  }
  return present;
}

const TensorList& Instance::weights() const {
  shared_->store.restore();
  return weights_;
}

// In eval mode, the statistics that training or load_state_dict() left are weights like any other.
void Instance::reset() {
  const Storages& state = is_training_ ? shared_->state.all : shared_->state.exported;
  const std::lock_guard lock(state_mutex_);
  Storages done;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Storage* loaded = storage_of(model().weights[i].tensor);
    if (!state.contains(loaded) || !done.insert(loaded).second) continue;
    const Write write(weights_[i].impl_().storage);
    copy_bytes(storage_of(weights_[i])->data, device(), loaded->data, {}, loaded->size);
  }
}

Values Instance::run(Values leaves, const TensorList& substitutes, bool training) {
  const Eagerly eagerly;
  const Span span(profiler::Kind::program, path());
  return about(path(), [&] {
    const DefaultFloats floats;
    const std::optional<DType> low = AutocastBlocks::current().on(shared_->device);
    const Variant variant{training, low ? low : model().precision, shared_->device};
    const DispatchGuard guard(dispatch_state().for_program());
    check_mode(model(), training);
    leaves = completed(std::move(leaves));
    const Signature& signature = signature_in_mode(model(), training);
    signature.check_inputs(leaves);
    for (size_t i = leaves.size(); i-- > 0;) {
      if (signature.inputs[i].is_constant) leaves.erase(leaves.begin() + static_cast<ptrdiff_t>(i));
    }
    const auto has_no_data = [](const Value& v) { return v.is<Tensor>() && is_meta(v.get<Tensor>()); };
    if (!stand_ins_.empty() || std::ranges::any_of(leaves, has_no_data))
      return run_on_shapes(std::move(leaves), substitutes, variant);
    if (dispatch_state().grad_enabled) {
      check_gradients(model(), training, [&](size_t i) {
        if (i >= weights_.size()) return is_tracked(std::span<const Value>(&leaves[i - weights_.size()], 1));
        return is_tracked(!substitutes.empty() && substitutes[i].defined() ? substitutes[i] : weights_[i]);
      });
      if (is_tracked(leaves)) shared_->store.restore();  // The gradient's graph is made from the weights.
    }
    std::unique_lock lock(state_mutex_, std::defer_lock);
    const std::shared_ptr<Executable> chosen = executable(variant, substitutes, {shared_->optimize});
    if (chosen->writes_weights()) lock.lock();
    const ThreadScope turn(threads);
    const StagedInputs staged(leaves, variant.device);
    Values outputs = chosen->run(weights_, substitutes, std::move(leaves));
    staged.send_back();
    return outputs;
  });
}

// Weights that have data keep it, and their gradients too: only their outlines take part.
Values Instance::run_on_shapes(Values inputs, const TensorList& substitutes, const Variant& variant) const {
  Values all;
  for (size_t i = 0; i < weights_.size(); ++i)
    all.emplace_back(!substitutes.empty() && substitutes[i].defined() ? substitutes[i]
                     : stand_ins_.empty()                             ? weights_[i]
                                                                      : stand_ins_[i]);
  all.insert(all.end(), inputs.begin(), inputs.end());
  for (Value& value : all)
    for_tensors(value, [](Tensor& t) { t = is_meta(t) ? t : outline(t).requires_grad_(is_tracked(t)); });
  const DispatchGuard without_data(dispatch_state().with_shapes_only(true));
  Graph graph = graph_in_mode(model(), variant.training);
  if (variant.precision) apply_autocast(graph, *variant.precision);
  return Interpreter(std::move(graph)).run(all);
}

Values Instance::completed(Values leaves) const {
  complete_inputs(model().signature, shared_->state.is_input_written, leaves);
  return leaves;
}

Values Instance::leaves_for(const TensorList& inputs) const {
  return about(path(), [&] { return completed(detail::leaves_for(model().signature, inputs)); });
}

Values Instance::leaves_for(const TensorDict& inputs) const {
  return about(path(), [&] { return completed(detail::leaves_for(model().signature, inputs)); });
}

Values Instance::sample_leaves() const {
  return about(path(), [&] { return detail::sample_leaves(model()); });
}

bool Instance::is_optimized() const { return shared_->optimize; }
const std::string& Instance::path() const { return shared_->path; }
const Exported& Instance::model() const { return shared_->model; }
const Signature& Instance::signature() const { return signature_in_mode(model(), is_training_); }

PlanSummary Instance::plan() const {
  return about(path(), [&] {
    const auto chosen =
        executable({is_training_, model().precision, shared_->device}, {}, {shared_->optimize});
    const Runner& runner = chosen->compiled().inference();
    const DispatchGuard where(dispatch_state().on_device(shared_->device));
    return summarize_plans(runner.interpreter());
  });
}

}  // namespace taper::detail
