// The one callable type through which Python reaches every operator in the table.
#include <Python.h>  // Before structmember.h, which needs it up to Python 3.11.
#include <structmember.h>

#include <deque>

#include "bindings.h"
#include "core/dispatch/bind.h"

namespace taper::python {
namespace {

// One overload, or all those of one name.
struct Callable {
  PyObject base;
  vectorcallfunc call;
  PyObject* attributes;
  const Op* const* first;
  size_t count;
};

// x.view(2, 3) stands for x.view((2, 3)) where the list is the only positional argument.
bool gather_sizes(const Op& op, std::vector<Argument>& arguments) {
  const size_t list = op.parameters[0].name == "self" ? 1 : 0;
  const auto positional =
      static_cast<size_t>(std::ranges::count(op.parameters, false, &Parameter::keyword_only));
  if (positional != list + 1 || arguments.size() <= list ||
      (op.parameters[list].type != Type::sizes && op.parameters[list].type != Type::ints))
    return false;
  SizeList sizes;
  const auto begin = arguments.begin() + static_cast<ptrdiff_t>(list);
  auto end = begin;
  for (; end != arguments.end() && end->name.empty(); ++end) {
    Value size = end->value;
    if (size.is<Tensor>() && size.get<Tensor>().numel() == 1) size = size.get<Tensor>().item();
    if (!size.is<Scalar>() || !size.get<Scalar>().is_integer()) return false;
    sizes.push_back(size.as<Size>());
  }
  arguments.insert(arguments.erase(begin, end), {"", sizes});
  return true;
}

// PyTorch's Python functions take these names beside the schemas'.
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

// `out` holds the tensors to write, whatever the schema calls them.
bool try_out_form(const Op& op, std::vector<Argument> arguments, Match match, Values& bound) {
  const auto given = std::ranges::find(arguments, "out", &Argument::name);
  const Value out = given->value;
  const auto is_target = [](const Parameter& p) { return p.keyword_only && p.written; };
  const auto count = std::ranges::count_if(op.parameters, is_target);
  if (count == 0 || (count > 1 && (!out.is<TensorList>() || std::ssize(out.get<TensorList>()) != count)))
    return false;
  arguments.erase(given);
  for (size_t next = 0; const Parameter& p : op.parameters.last(count))
    arguments.push_back({p.name, count > 1 ? Value(out.get<TensorList>()[next++]) : out});
  return try_bind(op, arguments, match, bound);
}

const Op& resolve(std::span<const Op* const> ops, std::vector<Argument>& arguments, Values& bound) {
  const bool has_names = !arguments.empty() && !arguments.back().name.empty();
  const bool has_out = has_names && std::ranges::count(arguments, "out", &Argument::name) > 0;
  const size_t defaults = ops[0]->name.find('.') == std::string_view::npos ? 1 : 0;
  for (const Match match : {Match::exact, Match::convert}) {
    // The default overload, and then backwards, since one on tensors sorts after the one on numbers and is
    // the commoner.
    for (size_t i = 0; i < ops.size(); ++i) {
      const Op& op = *ops[i < defaults ? 0 : ops.size() - 1 - i + defaults];
      if (has_out && try_out_form(op, arguments, match, bound)) return op;
      if ((has_names || !op.is_out_form()) && try_bind(op, arguments, match, bound)) return op;
    }
  }
  for (const Op* op : ops) {
    if (gather_sizes(*op, arguments) && try_bind(*op, arguments, Match::convert, bound)) return *op;
  }
  if (rename_arguments(*ops[0], arguments)) return resolve(ops, arguments, bound);
  if (ops.size() == 1) bind_arguments(*ops[0], arguments);
  std::vector<std::string> given;
  std::vector<std::string_view> schemas;
  given.reserve(arguments.size());
  for (const auto& [name, value] : arguments)
    given.push_back(name.empty() ? value.kind() : format("{}={}", name, value.kind()));
  for (const Op* op : ops) {
    if (has_out == op->is_out_form() || ops.size() == 1) schemas.push_back(op->schema);
  }
  fail_type("no overload takes ({}). There are:\n  {}", join(given), join(schemas, "\n  "));
}

// As PyTorch's functions give them: a list of tensors is a tuple, and named results are a named tuple.
nb::object results_of(const Op& op, const Values& results) {
  const auto convert = [&](const Value& result) {
    const nb::object object = to_python(result);
    return result.is<TensorList>() && op.name.starts_with("aten::") ? nb::tuple(object) : object;
  };
  if (results.size() <= 1) return results.empty() ? nb::none() : convert(results[0]);
  nb::list items;
  for (const Value& result : results) items.append(convert(result));
  if (op.schema.ends_with("Tensor)") || op.schema.ends_with("))")) return nb::tuple(items);
  return call_python(call_python(support("result_type"), to_str(op.schema)).attr("_make"), items);
}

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
      arguments.push_back({name, to_value(args[i])});
      for_tensors(arguments.back().value, [&](const Tensor& t) { elements += t.numel(); });
    }
    Values bound;
    Values results;
    const Op& op = resolve({callable.first, callable.count}, arguments, bound);
    const auto run = [&] { call(op, bound, results); };
    const bool is_large = elements > Context::kGrain && !op.has(Tag::changes_shape);
    // A write that has begun is finished.
    is_large&& std::ranges::none_of(op.parameters, &Parameter::written) ? interruptibly(run)
                                                                        : maybe_unlocked(is_large, run);
    if (requires_grad) results.at(0).get<Tensor>().requires_grad_();
    return results_of(op, results);
  });
}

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

// An operator cannot change, so it is its own copy. A layer may hold one as its activation.
PyObject* copy_operator(PyObject* self, PyObject* /*memo*/) { return Py_NewRef(self); }

void deallocate(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  Py_XDECREF(reinterpret_cast<Callable*>(self)->attributes);
  type->tp_free(self);
  Py_DECREF(type);
}

nb::object make_type() {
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

std::string_view function_of(const Op& op) { return op.name.substr(0, op.name.find('.')); }

// From "aten::add" to a callable for all its overloads, which holds each one as an attribute. `ops` must
// last.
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
  for (size_t first = 0, end = 0; first < ops.size(); first = end) {
    const std::string_view name = function_of(*ops[first]);
    while (end < ops.size() && function_of(*ops[end]) == name) ++end;
    const nb::object function = make(&ops[first], end - first);
    for (size_t i = first; i < end; ++i)
      nb::setattr(function, to_str(ops[i]->name == name ? "default" : ops[i]->name.substr(name.size() + 1)),
                  make(&ops[i], 1));
    functions[to_str(name)] = function;
  }
  return functions;
}

}  // namespace

void bind_operators(nb::module_& module) {
  const nb::object type = make_type();
  module.attr("Operator") = type;
  module.attr("functions") = functions_of(type, all_ops());
  nb::set methods;
  for (const Op* op : all_ops()) {
    if (op->parameters[0].name == "self" && op->parameters[0].type == Type::tensor)
      methods.add(to_str(function_of(*op)));
  }
  module.attr("methods") = methods;
  module.def("_added_functions", [type = nb::handle(type)] {
    static std::deque<std::vector<const Op*>>
        lists;  // One for each state of the table, as callables point into them.
    if (std::vector ops = added_ops(); lists.empty() || lists.back() != ops) lists.push_back(std::move(ops));
    return functions_of(type, lists.back());
  });
}

}  // namespace taper::python
