// One session's tensors for a model's weights.
#pragma once

#include <taper/io.h>

#include "runtime/shared_program.h"

namespace taper::detail {

// It has a tensor for each of the model's weights. A weight that the model writes is state, and the session
// has its own copy of it. Every other tensor is shared with the session's clones.
class SessionWeights {
 public:
  // Starts with the state as it was loaded.
  explicit SessionWeights(SharedProgram& shared);
  // Starts with a copy of the other's present state, which the caller must keep from changing meanwhile.
  SessionWeights(const SessionWeights& other);
  SessionWeights& operator=(const SessionWeights&) = delete;

  // Returns the tensors, and first unpacks all that are held only in packed form. That suits a caller that
  // will read them all.
  const TensorList& values() const;
  // Returns the same tensors, each of which is unpacked only when something reads it.
  const TensorList& without_values() const { return tensors_; }
  // Returns the user's handle to a weight. It is the same tensor each time, and shares the weight's gradient.
  Tensor handle(size_t index) const;

  // A program that was loaded on the meta device shows its user tensors without data in place of its weights.
  void show_as_meta();
  bool is_meta() const { return !meta_tensors_.empty(); }
  // Returns those tensors without data if there are any, and otherwise without_values().
  const TensorList& shown() const { return is_meta() ? meta_tensors_ : tensors_; }

  // Puts tensors by name into a list with an entry for each weight, which is undefined if none was given.
  // With `tie_weights`, a tensor also stands for each weight that is tied to the one that it names.
  TensorList substitutes_for(const TensorDict& tensors, bool tie_weights) const;
  // Copies the loaded values back into those of the state's storages that are in `storages`.
  void reset(const Storages& storages);
  // Makes each weight, and its handle, show the memory of its copy on another device.
  void rebind(const TensorList& copies);
  // Turns a tensor of a weight's shape and dtype into the user's handle to that weight.
  void adopt_handle(size_t index, const Tensor& tensor);
  // Takes `handles` as the user's handles to the weights of another model, and their memory as its own.
  void adopt(SharedProgram& shared, const TensorList& handles);

 private:
  void copy_state();
  void make_autograd_leaves();

  SharedProgram* shared_;
  TensorList tensors_;
  TensorList meta_tensors_;
  mutable TensorList handles_;
  mutable Mutex handles_mutex_;
};

}  // namespace taper::detail
