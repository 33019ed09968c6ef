// Custom operators. Once an operator is defined, archives that name it can be loaded.
#pragma once

#include <taper/tensor.h>

namespace taper {
namespace detail {
class Value;
}

namespace library {

// One argument of an operator call. Reading an argument as a type that it does not have throws Error.
class Argument {
 public:
  // Makes None.
  Argument();
  // Each type that a schema can name converts to an Argument.
  Argument(const Tensor& tensor);
  Argument(const TensorList& tensors);
  Argument(const Scalar& number);
  template <class T>
    requires std::is_arithmetic_v<T>
  Argument(T number) : Argument(Scalar(number)) {}
  Argument(const Shape& integers);
  Argument(const std::vector<double>& floats);
  Argument(const std::string& text);
  Argument(const char* text) : Argument(std::string(text)) {}
  Argument(DType dtype);

  // Returns whether the argument is None.
  bool is_none() const;
  // Reads a `Tensor` or a `Tensor?`. None gives an undefined tensor.
  Tensor tensor() const;
  // Reads a `Tensor[]`.
  TensorList tensors() const;
  // Reads a `Scalar`, an `int`, a `float` or a `bool`.
  Scalar number() const;
  // Reads an `int[]`.
  Shape integers() const;
  // Reads a `float[]`.
  std::vector<double> floats() const;
  // Reads a `str`.
  std::string text() const;
  // Reads a `ScalarType`.
  DType dtype() const;

  // For Taper's own use.
  explicit Argument(const detail::Value& value);
  const detail::Value& value_() const { return *shared_; }

 private:
  std::shared_ptr<const detail::Value> shared_;
};

// The arguments of a call, in the schema's order and with the defaults filled in.
using Arguments = std::vector<Argument>;

// A function that computes an operator's results.
using Kernel = std::function<TensorList(const Arguments&)>;

// A custom operator. Several threads may call its functions at once.
struct Definition {
  // The schema in PyTorch's syntax, such as "mine::scale(Tensor x, float by=2.) -> Tensor". The results must
  // be tensors.
  std::string schema;
  // Computes the results from data. Autograd does not record what the kernel does.
  Kernel kernel;
  // Runs instead of `kernel` on meta tensors, and returns meta tensors with the results' shapes and dtypes.
  Kernel shape = {};
  // Takes a gradient for each result, and returns a gradient for each tensor among the arguments. Any
  // gradient may be undefined.
  std::function<TensorList(const Arguments&, const TensorList& results, const TensorList& grads)> gradient =
      {};
  // Says that `kernel` only calls Taper's operators, which autograd then records. Such an operator needs
  // neither `shape` nor `gradient`.
  bool is_composite = false;
};

// Defines an operator for the rest of the process. Defining the same schema again replaces its functions.
void define(Definition definition);

// Calls any operator that returns tensors, by a name such as "mine::scale" or "aten::add.Tensor".
TensorList call(const std::string& name, const Arguments& arguments);

// Loads a plug-in, which is a shared library that defines operators, and returns the operators' names. This
// runs the library's code, so load only a library that you trust.
std::vector<std::string> load(const std::string& path);

}  // namespace library
}  // namespace taper

// The entry point of a plug-in. The plug-in defines this function, and calls taper::library::define() from
// it.
extern "C" [[gnu::visibility("default")]] void taper_define_operators();
