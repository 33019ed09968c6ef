// Binds Program, and converts between Python's nested arguments and results and a graph's flat lists of
// values.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "parts.h"
#include "quantization/quantization.h"
#include "runtime/inputs.h"
#include "runtime/modes.h"
#include "runtime/session.h"

namespace taper::python {
namespace {

// Checks a call's arguments against the exported signature, and collects their leaves in the order of the
// graph's inputs.
class Flattener {
 public:
  explicit Flattener(const Signature& signature) : signature_(signature) {
    leaves_.reserve(signature.inputs.size());
  }

  Values flatten(const nb::tuple& args, const nb::dict& kwargs) && {
    const std::vector<std::string>& names = signature_.argument_names;
    // The tree of arguments has two children, for the positional and for the keyword arguments.
    const std::vector<Tree>& positional = signature_.arguments.children[0].children;
    const std::vector<Tree>& keywords = signature_.arguments.children[1].children;
    if (args.size() > positional.size())
      fail_type("the model takes {} positional arguments, but was given {}. It is called as {}",
                positional.size(), args.size(), usage());
    for (const auto [key, value] : kwargs) {
      const auto index =
          static_cast<size_t>(std::ranges::find(names, nb::cast<std::string>(key)) - names.begin());
      if (index == names.size() || index < args.size())
        fail_type("argument '{}' is unexpected or given twice. The model is called as {}",
                  nb::cast<std::string>(key), usage());
    }
    for (size_t i = 0; i < names.size(); ++i) {
      const Tree& tree = i < positional.size() ? positional[i] : keywords[i - positional.size()];
      if (i >= args.size() && !kwargs.contains(to_str(names[i]))) {
        if (tree.kind != Tree::Kind::leaf || !signature_.defaults().contains(leaves_.size()))
          fail_type("argument '{}' is missing. The model is called as {}", names[i], usage());
        leaves_.emplace_back();  // None, for which the session fills in the default.
        continue;
      }
      const nb::object argument =
          i < args.size() ? nb::borrow(args[i]) : nb::object(kwargs[to_str(names[i])]);
      visit(tree, argument, names[i]);
    }
    return std::move(leaves_);
  }

 private:
  // Returns the parameters for an error message, as in "(x, mask=...)".
  std::string usage() const {
    std::vector<std::string> parts = signature_.argument_names;
    for (size_t i = signature_.arguments.children[0].children.size(); i < parts.size(); ++i)
      parts[i] += "=...";
    return "(" + join(parts) + ")";
  }

  void add_leaf(nb::handle object) {
    const Signature::Input& input = signature_.inputs[leaves_.size()];
    try {
      const bool is_array =
          input.example.is<Tensor>() && (is_ndarray(object) || nb::hasattr(object, "__array_interface__"));
      leaves_.push_back(is_array ? import_array(object, true) : to_value(object));
    } catch (const Error& error) {
      raise(error.kind(), "input '{}': {}", {input.name, error.what()});
    }
  }

  // Adds the leaves of `object`, which must have the structure `tree`. `argument` names the enclosing
  // argument.
  void visit(const Tree& tree, nb::handle object, const std::string& argument) {
    if (tree.kind == Tree::Kind::leaf) {
      if (const auto tensor = tensor_in(object))
        leaves_.emplace_back(*tensor);
      else
        add_leaf(object);
      return;
    }
    const bool is_dict = tree.kind == Tree::Kind::dict;
    const bool has_right_type =
        is_dict ? nb::hasattr(object, "keys") : PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
    if (!has_right_type || nb::len(object) != tree.children.size()) {
      fail_type("argument '{}' was exported with a {} of {} items{}, where it now has a {}{}", argument,
                is_dict ? "dict" : "list or tuple", tree.children.size(),
                is_dict ? " (" + join(tree.keys) + ")" : "", class_of(object),
                has_right_type ? format(" of {}", nb::len(object)) : "");
    }
    for (size_t i = 0; i < tree.children.size(); ++i) {
      const nb::object key = is_dict ? to_python(tree.keys[i]) : nb::cast(i);
      if (is_dict && PySequence_Contains(object.ptr(), key.ptr()) != 1)
        fail_type("argument '{}' has no key {}", argument, tree.keys[i]);
      visit(tree.children[i], object[key], argument);
    }
  }

