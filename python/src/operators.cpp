// Defines taper._C.Operator, the callable type through which Python reaches every operator, and chooses the
// overload for a call. The type uses CPython's vectorcall protocol directly, to keep small calls cheap.
#include <Python.h>  // Before structmember.h, which needs it up to Python 3.11.
#include <structmember.h>

#include <deque>

#include "bindings.h"
#include "core/dispatch/bind.h"
#include "defaults.h"

namespace taper::python {
namespace {

// The memory layout of an Operator. It stands for one overload, or for all the overloads of one name.
struct Callable {
  PyObject base;
  vectorcallfunc call;
  PyObject* attributes;    // The object's __dict__.
  const Op* const* first;  // The overloads are the `count` entries from `first` on.
  size_t count;
};

// Rewrites the arguments of x.view(2, 3) as those of x.view((2, 3)), and returns whether it did. PyTorch
// allows the first form if a list of integers is the operator's only positional parameter, apart from `self`.
bool gather_sizes(const Op& op, std::vector<Argument>& arguments) {
  const size_t list_index = op.parameters[0].name == "self" ? 1 : 0;
  const auto positional =
      static_cast<size_t>(std::ranges::count(op.parameters, false, &Parameter::keyword_only));
  if (positional != list_index + 1 || arguments.size() <= list_index) return false;
  const Type list_type = op.parameters[list_index].type;
  if (list_type != Type::sizes && list_type != Type::ints) return false;
  SizeList sizes;
  const auto begin = arguments.begin() + static_cast<ptrdiff_t>(list_index);
  auto end = begin;
  for (; end != arguments.end() && end->name.empty(); ++end) {
    Value size = end->value;
    if (size.is<Tensor>() && size.get<Tensor>().numel() == 1) size = size.get<Tensor>().item();
    if (!size.is<Scalar>() || !size.get<Scalar>().is_integer()) return false;
    sizes.push_back(size.as<Size>());
  }
  if (end == begin) return false;
  arguments.insert(arguments.erase(begin, end), {"", sizes});
  return true;
}

// Replaces the other keywords that PyTorch's Python functions accept, such as `axis`, with the names in the
// schema. Returns whether any argument was renamed.
bool rename_arguments(const Op& op, std::vector<Argument>& arguments) {
  bool renamed = false;
  for (const auto& [from, to] : {std::pair("input", "self"),
                                 {"x", "self"},
                                 {"a", "self"},
                                 {"x1", "self"},
                                 {"x2", "other"},
                                 {"axis", "dim"},
                                 {"keepdims", "keepdim"}}) {
    const auto found = std::ranges::find(arguments, from, &Argument::name);
    if (found != arguments.end() && op.find(from) < 0) {
      found->name = to;
      renamed = true;
    }
  }
  return renamed;
}

// Tries to bind a call that has `out=` to an out variant. The schema may give the outputs other names, and if
// there are several outputs, `out` is a tuple of them.
bool try_out_variant(const Op& op, std::vector<Argument> arguments, Match match, Values& bound) {
  const auto given = std::ranges::find(arguments, "out", &Argument::name);
  const Value out = given->value;
  const auto is_target = [](const Parameter& p) { return p.keyword_only && p.written; };
  const auto count = std::ranges::count_if(op.parameters, is_target);
  if (count == 0 || (count > 1 && (!out.is<TensorList>() || std::ssize(out.get<TensorList>()) != count)))
    return false;
  arguments.erase(given);
  const auto outputs = op.parameters.last(count);
  for (size_t i = 0; i < outputs.size(); ++i)
    arguments.push_back({outputs[i].name, count > 1 ? Value(out.get<TensorList>()[i]) : out});
  return try_bind(op, arguments, match, bound);
}

[[noreturn]] void fail_no_overload(std::span<const Op* const> ops, const std::vector<Argument>& arguments,
                                   bool has_out) {
  std::vector<std::string> given;
  given.reserve(arguments.size());
  for (const auto& [name, value] : arguments)
    given.push_back(name.empty() ? value.kind() : format("{}={}", name, value.kind()));
  std::vector<std::string_view> schemas;
  for (const Op* op : ops) {
    if (has_out == op->is_out_variant() || ops.size() == 1) schemas.push_back(op->schema);
  }
  fail_type("no overload takes ({}). There are:\n  {}", join(given), join(schemas, "\n  "));
}

// Chooses the overload that fits the arguments, and fills `bound` with its full list of arguments. Exact
// matches are tried first, then matches that convert, and then the arguments are rewritten in PyTorch's other
// spellings.
const Op& resolve(std::span<const Op* const> ops, std::vector<Argument>& arguments, Values& bound) {
  const bool has_names = !arguments.empty() && !arguments.back().name.empty();
  const bool has_out = has_names && std::ranges::count(arguments, "out", &Argument::name) > 0;
  // The overloads are sorted by name, so the default overload is first if there is one.
  const size_t defaults = ops[0]->name.find('.') == std::string_view::npos ? 1 : 0;
  for (const Match match : {Match::exact, Match::convert}) {
    // The default overload is tried first, and the others in reverse order. That puts ".Tensor", which is the
    // more common, before ".Scalar".
    for (size_t i = 0; i < ops.size(); ++i) {
      const Op& op = *ops[i < defaults ? 0 : ops.size() - 1 - i + defaults];
      if (has_out && try_out_variant(op, arguments, match, bound)) return op;
      if ((has_names || !op.is_out_variant()) && try_bind(op, arguments, match, bound)) return op;
    }
  }
  for (const Op* op : ops) {
    if (gather_sizes(*op, arguments)) return resolve(ops, arguments, bound);
  }
  if (rename_arguments(*ops[0], arguments)) return resolve(ops, arguments, bound);
  if (ops.size() == 1) bind_arguments(*ops[0], arguments);  // This throws a more precise error.
  fail_no_overload(ops, arguments, has_out);
}

// Converts results as PyTorch's functions do: a list of tensors becomes a tuple, and results that have names
// in the schema become a named tuple.
nb::object results_of(const Op& op, const Values& results) {
  const auto convert = [&](const Value& result) {
    const nb::object object = to_python(result);
    return result.is<TensorList>() && op.name.starts_with("aten::") ? nb::tuple(object) : object;
  };
  if (results.empty()) return nb::none();
  if (results.size() == 1) return convert(results[0]);
  nb::list items;
  for (const Value& result : results) items.append(convert(result));
  const bool are_unnamed = op.schema.ends_with("Tensor)") || op.schema.ends_with("))");
  if (are_unnamed) return nb::tuple(items);
  const nb::object named_tuple = call_python(support("result_type"), to_str(op.schema));
  return call_python(named_tuple.attr("_make"), items);
}

// Returns the operator's name without its overload: "aten::add" for "aten::add.Tensor".
std::string_view function_of(const Op& op) { return op.name.substr(0, op.name.find('.')); }

// Hands a call to Python, because its argument `odd` is no Value. It may be or hold a sparse or a quantized
// tensor, and otherwise Python raises the error.
nb::object call_in_python(const Op& op, std::span<PyObject* const> args, nb::handle keywords,
                          nb::handle odd) {
  nb::list values;
  for (const nb::handle value : args) values.append(value);
  return call_python(nb::module_::import_("taper._composite").attr("dispatch"), to_str(function_of(op)),
                     values, keywords ? nb::borrow(keywords) : nb::tuple(), odd);
}

// The vectorcall function. `args` holds the positional arguments, followed by one value for each of
// `keywords`.
PyObject* call_operator(PyObject* self, PyObject* const* args, size_t flags, PyObject* keywords) {
  return guarded([&] {
    const auto& callable = *reinterpret_cast<Callable*>(self);
    const Py_ssize_t positional = PyVectorcall_NARGS(flags);
    const Py_ssize_t total = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    std::vector<Argument> arguments;
    arguments.reserve(total);
    int64_t elements = 0;
    bool requires_grad = false;
    for (Py_ssize_t i = 0; i < total; ++i) {
      const char* name = i < positional ? "" : PyUnicode_AsUTF8(PyTuple_GET_ITEM(keywords, i - positional));
      if (!name) throw nb::python_error();
      if (i >= positional && std::string_view(name) == "requires_grad") {
        requires_grad = static_cast<bool>(nb::bool_(nb::handle(args[i])));
        continue;
      }
      if (args[i] == Py_None && std::string_view(name) == "out") continue;
      std::optional<Value> value = try_value(args[i]);
      if (!value) return call_in_python(**callable.first, std::span(args, total), keywords, args[i]);
      arguments.push_back({name, std::move(*value)});
      for_tensors(arguments.back().value, [&](const Tensor& t) { elements += t.numel(); });
    }
    Values bound;
    Values results;
    const Op& resolved = resolve({callable.first, callable.count}, arguments, bound);
    const Op& op = has_own_defaults ? apply_defaults(resolved, bound) : resolved;
    const auto run = [&] { call(op, bound, results); };
    const bool is_large = elements > Context::kGrain && !op.has(Tag::changes_shape);
    // An operator that writes to an argument is never interrupted, so that no tensor is left half written.
    if (is_large && std::ranges::none_of(op.parameters, &Parameter::written)) {
      interruptibly(run);
    } else {
      maybe_unlocked(is_large, run);
    }
    if (requires_grad) results.at(0).get<Tensor>().requires_grad_();
    return results_of(op, results);
  });
}

// Implements __get__, which makes an operator act as a method when it is an attribute of Tensor.
PyObject* bind_to_instance(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

PyObject* describe_operator(PyObject* self) {
  return guarded([&] {
    const auto& callable = *reinterpret_cast<Callable*>(self);
    std::vector<std::string_view> schemas;
    for (const Op* op : std::span(callable.first, callable.count)) schemas.push_back(op->schema);
    return to_str(join(schemas, "\n"));
  });
}

// An operator is immutable, so copying returns the operator itself. A layer that is deep-copied may hold an
// operator as its activation function.
PyObject* copy_operator(PyObject* self, PyObject* /*memo*/) { return Py_NewRef(self); }

void deallocate(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  Py_XDECREF(reinterpret_cast<Callable*>(self)->attributes);
  type->tp_free(self);
  Py_DECREF(type);
}

nb::object make_operator_type() {
  static PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Callable, call), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(Callable, attributes), READONLY, nullptr},
    {}};
  static PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyMethodDef methods[] = {
    {"__copy__", copy_operator, METH_NOARGS, nullptr}, {"__deepcopy__", copy_operator, METH_O, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_members, members},
                         {Py_tp_methods, methods},
                         {Py_tp_getset, properties},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bind_to_instance)},
                         {Py_tp_repr, reinterpret_cast<void*>(describe_operator)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                         {}};
  PyType_Spec spec{"taper._C.Operator", sizeof(Callable), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                       Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
                   slots};
  return nb::steal(PyType_FromSpec(&spec));
}

