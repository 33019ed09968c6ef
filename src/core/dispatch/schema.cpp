#include "core/dispatch/schema.h"

#include <charconv>

#include "core/dispatch/bind.h"

namespace taper::detail {
namespace {

constexpr size_t kMaxParameters = 30;

class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  bool at_end() { return skip_spaces().empty(); }
  bool take(std::string_view token) {
    const bool found = skip_spaces().starts_with(token);
    if (found) rest_.remove_prefix(token.size());
    return found;
  }
  void expect(std::string_view token) { check(take(token), "expected '{}' before '{}'", token, rest_); }
  // Letters, digits, underscores and any of `more`. It may be empty.
  std::string_view word(std::string_view more = "") {
    const auto* end = std::ranges::find_if_not(skip_spaces(), [&](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || more.find(static_cast<char>(c)) != std::string_view::npos;
    });
    return cut(end - rest_.begin());
  }
  std::string_view until(std::string_view token) {
    const std::string_view text = cut(std::min(rest_.find(token), rest_.size()));
    expect(token);
    return text;
  }
  // Reads items with commas between them, and then `end`.
  void list(std::string_view end, FunctionRef<void()> item) {
    if (take(end)) return;
    for (item(); take(",");) item();
    expect(end);
  }

 private:
  const std::string_view& skip_spaces() {
    cut(std::min(rest_.find_first_not_of(" \n\t"), rest_.size()));
    return rest_;
  }
  std::string_view cut(size_t count) { return std::exchange(rest_, rest_.substr(count)).substr(0, count); }

  std::string_view rest_;
};

Scalar read_number(Reader& reader) {
  const std::string_view text = reader.word("+-.");
  if (text == "True" || text == "False") return text == "True";
  const auto parses = [&](auto& number) {
    const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
    return end == text.end() && error == std::errc();
  };
  if (int64_t whole = 0; parses(whole)) return whole;
  double real = 0;
  check(parses(real), "'{}' is no default that can be read", text);
  return real;
}

Value read_default(Reader& reader, const Parameter& p) {
  if (reader.take("None")) return {};
  for (const std::string_view quote : {"\"", "'"}) {
    if (reader.take(quote)) return reader.until(quote);
  }
  if (!reader.take("[")) return read_number(reader);
  Floats floats;
  SizeList sizes;
  reader.list("]", [&] {
    p.type == Type::floats ? floats.push_back(read_number(reader).to<double>())
                           : sizes.push_back(read_number(reader).to<int64_t>());
  });
  return p.type == Type::floats ? Value(floats) : Value(sizes);
}

Parameter read_type(Reader& reader) {
  struct Known {
    std::string_view name;
    Type one;
    std::optional<Type> many;
  };
  static constexpr std::array<Known, 9> kTypes = {{{"Tensor", Type::tensor, Type::tensors},
                                                   {"Scalar", Type::scalar, Type::floats},
                                                   {"int", Type::int_, Type::ints},
                                                   {"SymInt", Type::size, Type::sizes},
                                                   {"float", Type::float_, Type::floats},
                                                   {"bool", Type::bool_, {}},
                                                   {"str", Type::string, {}},
                                                   {"ScalarType", Type::dtype, {}},
                                                   {"Device", Type::device, {}}}};
  const std::string_view name = reader.word();
  const auto* known = std::ranges::find(kTypes, name, &Known::name);
  check(known != kTypes.end(), "the type '{}' is not supported", name);
  Parameter p{};
  p.type = known->one;
  if (reader.take("(")) {
    p.aliased = p.written = reader.until(")").find('!') != std::string_view::npos;
    check(p.written, "an operator that returns a view is not supported");
  }
  p.optional = reader.take("?");
  if (!reader.take("[")) return p;
  check(known->many.has_value(), "a list of '{}' is not supported", name);
  p.type = known->many.value_or(p.type);
  if (!reader.take("]")) {
    p.length = static_cast<int8_t>(std::clamp<int64_t>(read_number(reader).to<int64_t>(), 0, kMaxRank));
    reader.expect("]");
  }
  p.optional = reader.take("?") || p.optional;
  return p;
}

Returns read_results(Reader& reader) {
  std::vector<Type> types;
  const auto one = [&] {
    const Parameter p = read_type(reader);
    reader.word();
    check(p.type <= Type::tensors && !p.aliased && !p.optional, "the results must be new tensors");
    types.push_back(p.type);
  };
  reader.take("(") ? reader.list(")", one) : one();
  if (types == std::vector{Type::tensors}) return Returns::tensors;
  check(types.size() <= 5 && std::ranges::count(types, Type::tensors) == 0,
        "the results must be one list, or at most 5 tensors");
  return static_cast<Returns>(types.size());
}

}  // namespace

Schema::Schema(std::string source) : text(std::move(source)) {
  Reader reader(text);
  name = reader.word(":.");
  const size_t colons = name.find("::");
  check(colons > 0 && colons != std::string_view::npos && colons + 2 < name.size() &&
            name.find('.') > colons + 2,
        "the name must have the form namespace::name");
  reader.expect("(");
  bool keyword_only = false;
  reader.list(")", [&] {
    if (reader.take("*")) return void(keyword_only = true);
    Parameter p = read_type(reader);
    p.name = reader.word();
    p.keyword_only = keyword_only;
    check(!p.name.empty() && std::ranges::count(parameters, p.name, &Parameter::name) == 0,
          "each parameter needs a name of its own");
    if (reader.take("=")) {
      p.constant = &defaults.emplace_back(read_default(reader, p));
      check(coerce(p, defaults.back(), Match::exact), "the default of '{}' has the wrong type", p.name);
    }
    parameters.push_back(p);
  });
  check(!parameters.empty() && parameters.size() <= kMaxParameters, "there must be from 1 to {} parameters",
        kMaxParameters);
  reader.expect("->");
  returns = read_results(reader);
  check(reader.at_end(), "there is more after the results");
}

}  // namespace taper::detail
