#include "runtime/weights/session_weights.h"

#include "autograd/tape.h"

namespace taper::detail {

SessionWeights::SessionWeights(SharedProgram& shared) : shared_(&shared) {
  for (const Weight& weight : shared.model.weights) tensors_.push_back(bare(weight.tensor));
  copy_state();
  make_autograd_leaves();
}

SessionWeights::SessionWeights(const SessionWeights& other)
    : shared_(other.shared_), tensors_(other.tensors_), meta_tensors_(other.meta_tensors_) {
  copy_state();
  make_autograd_leaves();
}

// Replaces each tensor of the state by a copy. Whole storages are copied, so that two views of one storage
// remain views of one storage.
void SessionWeights::copy_state() {
  std::map<std::shared_ptr<Storage>, std::shared_ptr<Storage>> copies;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (!shared_->state.in_any_mode.contains(storage_of(shared_->model.weights[i].tensor))) continue;
    const std::shared_ptr<Storage> source = tensors_[i].impl_().storage;
    std::shared_ptr<Storage>& copy = copies[source];
    if (!copy) copy = source->copy();
    tensors_[i] = make_view(Geometry(tensors_[i]));
    tensors_[i].impl_().storage = copy;
  }
}

// Gives autograd metadata to each tensor that has none yet. Tied weights share theirs, and so are one leaf.
void SessionWeights::make_autograd_leaves() {
  std::map<std::string, std::shared_ptr<Tracking>> leaves;
  for (const Tensor& tensor : tensors_) {
    std::shared_ptr<Tracking>& tracking = tensor.impl_().tracking;
    if (tracking) continue;
    variable_of(tensor).anchored = true;
    if (tensor.numel() > 0) tracking = leaves.try_emplace(view_key(tensor), tracking).first->second;
  }
  handles_.resize(tensors_.size());
}

const TensorList& SessionWeights::values() const {
  for (const Tensor& tensor : tensors_) storage_of(tensor)->elements();
  return tensors_;
}

// A handle is a second tensor over the weight's memory, so that changing its shape in place cannot change the
// program. A handle that was changed in that way is replaced.
Tensor SessionWeights::handle(size_t index) const {
  const Tensor& weight = shown()[index];
  const std::lock_guard lock(handles_mutex_);
  Tensor& handle = handles_[index];
  if (!handle.defined() || (!is_meta() && view_key(handle) != view_key(weight))) {
    handle = bare(weight);
    handle.impl_().tracking = weight.impl_().tracking;
    handle.impl_().is_parameter = shared_->model.weights[index].kind == Weight::Kind::parameter;
  }
  return handle;
}

void SessionWeights::show_as_meta() {
  for (const Tensor& tensor : tensors_) {
    meta_tensors_.push_back(outline(tensor));
    meta_tensors_.back().impl_().tracking = tensor.impl_().tracking;
  }
}

TensorList SessionWeights::substitutes_for(const TensorDict& tensors, bool tie_weights) const {
  const std::vector<Weight>& weights = shared_->model.weights;
  const std::string& path = shared_->path;
  TensorList substitutes(tensors_.size());
  for (const auto& [name, tensor] : tensors) {
    const auto index = static_cast<size_t>(std::ranges::find(weights, name, &Weight::name) - weights.begin());
    check(index < tensors_.size(), "{}: there is no parameter or buffer '{}'", path, name);
    const Tensor& weight = tensors_[index];
    const bool has_data = !detail::is_meta(tensor);
    check(tensor.shape() == weight.shape() && tensor.dtype() == weight.dtype() && (has_data || is_meta()),
          "{}: '{}' must hold {} of shape {}, not {} of shape {}", path, name, weight.dtype(), weight.shape(),
          tensor.dtype(), tensor.shape());
    check(!has_data || tensor.device() == weight.device(), "{}: '{}' must be on {}, not on {}", path, name,
          weight.device(), tensor.device());
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const bool is_tied = tensors_[i].impl_().tracking == weight.impl_().tracking;
      if (!is_tied) continue;
      check(tie_weights || i == index, "{}: '{}' and '{}' were exported as one weight, and cannot be untied",
            path, name, weights[i].name);
      check(!substitutes[i].defined() || is_same(substitutes[i], tensor),
            "{}: '{}' is tied to a weight that was given another value", path, name);
      substitutes[i] = tensor;
    }
  }
  return substitutes;
}

void SessionWeights::reset(const Storages& storages) {
  Storages done;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const Storage* loaded = storage_of(shared_->model.weights[i].tensor);
    if (!storages.contains(loaded) || done.contains(loaded)) continue;
    done.insert(loaded);
    const Write write(tensors_[i].impl_().storage);
    copy_bytes(storage_of(tensors_[i])->data, shared_->device, loaded->data, Device(), loaded->size);
  }
}

void SessionWeights::rebind(const TensorList& copies) {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    // The copy keeps the weight's version, which tells whether the weight still has its loaded values.
    storage_of(copies[i])->writes = storage_of(tensors_[i])->stamp();
    const Scoped unanchored(variable_of(tensors_[i]).anchored, false);
    set_data(tensors_[i], copies[i]);
    if (handles_[i].defined()) become(handles_[i], copies[i]);
  }
}

void SessionWeights::adopt_handle(size_t index, const Tensor& tensor) {
  const Tensor old = handle(index);
  become(tensor, old);
  tensor.impl_().tracking = old.impl_().tracking;
  const std::lock_guard lock(handles_mutex_);
  handles_[index] = tensor;
}

void SessionWeights::adopt(SharedProgram& shared, const TensorList& handles) {
  for (const Tensor& tensor : tensors_) variable_of(tensor).anchored = false;
  tensors_.clear();
  for (size_t i = 0; i < handles.size(); ++i) {
    variable_of(handles[i]).anchored = true;
    handles[i].impl_().is_parameter = shared.model.weights[i].kind == Weight::Kind::parameter;
    tensors_.push_back(bare(handles[i]));
    tensors_.back().impl_().tracking = handles[i].impl_().tracking;
  }
  handles_ = handles;
  shared_ = &shared;
}

}  // namespace taper::detail