  const Signature& signature_;
  Values leaves_;
};

// Builds the nested result that `tree` describes, and advances `next` past the values that it uses.
nb::object unflatten(const Tree& tree, const Value*& next) {
  if (tree.kind == Tree::Kind::leaf) return to_python(*next++);
  nb::list items;
  nb::list keys;
  for (const Tree& child : tree.children) items.append(unflatten(child, next));
  for (const Value& key : tree.keys) keys.append(to_python(key));
  if (tree.kind == Tree::Kind::named_tuple) return support("named_tuple")(nb::tuple(keys))(*items);
  if (tree.kind == Tree::Kind::list) return items;
  if (tree.kind != Tree::Kind::dict) return nb::tuple(items);
  nb::dict result;
  for (size_t i = 0; i < keys.size(); ++i) result[keys[i]] = items[i];
  return result;
}

// Runs the program. `substitutes` is empty, or holds the tensors that replace weights for this one call.
nb::object call_program(ProgramSession& session, const nb::tuple& args, const nb::dict& kwargs,
                        const TensorList& substitutes) {
  const bool training = session.is_training();
  return call_with_nesting(session, args, kwargs, training, [&](Values leaves) {
    return session.run(std::move(leaves), substitutes, training);
  });
}

// Once the program has a tree of modules, a call goes through the root, which may have hooks.
nb::object call_as_module(const Program& program, const nb::args& args, const nb::kwargs& kwargs) {
  if (!program.session_().parts()) return call_program(program.session_(), args, kwargs, {});
  const nb::object root = root_module_of(program);
  if (root.is_none()) return call_program(program.session_(), args, kwargs, {});
  return call_python(nb::module_::import_("taper._program").attr("call"), root, args, kwargs);
}

// Converts one call's arguments to a calibration sample. The tensors are copied, because a data loader may
// reuse one buffer for every batch.
Sample sample_of(const Program& program, const nb::tuple& args, const nb::dict& kwargs) {
  const EagerScope eagerly;
  const ProgramSession& session = program.session_();
  Sample leaves = with_error_context(
      session.path(), [&] { return Flattener(session.model().signature).flatten(args, kwargs); });
  for (Value& leaf : leaves) for_tensors(leaf, [](Tensor& t) { t = t.detach().clone(); });
  return completed_leaves(session, std::move(leaves));
}

Program quantize_program(const Program& program, const std::string& scheme, nb::handle calls,
                         const std::vector<std::string>& exclude, const std::string& observer,
                         std::optional<double> max_error, bool convert) {
  std::vector<Sample> samples;
  for (const nb::handle call : calls)
    samples.push_back(sample_of(program, nb::borrow<nb::tuple>(call[0]), nb::borrow<nb::dict>(call[1])));
  Program result = program;
  interruptibly([&] {
    const Quantization quantization(
        program, scheme, std::move(samples), {exclude, observer, max_error}, {},
        convert ? Quantization::Purpose::inference : Quantization::Purpose::training);
    result = convert ? quantization.quantized() : quantization.prepared();
  });
  return result;
}

nb::dict inputs_by_name(const Program& program, const nb::tuple& args, const nb::dict& kwargs) {
  nb::dict found;
  for (const auto& [name, inputs] : example_inputs_of(program, sample_of(program, args, kwargs)))
    found[to_str(name)] = nb::tuple(nb::cast(inputs));
  return found;
}

nb::list as_list(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(to_str(text));
  return list;
}

// Returns the weights that `select` gives, and stores them in the program's __dict__ under `name`. That keeps
// their Python objects alive, so that id() of a parameter never changes.
nb::dict retained_weights(nb::handle program, const char* name, TensorDict (Program::*select)() const) {
  nb::dict tensors = as_dict((nb::cast<const Program&>(program).*select)());
  program.attr("__dict__")[name] = tensors;
  return tensors;
}

nb::dict parameters_of(nb::handle p) {
  return retained_weights(p, "_kept_parameters", &Program::named_parameters);
}
nb::dict buffers_of(nb::handle p) { return retained_weights(p, "_kept_buffers", &Program::named_buffers); }

nb::handle set_training(nb::handle program, bool mode) {
  nb::cast<const Program&>(program).train(mode);
  return program;
}

// Returns the names of the weights that a call may write, in eval or in training mode.
nb::list written_names(const Program& program) {
  const Exported& model = program.session_().model();
  const StateLayout state(model);
  nb::list names;
  for (const Weight& weight : model.weights) {
    if (state.in_any_mode.contains(storage_of(weight.tensor))) names.append(to_str(weight.name));
  }
  return names;
}

// Returns each extra file as a str, as PyTorch does, or as bytes if the file is not UTF-8.
nb::dict extra_files(const Program& program) {
  nb::dict files;
  for (const auto& [name, content] : program.extra_files()) {
    const nb::object text = nb::steal(PyUnicode_DecodeUTF8(content.data(), std::ssize(content), "strict"));
    PyErr_Clear();
    files[to_str(name)] = text.is_valid() ? text : nb::bytes(content.data(), content.size());
  }
  return files;
}

}  // namespace

nb::object call_with_nesting(ProgramSession& session, const nb::tuple& args, const nb::dict& kwargs,
                             bool training, FunctionRef<Values(Values)> run) {
  const Exported& model = session.model();
  Values leaves =
      with_error_context(session.path(), [&] { return Flattener(model.signature).flatten(args, kwargs); });
  Values results;
  interruptibly([&] { results = run(std::move(leaves)); });
  const Value* next = results.data();
  return unflatten(signature_in_mode(model, training).results, next);
}

void bind_program(nb::module_& module) {
  using namespace nb::literals;
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<Program>(module, "Program", "An exported model. Call it as the module was called.",
                      nb::is_weak_referenceable(), nb::dynamic_attr())
      .def("__call__", call_as_module)
      .def("_call_with_substitutes",
           [](const Program& p, nb::handle tensors, bool tie_weights, const nb::tuple& args,
              const nb::dict& kwargs) {
             const EagerScope eagerly;
             return call_program(
                 p.session_(), args, kwargs,
                 p.session_().own_weights().substitutes_for(from_mapping(tensors), tie_weights));
           })
      .def("_quantize", quantize_program, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg())
      .def("_convert", ao::quantization::convert, unlocked)
      .def("_written_weights", written_names)
      .def("_inputs_by_module", inputs_by_name)
      .def_prop_ro("input_names", [](const Program& p) { return as_list(p.input_names()); })
      .def_prop_ro("output_names", [](const Program& p) { return as_list(p.output_names()); })
      .def_prop_ro("extra_files", extra_files)
      .def("parameters", [](nb::handle p) { return nb::iter(parameters_of(p).values()); })
      .def("named_parameters", [](nb::handle p) { return nb::iter(parameters_of(p).items()); })
      .def("buffers", [](nb::handle p) { return nb::iter(buffers_of(p).values()); })
      .def("named_buffers", [](nb::handle p) { return nb::iter(buffers_of(p).items()); })
      .def("requires_grad_", &Program::requires_grad_, "requires_grad"_a = true, nb::rv_policy::none)
      .def(
          "zero_grad",
          [](nb::handle p, bool set_to_none) {
            support("zero_grad")(parameters_of(p).values(), set_to_none);
          },
          "set_to_none"_a = true)
      .def("train", set_training, "mode"_a = true)
      .def("eval", [](nb::handle p) { return set_training(p, false); })
      .def("_to_device", [](const Program& p, const std::string& device) { p.to(Device(device)); })
      .def("_to_dtype", [](const Program& p, DType dtype) { p.to(dtype); })
      .def_prop_ro("device", [](const Program& p) { return support("device")(to_string(p.device())); })
      .def_prop_ro("training", &Program::training)
      .def(
          "save",
          [](const Program& p, nb::handle path) {
            const std::string file = path_of(path);
            maybe_unlocked(true, [&] { p.save(file); });
          },
          "path"_a, "Writes .pt2, .taper or .onnx, with the present weights and state.")
      .def("state_dict", [](const Program& p) { return as_dict(p.state_dict()); })
      .def(
          "_load_state_dict",
          [](const Program& p, nb::handle state, bool strict) {
            const IncompatibleKeys keys = p.load_state_dict(from_mapping(state), strict);
            return support("_IncompatibleKeys")(as_list(keys.missing_keys), as_list(keys.unexpected_keys));
          },
          "state_dict"_a, "strict"_a = true)
      .def("get_num_threads", &Program::get_num_threads)
      .def("set_num_threads", &Program::set_num_threads, "count"_a,
           "Sets the maximum number of threads for one call. 0 means the process's number.")
      .def("clone", &Program::clone, unlocked,
           "A program that shares the weights, and has its own copy of the state.")
      .def("reset", &Program::reset, unlocked, "Puts the state back as it was loaded.");
  bind_parts(module);
}

}  // namespace taper::python