// Returns a dict from each name, such as "aten::add", to an Operator for all of that name's overloads. Each
// overload is an attribute of that Operator. `ops` must be sorted by name, and must outlive the result.
nb::dict functions_of(nb::handle type, std::span<const Op* const> ops) {
  const auto make = [&](const Op* const* first, size_t count) {
    nb::object object = nb::steal(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
    auto& callable = *reinterpret_cast<Callable*>(object.ptr());
    callable.call = call_operator;
    callable.first = first;
    callable.count = count;
    return object;
  };
  const nb::dict functions;
  size_t end = 0;
  for (size_t first = 0; first < ops.size(); first = end) {
    const std::string_view name = function_of(*ops[first]);
    while (end < ops.size() && function_of(*ops[end]) == name) ++end;
    const nb::object function = make(&ops[first], end - first);
    for (size_t i = first; i < end; ++i) {
      const std::string_view overload =
          ops[i]->name == name ? "default" : ops[i]->name.substr(name.size() + 1);
      nb::setattr(function, to_str(overload), make(&ops[i], 1));
    }
    functions[to_str(name)] = function;
  }
  return functions;
}

}  // namespace

void bind_operators(nb::module_& module) {
  const nb::object type = make_operator_type();
  module.attr("Operator") = type;
  module.attr("functions") = functions_of(type, all_ops());
  nb::set methods;
  for (const Op* op : all_ops()) {
    if (op->parameters[0].name == "self" && op->parameters[0].type == Type::tensor)
      methods.add(to_str(function_of(*op)));
  }
  module.attr("methods") = methods;
  module.def("_added_functions", [type = nb::handle(type)] {
    // Operators point into the list of custom operators that they were made from, so every version of the
    // list is kept.
    static std::deque<std::vector<const Op*>> versions;
    std::vector ops = added_ops();
    if (versions.empty() || versions.back() != ops) versions.push_back(std::move(ops));
    return functions_of(type, versions.back());
  });
}

}  // namespace taper::python
