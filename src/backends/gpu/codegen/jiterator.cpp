// The jiterator turns a user's scalar function into an elementwise GPU operator. The function is written in
// C++, which OpenCL C is not, so template headers, references, casts and namespaces are rewritten token by
// token.
#include <taper/gpu.h>

#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/faults.h"

namespace taper::gpu {
namespace {

using namespace detail;
using detail::gpu::text;

constexpr size_t kMaxCodeBytes = 1 << 20;
constexpr size_t kMaxTensors = 16;

using Tokens = std::vector<std::string>;

bool is_word_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }
bool is_decimal_digit(char c) { return std::isdigit(static_cast<unsigned char>(c)) != 0; }

// Returns the length of the identifier, number or operator with which `code` starts.
size_t token_length(std::string_view code) {
  const bool is_number =
      is_decimal_digit(code[0]) || (code[0] == '.' && code.size() > 1 && is_decimal_digit(code[1]));
  if (is_number || is_word_character(code[0])) {
    size_t length = 1;
    for (; length < code.size(); ++length) {
      const char c = code[length];
      const bool is_exponent_sign = (c == '+' || c == '-') && std::tolower(code[length - 1]) == 'e';
      if (!is_word_character(c) && !(is_number && (c == '.' || is_exponent_sign))) break;
    }
    return length;
  }
  constexpr std::array<std::string_view, 22> kLongOperators = {
    "<<=", ">>=", "::", "->", "++", "--", "<<", ">>", "<=", ">=", "==",
    "!=",  "&&",  "||", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^="};
  for (const std::string_view symbol : kLongOperators) {
    if (code.starts_with(symbol)) return symbol.size();
  }
  return 1;
}

// Splits code into tokens, and drops comments. A preprocessor line is one token, with a newline at each end.
Tokens tokenize(std::string_view code) {
  Tokens tokens;
  while (!code.empty()) {
    size_t length = 1;
    if (code.starts_with("/*")) {
      const size_t end = code.find("*/", 2);
      check(end != std::string_view::npos, "a comment has no end");
      length = end + 2;
    } else if (code.starts_with("//") || code[0] == '#') {
      length = std::min(code.find('\n'), code.size());
      if (code[0] == '#') tokens.push_back(text("\n", code.substr(0, length), "\n"));
    } else if (std::isspace(static_cast<unsigned char>(code[0])) == 0) {
      length = token_length(code);
      tokens.emplace_back(code.substr(0, length));
    }
    code.remove_prefix(length);
  }
  return tokens;
}

// Translates the user's functions into the C that all the dialects share.
class Translation {
 public:
  explicit Translation(Tokens tokens) : tokens_(std::move(tokens)) {
    while (next_ < tokens_.size()) {
      const bool is_directive = tokens_[next_][0] == '\n';
      if (is_directive || tokens_[next_] == ";")
        code += tokens_[next_++];
      else
        add_function();
    }
    check(!name.empty(), "the code holds no function");
  }

  std::string code;
  // These describe the last function, which is the one that the kernel calls.
  std::string name;
  int parameters = 0;
  int references = 0;  // How many of the parameters are non-const references, and so are outputs.

 private:
  const std::string& peek(size_t ahead = 0) const {
    check(next_ + ahead < tokens_.size(),
          "expected functions such as 'template <typename T> T f(T x) {{ return x; }}'");
    return tokens_[next_ + ahead];
  }

  void add_function() {
    template_parameter_ = "T";
    if (peek() == "template") {
      check(peek(1) == "<" && peek(4) == ">",
            "a function may have one template parameter, which is the tensors' type");
      template_parameter_ = peek(3);
      next_ += 5;
    }
    code += "FUNCTION ";
    while (peek(1) != "(") add_token();  // The return type.
    name = peek();
    functions_.push_back(name);
    add_token();
    add_parameters();
    add_body();
  }

  // A non-const reference becomes a pointer, and a const one becomes a copy.
  void add_parameters() {
    pointers_.clear();
    parameters = peek(1) == ")" ? 0 : 1;
    references = 0;
    for (; peek() != ")"; add_token()) {
      if (peek() == ",") ++parameters;
      if (peek() != "&") continue;
      const bool is_const = tokens_[next_ - 2] == "const";
      if (!is_const) {
        pointers_.push_back(peek(1));
        ++references;
      }
      code += text(is_const ? "" : "* ", peek(1), " ");
      next_ += 2;
      if (peek() == ")") break;
      ++parameters;
    }
    add_token();
  }

  void add_body() {
    check(peek() == "{", "the function {} has no body", name);
    int depth = 0;
    do {
      if (peek() == "{") ++depth;
      if (peek() == "}") --depth;
      add_token();
    } while (depth > 0);
  }

  // Translates the next token. A cast or a template argument consumes several.
  void add_token() {
    const std::string& token = peek();
    const auto is_among = [&](const Tokens& names) { return std::ranges::count(names, token) > 0; };
    const auto is_followed_by = [&](const char* next, size_t ahead = 1) {
      return next_ + ahead < tokens_.size() && peek(ahead) == next;
    };
    const auto renamed = [&](const std::string& word) { return word == template_parameter_ ? "T" : word; };
    const bool has_template_argument = is_followed_by("<") && is_followed_by(">", 3);
    const bool is_type =
        token == template_parameter_ || token == "float" || token == "double" || token == "int";
    const bool is_dropped = token == "::" || (token == "std" && is_followed_by("::")) || token == "inline" ||
                            token == "__device__" || token == "static";
    if (token == "static_cast" && has_template_argument) {
      code += text("(", renamed(peek(2)), ")");
      next_ += 3;
    } else if (is_among(functions_)) {
      code += "user_" + token;  // The prefix lets a function have a built-in's name, such as `max`.
      if (has_template_argument) next_ += 3;
    } else if (is_type && is_followed_by("(")) {  // A cast such as T(1).
      code += text("(", renamed(token), ")");
    } else if (token == "abs" && is_followed_by("(")) {  // OpenCL's abs() takes only integers.
      code += "magnitude";
    } else if (!is_dropped) {
      code += is_among(pointers_) ? text("(*", token, ")") : renamed(token);
    }
    if (token == ";" || token == "{" || token == "}") {
      code += "\n";
    } else if (token != "::") {
      code += " ";
    }
    ++next_;
  }

  Tokens tokens_;
  Tokens functions_;  // The names of the functions so far.
  Tokens pointers_;   // The current function's parameters that have become pointers.
  size_t next_ = 0;
  std::string template_parameter_;
};

}  // namespace

Jiterator::Jiterator(const std::string& code, int outputs) : outputs_(outputs) {
  with_error_context("jiterator", [&] {
    check(code.size() <= kMaxCodeBytes && code.find('\0') == std::string::npos,
          "the code must be text of at most {} bytes", kMaxCodeBytes);
    const Translation translation(tokenize(code));
    check(outputs >= 1 && std::cmp_less_equal(outputs, kMaxTensors), "there must be 1 to {} outputs, not {}",
          kMaxTensors, outputs);
    check(translation.references == outputs || (outputs == 1 && translation.references == 0),
          "{} takes {} references, but there are {} outputs", translation.name, translation.references,
          outputs);
    name_ = translation.name;
    code_ = translation.code;
    parameters_ = translation.parameters - translation.references;
    if (translation.references == 0) outputs_ = 0;  // The function returns its one result.
  });
}

TensorList Jiterator::operator()(const TensorList& tensors, const std::vector<Scalar>& numbers) const {
  const EagerScope eagerly;
  const Span span(profiler::Kind::op, name_);
  return with_error_context(name_, [&] {
    check(std::cmp_equal(tensors.size() + numbers.size(), parameters_),
          "it takes {} tensors and numbers, but was given {}", parameters_, tensors.size() + numbers.size());
    check(tensors.size() <= kMaxTensors, "at most {} tensors can be given, not {}", kMaxTensors,
          tensors.size());
    const auto first = std::ranges::find_if(tensors, [](const Tensor& t) { return t.device().is_gpu(); });
    check(first != tensors.end(), "it runs on a GPU, but no tensor is on one");
    const Device device = first->device();
    Shape shape;
    SmallVector<const Tensor*> all;
    for (const Tensor& t : tensors) {
      check(t.device() == device || (t.device() == Device() && t.dim() == 0),
            "the tensors must be on one device, but are on {} and {}", device, t.device());
      check(!dispatch_state().grad_enabled || !is_tracked(t),
            "it has no gradient. Call it under no_grad, or in an autograd.Function");
      shape = broadcast_shapes(shape, t.shape());
      all.push_back(&t);
    }
    const DType dtype = result_type({all.begin(), all.end()});
    check(!is_complex(dtype), "{} tensors are not supported", dtype);
    // Integers are computed in their own width, as in PyTorch's jiterator.
    const DType compute = is_integral(dtype) && dtype != DType::bool_ ? dtype : compute_type(dtype);
    detail::gpu::Kernel kernel(name_, device, compute, product(shape));
    kernel
        .helper(is_integral(dtype) ? "FUNCTION T magnitude(T x) { return x < 0 ? -x : x; }\n"
                                   : "#define magnitude fabs\n")
        .helper(code_);
    detail::gpu::Space space{shape};
    TensorList results;
    Tokens arguments;
    std::string declarations;
    std::string stores;
    for (const Tensor& t : tensors) {
      const std::string name = text("in", arguments.size());
      kernel.reads(name, t.device().is_gpu() ? t : t.to(compute));
      space.with(name, t);
      arguments.push_back(text(name, "(", name, "_at)"));
    }
    for (const Scalar& number : numbers) {
      arguments.push_back(kernel.fresh_name());
      kernel.number(arguments.back(), number);
    }
    for (int i = 0; i < std::max(outputs_, 1); ++i) {
      results.push_back(allocate({shape, dtype}, device));
      kernel.writes(text("out", i), results.back());
      declarations += text("  T result", i, " = 0;\n");
      stores += text("\n  set_out", i, "(index, result", i, ");");
      if (outputs_ > 0) arguments.push_back(text("&result", i));
    }
    kernel.for_each(space, text(declarations, outputs_ > 0 ? "  user_" : "  result0 = user_", name_, "(",
                                join(arguments), ");", stores));
    return results;
  });
}

}  // namespace taper::gpu
