// A user's scalar function as an elementwise operator. It is written as C++, which OpenCL C lacks, so a few
// spellings are rewritten: the template's heading, references, casts and namespaces.
#include <taper/gpu.h>

#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/faults.h"

namespace taper::gpu {
namespace {

using namespace detail;
using detail::gpu::text;

constexpr size_t kLongestCode = 1 << 20, kMostTensors = 16;

using Tokens = std::vector<std::string>;

bool is_name(const std::string& token) {
  return std::isalpha(static_cast<unsigned char>(token[0])) != 0 || token[0] == '_';
}

// Without comments. A preprocessor line is one token.
Tokens tokens_of(std::string_view code) {
  constexpr std::array kLong = {"<<=", ">>=", "::", "->", "++", "--", "<<", ">>", "<=", ">=", "==",
                                "!=",  "&&",  "||", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^="};
  const auto is_word = [](char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; };
  Tokens tokens;
  for (size_t length = 0; !code.empty(); code.remove_prefix(std::min(length, code.size()))) {
    const char first = code[0];
    const bool is_number =
        std::isdigit(static_cast<unsigned char>(code[first == '.' && code.size() > 1 ? 1 : 0])) != 0;
    const auto* symbol = std::ranges::find_if(kLong, [&](const char* s) { return code.starts_with(s); });
    length = symbol == kLong.end() ? 1 : std::strlen(*symbol);
    if (code.starts_with("/*")) {
      check(code.find("*/", 2) != std::string_view::npos, "a comment has no end");
      length = code.find("*/", 2) + 2;
    } else if (code.starts_with("//") || first == '#') {
      length = code.find('\n');
      if (first == '#') tokens.push_back(text("\n", code.substr(0, length), "\n"));
    } else if (std::isspace(static_cast<unsigned char>(first)) == 0) {
      const auto goes_on = [&](char c, char before) {
        return is_word(c) ||
               (is_number && (c == '.' || ((c == '+' || c == '-') && std::tolower(before) == 'e')));
      };
      while ((is_word(first) || is_number) && length < code.size() && goes_on(code[length], code[length - 1]))
        ++length;
      tokens.emplace_back(code.substr(0, length));
    }
  }
  return tokens;
}

// The functions of a source, in the dialects' common C.
class Translation {
 public:
  explicit Translation(Tokens tokens) : tokens_(std::move(tokens)) {
    while (next_ < tokens_.size()) {
      if (tokens_[next_][0] == '\n' || tokens_[next_] == ";")
        code += tokens_[next_++];
      else
        add_function();
    }
    check(!name.empty(), "the code holds no function");
  }

  std::string code, name;  // The name of the last.
  int parameters = 0, references = 0;

 private:
  const std::string& peek(size_t ahead = 0) const {
    check(next_ + ahead < tokens_.size(),
          "expected functions such as 'template <typename T> T f(T x) {{ return x; }}'");
    return tokens_[next_ + ahead];
  }

  void add_function() {
    type_ = "T";
    if (peek() == "template") {
      check(peek(1) == "<" && peek(4) == ">",
            "a function may have one template parameter, which is the tensors' type");
      type_ = peek(3);
      next_ += 5;
    }
    code += "FUNCTION ";
    while (peek(1) != "(") add_token();
    functions_.push_back(name = peek());
    add_token();
    pointers_.clear();
    parameters = peek(1) == ")" ? 0 : 1;
    references = 0;
    for (; peek() != ")"; add_token()) {
      parameters += peek() == "," ? 1 : 0;
      if (peek() != "&") continue;
      const bool is_constant = tokens_[next_ - 2] == "const";  // It may as well be a copy.
      if (!is_constant) {
        pointers_.push_back(peek(1));
        ++references;
      }
      code += text(is_constant ? "" : "* ", peek(1), " ");
      next_ += 2;
      if (peek() == ")") break;
      ++parameters;
    }
    add_token();
    check(peek() == "{", "the function {} has no body", name);
    for (int depth = 0; (depth += peek() == "{" ? 1 : peek() == "}" ? -1 : 0) > 0;) add_token();
    add_token();
  }

  void add_token() {
    const std::string& token = peek();
    const auto is_among = [&](const Tokens& names) { return std::ranges::count(names, token) > 0; };
    const auto follows = [&](const char* next, size_t ahead = 1) {
      return next_ + ahead < tokens_.size() && peek(ahead) == next;
    };
    const auto type_of = [&](const std::string& word) { return word == type_ ? "T" : word; };
    if (token == "static_cast" && follows("<") && follows(">", 3)) {
      code += text("(", type_of(peek(2)), ")");
      next_ += 3;
    } else if (is_among(functions_)) {
      code += "user_" + token;  // So that it may be called `max`.
      if (follows("<") && follows(">", 3)) next_ += 3;
    } else if ((token == type_ || token == "float" || token == "double" || token == "int") && follows("(")) {
      code += text("(", type_of(token), ")");
    } else if (token == "abs" && follows("(")) {
      code += "magnitude";
    } else if (token != "::" && !(token == "std" && follows("::")) && token != "inline" &&
               token != "__device__" && token != "static") {
      code += is_among(pointers_) ? text("(*", token, ")") : type_of(token);
    }
    code += token == ";" || token == "{" || token == "}" ? "\n" : is_name(token) || token != "::" ? " " : "";
    ++next_;
  }

  Tokens tokens_, functions_, pointers_;
  size_t next_ = 0;
  std::string type_;
};

}  // namespace

Jiterator::Jiterator(const std::string& code, int outputs) : outputs_(outputs) {
  about("jiterator", [&] {
    check(code.size() <= kLongestCode && code.find('\0') == std::string::npos,
          "the code must be text of at most {} bytes", kLongestCode);
    const Translation translation(tokens_of(code));
    check(outputs >= 1 && std::cmp_less_equal(outputs, kMostTensors), "there must be 1 to {} outputs, not {}",
          kMostTensors, outputs);
    check(translation.references == outputs || (outputs == 1 && translation.references == 0),
          "{} takes {} references, but there are {} outputs", translation.name, translation.references,
          outputs);
    name_ = translation.name;
    code_ = translation.code;
    parameters_ = translation.parameters - translation.references;
    if (translation.references == 0) outputs_ = 0;
  });
}

TensorList Jiterator::operator()(const TensorList& tensors, const std::vector<Scalar>& numbers) const {
  const Eagerly eagerly;
  const Span span(profiler::Kind::op, name_);
  return about(name_, [&] {
    check(std::cmp_equal(tensors.size() + numbers.size(), parameters_),
          "it takes {} tensors and numbers, but was given {}", parameters_, tensors.size() + numbers.size());
    check(tensors.size() <= kMostTensors, "at most {} tensors can be given, not {}", kMostTensors,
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
    // Integers keep their own width, as they do in PyTorch's.
    const DType compute = is_integral(dtype) && dtype != DType::bool_ ? dtype : compute_type(dtype);
    detail::gpu::Kernel kernel(name_, device, compute, product(shape));
    kernel
        .helper(is_integral(dtype) ? "FUNCTION T magnitude(T x) { return x < 0 ? -x : x; }\n"
                                   : "#define magnitude fabs\n")
        .helper(code_);
    detail::gpu::Space space{shape};
    TensorList results;
    Tokens arguments;
    std::string start;
    std::string finish;
    for (const Tensor& t : tensors) {
      const std::string name = text("in", arguments.size());
      kernel.reads(name, t.device().is_gpu() ? t : t.to(compute));
      space.with(name, t);
      arguments.push_back(text(name, "(", name, "_at)"));
    }
    for (const Scalar& number : numbers) kernel.number(arguments.emplace_back(kernel.fresh_name()), number);
    for (int i = 0; i < std::max(outputs_, 1); ++i) {
      kernel.writes(text("out", i), results.emplace_back(allocate({shape, dtype}, device)));
      start += text("  T result", i, " = 0;\n");
      finish += text("\n  set_out", i, "(index, result", i, ");");
      if (outputs_ > 0) arguments.push_back(text("&result", i));
    }
    kernel.for_each(space, text(start, outputs_ > 0 ? "  user_" : "  result0 = user_", name_, "(",
                                join(arguments), ");", finish));
    return results;
  });
}

}  // namespace taper::gpu
