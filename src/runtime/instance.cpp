#include "runtime/instance.h"

#include "autograd/tape.h"
#include "base/optional_parts.h"
#include "compiler/executor.h"
#include "compiler/passes.h"
#include "core/autocast.h"
#include "formats/pickle.h"
#include "formats/pt2.h"
#include "formats/zip.h"
#include "onnx/export.h"
#include "runtime/executable.h"
#include "runtime/modes.h"
#include "runtime/packing.h"

namespace taper::detail {
namespace {

// Enough for both modes, each with and without substitutes.
constexpr size_t kMostExecutables = 4;

Exported read_program_file(const Bytes& bytes, const LoadOptions& options) {
  const bool is_packed = is_packed_file(bytes);
  check(!is_packed || options.model.empty(), "a .taper file holds one program, so `model` must not be given");
  Exported model = is_packed
                       ? if_built<kLoadsTaper>(
                             ".taper files",
                             [&] { return read_packed_file(bytes, optimizer_fingerprint(), options.verify); })
                       : if_built<kLoadsPt2>(".pt2 archives",
                                             [&] { return read_pt2(bytes, options.model, options.verify); });
  if (!options.precision) return model;
  check(options.precision == DType::float32 || options.precision == DType::bfloat16,
        "the precision must be float32 or bfloat16, not {}", *options.precision);
  const std::optional<DType> wanted = options.precision == DType::float32 ? std::nullopt : options.precision;
  if (std::exchange(model.precision, wanted) != wanted) model.optimized.reset();
  return model;
}

// The copies on a program's GPU of inputs that were given on the CPU.
class Visitors {
 public:
  Visitors(Values& inputs, Device device) {
    for (Value& input : inputs) {
      for_tensors(input, [&](Tensor& t) {
        if (t.device() == device) return;
        check(t.device() == Device(), "an input is on {}, but the program is on {}. Move one with .to()",
              t.device(), device);
        const Tensor original = std::exchange(t, t.to(device));
        visits_.push_back({original, t, storage_of(t)->stamp()});
      });
    }
  }

  // Those that the program wrote.
  void send_back() const {
    for (const auto& [original, copy, stamp] : visits_) {
      if (storage_of(copy)->stamp() != stamp) original.copy_(copy);
    }
  }

 private:
  struct Visit {
    Tensor original, copy;
    uint64_t stamp;
  };
  std::vector<Visit> visits_;
};

}  // namespace

struct Instance::Shared {
  std::shared_ptr<Executable> current(const Variant& variant, const TensorList& weights,
                                      const TensorList& substitutes) {
    const std::lock_guard lock(mutex);
    for (const auto& [mode, executable] : executables) {
      if (mode == variant && executable->suits(weights, substitutes) && executable->is_current())
        return executable;
    }
    // The old packed weights go first. Those of weights that are now trained will never serve again.
    std::erase_if(executables, [&](const auto& entry) {
      return !entry.second->is_current() || (substitutes.empty() && entry.first == variant);
    });
    if (executables.size() == kMostExecutables) executables.erase(executables.begin());
    std::optional<Graph> ready =
        model.optimized ? std::exchange(model.optimized, std::nullopt) : std::nullopt;
    if (!ready) restore_weights();
    const auto made =
        std::make_shared<Executable>(model, variant, state, weights, substitutes, optimize, std::move(ready));
    return executables.emplace_back(variant, made).second;
  }

  void restore_weights() const {
    if (model.restore_weights) about(path, model.restore_weights);
  }

