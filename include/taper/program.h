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
class ProgramSession;
}
namespace nn {
class Module;
}

// Options of load().
struct LoadOptions {
  // The name of the program to load from an archive that has several.
  std::string model = {};
  // If false, the graph runs as it was exported, node by node.
  bool optimize = true;
  // Maps the file instead of reading it. The program starts sooner, and processes share its pages. The file
  // must then stay unchanged while the program lives. By default a file is read, and an embedded model stays
  // in place.
  std::optional<bool> mmap = {};
  // The device that holds the weights and runs the program.
  Device device = {};
  // Compares a mapped file with its checksums, and refuses a file that has none. A file that is read is
  // always compared.
  bool verify = false;
  // The maximum number of threads for one call. 0 means the process's number.
  int threads = 0;
  // bfloat16 runs the program under autocast, and float32 runs it as exported. A .taper file stores a
  // default.
  std::optional<DType> precision = {};
  // Allows train() and gradients even though the export lost something that they need, such as attention
  // dropout.
  bool approximate_training = false;
  // Keeps Program::warnings() from being printed on standard error.
  bool quiet = false;
  // Makes each parameter require grad, unless it was frozen when the model was exported or saved.
  bool trainable = false;
};

// A loaded model. Copies of a Program refer to the same program. Any number of threads may call a program at
// once. If the program has state, such as a key-value cache, their calls take turns.
class Program {
 public:
  // Runs the model. Inputs are in the order of input_names(), and outputs in the order of output_names(),
  // with all nesting flattened. A number is a tensor of one element, and an output of None is an undefined
  // tensor. An input that has a default, such as token_type_ids, may be undefined or left off the end.
  TensorList operator()(const TensorList& inputs) const;
  TensorList operator()(std::initializer_list<Tensor> inputs) const { return (*this)(TensorList(inputs)); }
  // Runs the model on inputs that are given by name.
  TensorList operator()(const TensorDict& inputs) const;
  TensorList operator()(std::initializer_list<TensorDict::value_type> inputs) const {
    return (*this)(TensorDict(inputs));
  }

  // Returns the names of the inputs.
  std::vector<std::string> input_names() const;
  // Returns the names of the outputs.
  const std::vector<std::string>& output_names() const;
  // Returns the extra files that were stored in the archive, by name.
  const std::map<std::string, std::string>& extra_files() const;
  // Returns the likely oversights in the export, such as a model that was left in training mode.
  const std::vector<std::string>& warnings() const;

  // These return the parameters, without and with their names. The tensors share memory with the program, so
  // a write to one changes later results. Tied weights appear once.
  TensorList parameters() const;
  TensorDict named_parameters() const;
  // Returns the buffers, which share memory with the program.
  TensorDict named_buffers() const;
  // Returns the parameters and persistent buffers, which share memory with the program. Tied weights appear
  // under each of their names.
  TensorDict state_dict() const;
  // Copies values into the weights. On any mismatch it throws Error and changes nothing. With `strict`, the
  // names must be exactly those of state_dict().
  IncompatibleKeys load_state_dict(const TensorDict& state, bool strict = true) const;

  // Sets requires_grad on all parameters. After loading, none requires grad without `trainable`.
  const Program& requires_grad_(bool requires_grad = true) const;
  // Removes the gradients of all parameters.
  void zero_grad() const;
  // Switches to training mode, or with false to eval mode. It throws Error if the export has lost a part of
  // that mode. A program starts in the mode that it was exported in.
  const Program& train(bool mode = true) const;
  // Switches to eval mode. It throws Error if the program would stay random.
  const Program& eval() const { return train(false); }
  // Returns whether the program is in training mode.
  bool training() const;
  // Writes a .pt2, .taper or .onnx file, by the path's extension, with the present weights and state. The
  // file appears whole or not at all.
  void save(const std::string& path) const;

  // Sets the maximum number of threads for a call of this program or its backward pass. 0 means the process's
  // number.
  void set_num_threads(int count) const;
  // Returns the maximum number of threads for a call.
  int get_num_threads() const;

  // Returns the device that the program runs on. On a GPU, a call copies its inputs there, and leaves its
  // outputs there.
  Device device() const;
  // Moves the weights and the state in place. The program must have no clones, and no call in progress.
  const Program& to(Device device) const;
  // Converts the floating-point weights in place. The program then takes and returns that dtype.
  const Program& to(DType dtype) const;

  // A program is a tree of the modules that it was exported from. A
  // part can be read, frozen, set to its own mode and called, for as long as the program lives. The name of
  // the root is empty.
  nn::Module get_submodule(std::string_view name) const;
  // Returns all modules with their names, starting with the root.
  std::vector<std::pair<std::string, nn::Module>> named_modules() const;
  // Returns the root's children with their names.
  std::vector<std::pair<std::string, nn::Module>> named_children() const;
  // Replaces a part by any module, whose result may have another shape.
  void set_submodule(std::string_view name, const nn::Module& module) const;

  // Returns a program that shares the weights, and has its own copy of the present state.
  Program clone() const;
  // Restores the state to its values at load. State that only training writes, such as running statistics, is
  // restored only in training mode.
  void reset() const;

  // For Taper's own use.
  explicit Program(std::shared_ptr<detail::ProgramSession> session) : shared_(std::move(session)) {}
  detail::ProgramSession& session_() const { return *shared_; }

 private:
  std::shared_ptr<detail::ProgramSession> shared_;
};

// Loads a .pt2 archive from torch.export.save, or a .taper file.
Program load(const std::string& path, const LoadOptions& options = {});

// Loads a .pt2 or .taper file from memory. The bytes are copied.
Program load_from_memory(const void* data, size_t size, const LoadOptions& options = {});

namespace func {
// Calls the program with `tensors` in place of the parameters and buffers that have the same names.
TensorList functional_call(const Program& program, const TensorDict& tensors, const TensorList& inputs);
}  // namespace func

}  // namespace taper
