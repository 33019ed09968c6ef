// Operators of your own. Once one is defined, archives that name it load.
#pragma once

#include <taper/tensor.h>

namespace taper {
namespace detail {
class Value;
}

namespace library {

// One argument of a call. Asking for another type than it has is an error.
class Argument {
 public:
  Argument();  // None.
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

  bool is_none() const;
  Tensor tensor() const;  // Undefined for None.
  TensorList tensors() const;
  Scalar number() const;
  Shape integers() const;
  std::vector<double> floats() const;
  std::string text() const;
  DType dtype() const;

  explicit Argument(const detail::Value& value);
  const detail::Value& value_() const { return *shared_; }

 private:
  std::shared_ptr<const detail::Value> shared_;
};

// In the schema's order, with the defaults filled in.
using Arguments = std::vector<Argument>;
using Kernel = std::function<TensorList(const Arguments&)>;

// Its functions may be called from several threads at once.
struct Definition {
  // As in PyTorch, such as "mine::scale(Tensor x, float by=2.) -> Tensor". The results must be tensors.
  std::string schema;
  // Runs on data, and is not recorded.
  Kernel kernel;
  // Runs on meta tensors in the kernel's place.
  Kernel shape = {};
  // From a gradient for each result, gives one for each tensor among the arguments. Any may be undefined.
  std::function<TensorList(const Arguments&, const TensorList& results, const TensorList& grads)> gradient =
      {};
  // The kernel only calls Taper's operators, and is recorded. It then needs neither of the last two.
  bool is_composite = false;
};

// The operator lasts as long as the process. Defining its schema again replaces the functions.
void define(Definition definition);

// Calls any operator that returns tensors, by a name such as "mine::scale" or "aten::add.Tensor".
TensorList call(const std::string& name, const Arguments& arguments);

// Runs a plug-in: a shared library that defines operators. It returns their names. This runs the library's
// code, so trust it as you would a program.
std::vector<std::string> load(const std::string& path);

}  // namespace library
}  // namespace taper

// A plug-in defines this, and calls taper::library::define() from it.
extern "C" [[gnu::visibility("default")]] void taper_define_operators();