  Exported model;
  std::string path;
  bool optimize = true;
  Device device;
  Storages state;
  std::atomic<bool> has_warned = false;
  Mutex mutex;
  std::vector<std::pair<Variant, std::shared_ptr<Executable>>> executables;
};

Exported read_exported(const std::string& path, const LoadOptions& options) {
  return about(path, [&] { return read_program_file(read_file(path, options.mmap), options); });
}

Program load_bytes(const Bytes& bytes, const std::string& name, const LoadOptions& options) {
  const Span span(profiler::Kind::compilation, "taper::load");
  return about(name, [&] {
    const Turn turn(checked_threads(options.threads, 0));
    Exported model = read_program_file(bytes, options);
    check_has_checksums(!options.verify || !model.lacks_checksums);
    return Program(std::make_shared<Instance>(std::move(model), name, options));
  });
}

Instance::Instance(Exported model, const std::string& path, const LoadOptions& options)
    : threads(options.threads),
      shared_(std::make_shared<Shared>()),
      is_training_(model.starts_training.value_or(model.is_training)) {
  const Autocast off(autocast_type, std::nullopt);
  if (!options.optimize || options.device != Device()) model.optimized.reset();
  shared_->model = std::move(model);
  shared_->path = path;
  shared_->optimize = options.optimize;
  const std::set<std::string>& missing = shared_->model.missing_operators;
  const bool is_for_gpu =
      std::ranges::any_of(std::array{"cudnn", "miopen", "flash_attention", "efficient_attention"},
                          [&](const char* word) { return join(missing).find(word) != std::string::npos; });
  check(missing.empty(), "the model needs {} that {} does not have: {}{}",
        missing.size() == 1 ? "an operator" : format("{} operators", missing.size()),
        is_selective() ? "this selective build of Taper" : "Taper", join(missing),
        is_for_gpu ? ". Export it on the CPU, or without run_decompositions()" : "");
  shared_->state = find_state(shared_->model, shared_->model.graph);
  // A file has its state whole, unless it is damaged.
  const auto is_mapped = [](const Storage* storage) { return storage->external || storage->size == 0; };
  if (!std::ranges::all_of(shared_->state, is_mapped)) shared_->restore_weights();
  for (const Weight& weight : shared_->model.weights) weights_.push_back(bare(weight.tensor));
  copy_state(TensorList(weights_));
  track(false);
  if (options.device.is_meta()) {
    for (const Tensor& t : weights_)
      (stand_ins_.emplace_back(outline(t))).impl_().tracking = t.impl_().tracking;
  } else {
    move_to(options.device);
    shared_->current({is_training_, shared_->model.precision, options.device}, weights_, {})
        ->compiled()
        .inference();
  }
}

Instance::Instance(const Instance& other)
    : threads(other.threads.load()),
      shared_(other.shared_),
      weights_(other.weights_),
      stand_ins_(other.stand_ins_),
      is_training_(other.is_training()) {
  const std::lock_guard lock(other.state_mutex_);
  copy_state(other.weights_);
  track(true);
}

Instance::~Instance() = default;

// Whole storages are copied, so that views of one stay views of one.
void Instance::copy_state(const TensorList& from) {
  std::map<const Storage*, std::shared_ptr<Storage>> copies;
  for (size_t i = 0; i < from.size(); ++i) {
    if (!shared_->state.contains(storage_of(model().weights[i].tensor))) continue;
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
  shared_->restore_weights();
  const std::lock_guard lock(state_mutex_);
  TensorList copies;
  for (Mover move(device); const Tensor& t : weights_) copies.push_back(move(t));
  if (device.is_gpu()) accelerator()->synchronize(device);
  shared_->executables.clear();
  shared_->model.optimized.reset();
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
  shared_->restore_weights();
  const std::lock_guard lock(shared_->mutex);
  const Tensor& weight = (stand_ins_.empty() ? weights_ : stand_ins_)[index];
  Tensor& handle = handles_[index];
  if (!handle.defined() || (stand_ins_.empty() && view_key(handle) != view_key(weight))) {
    (handle = bare(weight)).impl_().tracking = weight.impl_().tracking;
    handle.impl_().is_parameter = model().weights[index].kind == Weight::Kind::parameter;
  }
  return handle;
}

std::string Instance::set_training(bool training) {
  return about(path(), [&] {
    if (training != is_training_) graph_in_mode(model(), training);  // It may refuse.
    is_training_ = training;
    const std::string caveat = training ? training_caveat(model()) : "";
    return caveat.empty() || shared_->has_warned.exchange(true) ? "" : path() + ": " + caveat;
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
    check(path.ends_with(".pt2") || path.ends_with(".taper") || path.ends_with(".onnx"),
          "the name must end in .pt2, .taper or .onnx");
    const NoGrad no_grad;
    const Autocast off(autocast_type, std::nullopt);
    const Scoped no_mode(Mode::current, nullptr);
    const std::lock_guard lock(state_mutex_);
    if (path.ends_with(".onnx"))
      return onnx::write_model(onnx::export_model(snapshot(), graph_in_mode(model(), is_training_)), path);
    AtomicFile file(path);
    if (path.ends_with(".pt2")) {
      write_pt2(model(), weights_on_cpu(), file);
    } else {
      const Exported present = snapshot();
      TensorList constants;
      for (const Weight& weight : present.weights) constants.push_back(weight.tensor);
      Storages state = find_state(present, present.graph);
      Executable executable(present, {is_training_, present.precision}, state, constants, {}, true);
      state.merge(find_state(present, graph_in_mode(present, is_training_)));
      std::optional<Graph> optimized = executable.compiled().optimized_graph();
      write_packed_file(present,
                        optimized ? pack_for_file(std::move(*optimized), present, state) : OptimizedForFile(),
                        file);
    }
    file.commit();
  });
}

Exported Instance::snapshot() const {
  Exported present = model();
  present.restore_weights = nullptr;
  present.starts_training = is_training_;
  present.payloads.clear();
  if (!is_training_)
    std::erase_if(present.warnings,
                  [](const std::string& w) { return w.starts_with("the model was exported in training"); });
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

const TensorList& Instance::weights() const { return shared_->restore_weights(), weights_; }

void Instance::reset() {
  const std::lock_guard lock(state_mutex_);
  Storages done;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Storage* loaded = storage_of(model().weights[i].tensor);
    if (!shared_->state.contains(loaded) || !done.insert(loaded).second) continue;
    note_write(weights_[i].impl_().storage);
    copy_bytes(storage_of(weights_[i])->data, device(), loaded->data, {}, loaded->size);
  }
}

Values Instance::run(Values leaves, const TensorList& substitutes) {
  const Eagerly eagerly;
  const Span span(profiler::Kind::program, path());
  return about(path(), [&] {
    const DefaultFloats floats;
    const std::optional<DType> low = AutocastBlocks::current().on(shared_->device);
    const Variant variant{is_training_, low ? low : model().precision, shared_->device};
    const Scoped no_blocks(autocast_blocks, AutocastBlocks());
    const Autocast off(autocast_type, std::nullopt);
    const Signature& signature = model().signature;
    signature.check_inputs(leaves);
    for (size_t i = leaves.size(); i-- > 0;) {
      if (signature.inputs[i].is_constant) leaves.erase(leaves.begin() + static_cast<ptrdiff_t>(i));
    }
    const auto has_no_data = [](const Value& v) { return v.is<Tensor>() && is_meta(v.get<Tensor>()); };
    if (!stand_ins_.empty() || std::ranges::any_of(leaves, has_no_data))
      return run_on_shapes(std::move(leaves), substitutes, variant.precision);
    if (grad_enabled && is_tracked(leaves)) shared_->restore_weights();
    std::unique_lock lock(state_mutex_, std::defer_lock);
    const std::shared_ptr<Executable> executable = shared_->current(variant, weights_, substitutes);
    if (executable->writes_weights()) lock.lock();
    const Turn turn(threads);
    const Visitors visitors(leaves, variant.device);
    Values outputs = executable->run(weights_, substitutes, std::move(leaves));
    visitors.send_back();
    return outputs;
  });
}

// Weights that have data keep it, and their gradients too: only their outlines take part.
Values Instance::run_on_shapes(Values inputs, const TensorList& substitutes,
                               std::optional<DType> precision) const {
  Values all;
  for (size_t i = 0; i < weights_.size(); ++i)
    all.emplace_back(!substitutes.empty() && substitutes[i].defined() ? substitutes[i]
                     : stand_ins_.empty()                             ? weights_[i]
                                                                      : stand_ins_[i]);
  all.insert(all.end(), inputs.begin(), inputs.end());
  for (Value& value : all)
    for_tensors(value, [](Tensor& t) { t = is_meta(t) ? t : outline(t).requires_grad_(is_tracked(t)); });
  const Scoped without_data(shapes_only, true);
  Graph graph = graph_in_mode(model(), is_training_);
  if (precision) apply_autocast(graph, *precision);
  return Interpreter(std::move(graph)).run(all);
}

Values Instance::leaves_for(const TensorList& inputs) const {
  const Signature& signature = model().signature;
  if (std::ssize(inputs) != std::ranges::count(signature.inputs, false, &Signature::Input::is_constant)) {
    const std::vector<std::string> names = signature.input_names();
    fail_type("{}: the model takes {} inputs ({}), but was given {}", path(), names.size(), join(names),
              inputs.size());
  }
  Values leaves;
  leaves.reserve(signature.inputs.size());
  for (auto next = inputs.begin(); const Signature::Input& input : signature.inputs) {
    if (input.is_constant) {
      leaves.push_back(input.example);
      continue;
    }
    const Tensor& given = *next++;
    leaves.push_back(input.example.is<Scalar>() && given.defined() && given.numel() == 1 ? Value(given.item())
                                                                                         : Value(given));
  }
  return leaves;
}

Values Instance::leaves_for(const TensorDict& inputs) const {
  const std::vector<std::string> names = model().signature.input_names();
  for (const auto& [name, tensor] : inputs) {
    if (std::ranges::count(names, name) == 0)
      fail_type("{}: the model has no input '{}'. Its inputs are: {}", path(), name, join(names));
  }
  TensorList ordered;
  for (const std::string& name : names) {
    if (!inputs.contains(name))
      fail_type("{}: input '{}' is missing. The inputs are: {}", path(), name, join(names));
    ordered.push_back(inputs.at(name));
  }
  return leaves_for(ordered);
}

Values Instance::sample_leaves() const {
  return about(path(), [&] {
    const std::vector<Signature::Input>& inputs = model().signature.inputs;
    check(inputs.empty() || model().sample_inputs.size > 0,
          "the archive holds no sample inputs, so inputs must be given");
    Values leaves;
    if (inputs.empty()) return leaves;
    for (const auto& [name, value] : about("the sample inputs", [&] {
           return if_built<kLoadsPt>(".pt files", [&] { return read_torch_file(model().sample_inputs); })
               .leaves;
         })) {
      leaves.push_back(value.is<Tensor>() ? Value(value.get<Tensor>().clone()) : value);
    }
    check(leaves.size() == inputs.size(),
          "the archive's sample inputs do not match its signature, so inputs must be given");
    for (size_t i = 0; i < inputs.size(); ++i)
      leaves[i] = inputs[i].is_constant ? inputs[i].example : leaves[i];
    return leaves;
  });
}

bool Instance::is_optimized() const { return shared_->optimize; }
const std::string& Instance::path() const { return shared_->path; }
const Exported& Instance::model() const { return shared_->model; }
PlanSummary Instance::plan() const {
  return about(path(), [&] {
    const auto executable =
        shared_->current({is_training_, model().precision, shared_->device}, weights_, {});
    const Runner& runner = executable->compiled().inference();
    const Scoped where(inner_device, shared_->device);
    return summarize_plans(runner.interpreter());
  });
}

}  // namespace taper::detail
