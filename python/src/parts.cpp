// Shows the runtime the Python modules that make up a program's tree. taper/nn/_parts.py makes them.
#include "parts.h"

#include <nanobind/stl/string.h>

#include "autograd/tape.h"
#include "runtime/modules/layers.h"
#include "runtime/modules/parts.h"
#include "runtime/modules/paths.h"
#include "runtime/modules/tracing.h"

namespace taper::python {
namespace {

// Reads the state of Python modules straight from their dicts, as this happens on every call.
class ModuleDescriber {
 public:
  ModuleDescriber(nb::handle source, size_t part_count) : source_(source), part_count_(part_count) {
    has_global_hooks_ = nb::len(nb::object(source.attr("global_hooks"))) > 0;
  }

  FrontTree describe(nb::handle module) && {
    FrontModule root = describe("", module, 0);
    return {std::move(root), hold(kept_)};
  }

 private:
  struct Keys {
    nb::handle source = intern("_source");
    nb::handle index = intern("_index");
    nb::handle is_altered = intern("_is_altered");
    nb::handle forward = intern("forward");
    nb::handle training = intern("training");
    nb::handle pre_hooks = intern("_pre_hooks");
    nb::handle hooks = intern("_hooks");
    nb::handle parameters = intern("_parameters");
    nb::handle buffers = intern("_buffers");
    nb::handle transient = intern("_non_persistent_buffers_set");
    nb::handle modules = intern("_modules");

    static nb::handle intern(const char* name) { return PyUnicode_InternFromString(name); }
  };

  FrontModule describe(std::string name, nb::handle module, int depth) {
    static const Keys keys;
    check_limit(Limit::nesting, depth, "modules are nested more than {} deep");
    kept_.append(module);
    const nb::object attributes = nb::steal(PyObject_GenericGetDict(module.ptr(), nullptr));
    if (!attributes.is_valid()) throw nb::python_error();
    const auto find = [&](nb::handle key) { return nb::handle(PyDict_GetItem(attributes.ptr(), key.ptr())); };
    const auto is_set = [&](nb::handle key) {
      return find(key).is_valid() && PyObject_IsTrue(find(key).ptr()) == 1;
    };
    const auto dict_at = [&](nb::handle key) {
      if (!find(key).is_valid())
        fail_type("'{}' is a {}, and not an initialized module", name, class_of(module));
      return nb::cast<nb::dict>(find(key));
    };

    FrontModule result{name, module.ptr()};
    result.training = is_set(keys.training);
    result.has_hooks = is_set(keys.pre_hooks) || is_set(keys.hooks) || has_global_hooks_;
    size_t index = 0;
    if (find(keys.source).is(source_) && find(keys.index).is_valid() &&
        nb::try_cast(find(keys.index), index) && index < part_count_) {
      result.part = index;
      const nb::handle forward = find(keys.forward);
      result.is_altered =
          is_set(keys.is_altered) || (forward.is_valid() && class_of(forward) != "_CompiledForward");
    }
    for (const auto [key, value] : dict_at(keys.parameters)) {
      if (const Tensor* tensor = tensor_in(value))
        result.tensors.push_back({nb::cast<std::string>(key), Weight::Kind::parameter, *tensor});
    }
    for (const auto [key, value] : dict_at(keys.buffers)) {
      const bool is_transient =
          is_set(keys.transient) && PySequence_Contains(find(keys.transient).ptr(), key.ptr()) == 1;
      if (const Tensor* tensor = tensor_in(value)) {
        result.tensors.push_back({nb::cast<std::string>(key),
                                  is_transient ? Weight::Kind::transient_buffer : Weight::Kind::buffer,
                                  *tensor});
      }
    }
    for (const auto [key, child] : dict_at(keys.modules)) {
      if (!child.is_none()) result.children.push_back(describe(nb::cast<std::string>(key), child, depth + 1));
    }
    return result;
  }

  nb::handle source_;
  size_t part_count_;
  bool has_global_hooks_;
  nb::list kept_;
};

nb::handle object_of(const FrontModule& module) { return static_cast<PyObject*>(module.object); }

nb::object parts_function(const char* name) { return nb::module_::import_("taper.nn._parts").attr(name); }

// It refers to the Python objects weakly, as they hold the program.
class PythonFront final : public Front {
 public:
  PythonFront(Parts& parts, nb::handle source) : parts_(parts), source_(hold(nb::weakref(source))) {}

