// Loading and running an exported model.
#pragma once

#include <taper/io.h>
#include <taper/tensor.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace taper {

namespace detail {
class Instance;
}

struct LoadOptions {
  // Which of an archive's several programs.
  std::string model = {};
  // False runs the graph as it was exported, node by node.
  bool optimize = true;
  // True maps the file in place of reading it: the program starts at once, and processes share its pages.
  // The file must then stay as it is while the program lives. If it is not set, a file is read, and an
  // embedded model stays in place.
  std::optional<bool> mmap = {};
  // Where the weights go, and where it runs.
  Device device = {};
  // A file that is read is always compared with its checksums. This compares a mapped one too, and refuses a
  // file that has none.
  bool verify = false;
  // As for Program::set_num_threads().
  int threads = 0;
  // bfloat16 runs the program under autocast, and float32 as it was exported. A .taper file has a default.
  std::optional<DType> precision = {};
  // Allows train() and gradients where they lack something that the export lost, such as attention dropout.
  bool approximate_training = false;
  // Keeps Program::warnings() from being printed on standard error.
  bool quiet = false;
};

// Copies of a Program are the same program. Any number of threads may call it at once; if it has
// state, their calls take turns.
class Program {
 public:
  // Inputs in the order of input_names(), and outputs in that of output_names(), with all nesting
  // flattened. A number is a tensor of one element, and an output of None an undefined tensor. An input
  // that has a default, such as token_type_ids, may be undefined, or left off the end.
  TensorList operator()(const TensorList& inputs) const;
  TensorList operator()(std::initializer_list<Tensor> inputs) const { return (*this)(TensorList(inputs)); }
  // Inputs by name.
  TensorList operator()(const TensorDict& inputs) const;
  TensorList operator()(std::initializer_list<TensorDict::value_type> inputs) const {
    return (*this)(TensorDict(inputs));
  }

  std::vector<std::string> input_names() const;
  const std::vector<std::string>& output_names() const;
  // The archive's extra/ entries.
  const std::map<std::string, std::string>& extra_files() const;
  // What looks like an oversight in the export, such as a model left in training mode.
  const std::vector<std::string>& warnings() const;

  // These share memory with the program: a write to one changes later results. Tied weights appear
  // once among the parameters, and under each name in the state dict.
  TensorList parameters() const;
  TensorDict named_parameters() const;
  TensorDict named_buffers() const;
  TensorDict state_dict() const;
  // Copies the values in, or on any mismatch changes nothing. With `strict` the names must be exactly
  // those of state_dict().
  IncompatibleKeys load_state_dict(const TensorDict& state, bool strict = true) const;

  // Nothing requires grad until asked: all parameters by this, or each by its own.
  const Program& requires_grad_(bool requires_grad = true) const;
  void zero_grad() const;
  // A program starts in the mode that it was exported in. train() refuses if the export has lost a part of
  // training, and eval() if the program would stay random.
  const Program& train(bool mode = true) const;
  const Program& eval() const { return train(false); }
  bool training() const;
  // Writes .pt2, .taper or .onnx, by the extension, with the present weights and state. The file appears
  // whole or not at all.
  void save(const std::string& path) const;

  // The most threads that a call of this program, or its backward pass, uses. 0 is the process's number.
  void set_num_threads(int count) const;
  int get_num_threads() const;

  // On a GPU, a call copies its inputs there, and its outputs stay there.
  Device device() const;
  // Moves the weights and the state in place. No call may be running, and it must have no clones.
  const Program& to(Device device) const;

  // A program that shares the weights, and has its own copy of the present state.
  Program clone() const;
  // Puts the state back as it was loaded. What only training writes is put back only in training mode.
  void reset() const;

  // The members that end in an underscore are for Taper's own use.
  explicit Program(std::shared_ptr<detail::Instance> instance) : shared_(std::move(instance)) {}
  detail::Instance& instance_() const { return *shared_; }

 private:
  std::shared_ptr<detail::Instance> shared_;
};

// Opens a .pt2 archive from torch.export.save, or a .taper file.
Program load(const std::string& path, const LoadOptions& options = {});
// The same for an archive in memory, which is copied.
Program load_from_memory(const void* data, size_t size, const LoadOptions& options = {});

namespace func {
// Calls the program with those tensors in place of the parameters and buffers of those names.
TensorList functional_call(const Program& program, const TensorDict& tensors, const TensorList& inputs);
}  // namespace func

}  // namespace taper
