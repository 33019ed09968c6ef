#include "cli/inputs.h"

#include <taper/ops.h>

#include "runtime/instance.h"

namespace taper::cli {
namespace {

using namespace detail;

// A batch that may vary is cut to this size, which bounds the memory of a call.
constexpr int64_t kLargestBatch = 16;

// A bare tensor, a tuple or list of them, or what numpy.savez was given by position.
bool is_unnamed(const TensorDict& tensors, const Program& program) {
  const std::vector<std::string> inputs = program.input_names();
  for (size_t i = 0; const auto& [name, tensor] : tensors) {
    const bool is_made_up =
        name == std::to_string(i) || name == format("arr_{}", i) || (name == "tensor" && tensors.size() == 1);
    if (!is_made_up || std::ranges::count(inputs, name) > 0) return false;
    ++i;
  }
  return true;
}

// As they are, whatever their shapes.
Values read_leaves(const Program& program, const std::vector<std::string>& paths) {
  TensorDict named;
  TensorList positional;
  for (const std::string& path : paths) {
    const TensorDict tensors = load_tensors(path);
    if (is_unnamed(tensors, program)) {
      for (const auto& [name, tensor] : tensors) positional.push_back(tensor);
      continue;
    }
    for (const auto& [name, tensor] : tensors) {
      check(!named.contains(name), "{}: input '{}' is given twice", path, name);
      named[name] = tensor;
    }
  }
  if (named.empty()) return program.instance_().leaves_for(positional);
  size_t next = 0;
  for (const std::string& name : program.input_names()) {
    if (!named.contains(name) && next < positional.size()) named[name] = positional[next++];
  }
  check(next == positional.size(), "there are more input files than the model has inputs: {}",
        join(program.input_names()));
  return program.instance_().leaves_for(named);
}

bool accepts(const Signature& signature, const Values& leaves) {
  try {
    signature.check_inputs(leaves);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Program open_program(const Options& options) { return options.open(options.path, options.load); }

Values read_inputs(const Program& program, const std::vector<std::string>& paths) {
  return paths.empty() ? program.instance_().sample_leaves() : read_leaves(program, paths);
}

std::vector<Values> read_calls(const Program& program, const std::vector<std::string>& paths) {
  if (paths.empty()) return {};
  const Signature& signature = program.instance_().model().signature;
  const Values all = read_leaves(program, paths);
  const auto first =
      std::ranges::find_if(all, [](const Value& v) { return v.is<Tensor>() && v.get<Tensor>().dim() > 0; });
  const Value& example = first == all.end() ? Value() : signature.inputs[first - all.begin()].example;
  if (!example.is<Tensor>()) return {all};
  const int64_t rows = first->get<Tensor>().size(0);
  check(rows > 0, "{}: it holds no samples", paths[0]);
  const bool is_stacked = first->get<Tensor>().dim() > example.get<Tensor>().dim();
  // An input of another length, such as a table of positions, goes whole into each call.
  const auto cut = [&](int64_t start, int64_t count) {
    Values leaves = all;
    for (size_t i = 0; i < leaves.size(); ++i) {
      for_tensors(leaves[i], [&](Tensor& t) {
        if (t.dim() == 0 || t.size(0) != rows || !signature.inputs[i].example.is<Tensor>()) return;
        t = !is_stacked                                                 ? t.narrow(0, start, count)
            : t.dim() > signature.inputs[i].example.get<Tensor>().dim() ? t[start]
                                                                        : t;
      });
    }
    return leaves;
  };
  for (const int64_t batch :
       {std::min(rows, kLargestBatch), example.get<Tensor>().dim() > 0 ? example.get<Tensor>().size(0) : 1}) {
    const int64_t step = is_stacked ? 1 : batch;
    if (step < 1 || step > rows || !accepts(signature, cut(0, step))) continue;
    std::vector<Values> calls;
    for (int64_t start = 0; start < rows; start += step)
      calls.push_back(cut(std::min(start, rows - step), step));
    return calls;
  }
  return {all};
}

void run_to_the_end(const Program& program, const Values& inputs) {
  program.instance_().run(inputs);
  backend_of(program.device()).synchronize(program.device());
}

}  // namespace taper::cli