  nb::object source() const { return nb::handle(source_.get())(); }
  nb::object root() const {
    const nb::object alive = source();
    return alive.is_none() ? alive : call_python(alive.attr("root"));
  }
  FrontTree describe(nb::handle module) const {
    const nb::object alive = source();
    check(!alive.is_none(), "the module is no longer a part of the program");
    return ModuleDescriber(alive, parts_.tree().modules.size()).describe(module);
  }

  std::optional<FrontTree> describe() const override {
    const nb::gil_scoped_acquire locked;
    const nb::object module = root();
    return module.is_none() ? std::nullopt : std::optional(describe(module));
  }

  void train(bool mode) const override {
    const nb::gil_scoped_acquire locked;
    if (const nb::object module = root(); !module.is_none()) call_python(module.attr("train"), mode);
  }

  void refresh(bool absorbs_changes) const override {
    const nb::gil_scoped_acquire locked;
    if (const nb::object alive = source(); !alive.is_none())
      call_python(alive.attr("refresh"), absorbs_changes);
  }

  TensorList call(const FrontModule& module, const TensorList& arguments) const override {
    const nb::gil_scoped_acquire locked;
    try {
      nb::list given;
      for (const Tensor& argument : arguments) given.append(to_python(argument));
      TensorList results;
      for (const nb::handle result : call_python(source().attr("call"), object_of(module), given))
        results.push_back(nb::cast<Tensor>(result));
      return results;
    } catch (const nb::python_error& error) {
      // A trace tries sizes that the module may not take.
      if (!is_tracing() || !error.matches(PyExc_Exception)) throw;
      fail("{}", nb::str(error.value()).c_str());
    }
  }

  void set_training(const FrontModule& module, bool training) const override {
    const nb::gil_scoped_acquire locked;
    object_of(module).attr("__dict__")["training"] = training;
  }

  std::string type_of(const FrontModule& module) const override {
    const nb::gil_scoped_acquire locked;
    return nb::cast<std::string>(call_python(parts_function("type_name"), object_of(module)));
  }

  std::shared_ptr<void> watch(const FrontModule& module, std::function<void(bool)> listener) const override {
    const nb::gil_scoped_acquire locked;
    const nb::object function =
        nb::cpp_function([listener = std::move(listener)](bool is_entering) { listener(is_entering); });
    const std::shared_ptr<PyObject> hooks =
        hold(call_python(parts_function("watch"), object_of(module), function));
    return {hooks.get(), [hooks](void* /*same*/) {
              const nb::gil_scoped_acquire relocked;
              for (const nb::handle hook : nb::handle(hooks.get())) call_python(hook.attr("remove"));
            }};
  }

 private:
  Parts& parts_;
  std::shared_ptr<PyObject> source_;
};

std::shared_ptr<PythonFront> python_front_of(const Program& program) {
  if (!program.session_().parts()) return nullptr;
  return std::dynamic_pointer_cast<PythonFront>(Parts::of(program.session_()).front());
}

FrontTree describe_part(const Program& program, nb::handle module) {
  const std::shared_ptr<PythonFront> front = python_front_of(program);
  check(front != nullptr, "the module is no longer a part of the program");
  return front->describe(module);
}

nb::dict options_as_dict(const LayerOptions& options) {
  nb::dict values;
  for (const auto& [name, value] : options.values)
    values[to_str(name)] = value.is<SizeList>() ? nb::tuple(to_python(value)) : to_python(value);
  return values;
}

// Returns the keyword arguments of a `Record` for each module of the tree.
nb::list records_of(const Program& program) {
  ProgramSession& session = program.session_();
  Parts& parts = Parts::of(session);
  const ModuleTree& tree = parts.tree();
  nb::list records;
  for (size_t i = 0; i < tree.modules.size(); ++i) {
    const TreeModule& module = tree.modules[i];
    nb::dict children;
    for (const size_t child : module.children)
      children[to_str(last_name(tree.modules[child].path))] = tree.modules[child].canonical;
    std::array<nb::dict, 3> weights;  // By their kind.
    for (const size_t index : module.weights) {
      const Weight& weight = tree.model.weights[index];
      weights.at(static_cast<size_t>(weight.kind))[to_str(last_name(weight.name))] =
          to_python(session.own_weights().handle(tree.first_tied[index]));
    }
    const LayerOptions options = options_of_layer(tree, i);
    nb::dict record;
    record["path"] = to_str(module.path);
    record["type_name"] = to_str(module.type);
    record["layer"] = to_str(module.layer);
    record["canonical"] = module.canonical;
    record["training"] = parts.starts_training(i);
    record["has_no_place"] = module.leaves_no_trace() && tree.modules[module.parent].layer != "Sequential";
    record["children"] = children;
    record["parameters"] = weights[0];
    record["buffers"] = weights[1];
    record["transient_buffers"] = weights[2];
    record["options"] = options.values.empty() ? nb::none() : nb::object(options_as_dict(options));
    record["is_plain"] = options.are_complete;
    records.append(record);
  }
  return records;
}

nb::object call_root(const Program& program, nb::handle root, const nb::tuple& args, const nb::dict& kwargs) {
  const FrontTree tree = describe_part(program, root);
  Parts& parts = Parts::of(program.session_());
  return call_with_nesting(program.session_(), args, kwargs, tree.root.training,
                           [&](Values leaves) { return parts.run_root(tree.root, std::move(leaves)); });
}

nb::object call_part(const Program& program, nb::handle part, const nb::list& arguments) {
  const FrontTree tree = describe_part(program, part);
  TensorList tensors;
  for (const nb::handle argument : arguments) tensors.push_back(nb::cast<Tensor>(argument));
  Values results;
  interruptibly([&] { results = Parts::of(program.session_()).run_part(tree.root, std::move(tensors)); });
  return to_python(results);
}

// Returns whether the model has a weight or a module of this name, without making its tree.
bool has_part(const Program& program, const std::string& name) {
  const Exported& model = program.session_().model();
  const auto is_inside = [&](const std::string& path) { return is_within(path, name); };
  const auto has_weight_inside = [&](const Weight& weight) {
    return weight.kind != Weight::Kind::constant && is_inside(weight.name);
  };
  return !name.empty() && (std::ranges::any_of(model.modules, is_inside, &ModuleRecord::path) ||
                           std::ranges::any_of(model.weights, has_weight_inside) ||
                           std::ranges::any_of(model.graph.nodes, is_inside, &Node::module));
}

// Makes each tensor the user's handle to the weight of its name, in place of the present one.
void adopt_handles(const Program& program, const nb::dict& tensors) {
  ProgramSession& session = program.session_();
  const TensorList handles = session.own_weights().substitutes_for(from_mapping(tensors), true);
  for (size_t i = 0; i < handles.size(); ++i) {
    if (handles[i].defined()) session.own_weights().adopt_handle(i, handles[i]);
  }
}

}  // namespace

nb::object root_module_of(const Program& program) {
  const std::shared_ptr<PythonFront> front = python_front_of(program);
  return front ? front->root() : nb::none();
}

void bind_parts(nb::module_& module) {
  module.def("_root_module_of", root_module_of);
  module.def("_has_part", has_part);
  module.def("_records_of", records_of);
  module.def("_call_root", call_root);
  module.def("_call_part", call_part);
  module.def("_adopt_handles", adopt_handles);
  module.def("_other_handle", [](const Program& program) { return program; });
  module.def("_set_front", [](const Program& program, nb::handle source) {
    Parts& parts = Parts::of(program.session_());
    parts.set_front(std::make_shared<PythonFront>(parts, source));
  });
  module.def("_set_own_mode",
             [](const Program& program, bool mode) { program.session_().set_training(mode); });
  module.def("_is_changed", [](const Program& program) {
    SessionParts* parts = program.session_().parts();
    try {
      return parts && (parts->changed_weights().has_value() || parts->is_changed());
    } catch (const Error& error) {  // The change is one that a call would refuse.
      rethrow_if_interrupted(error);
      return true;
    }
  });
}

}  // namespace taper::python
