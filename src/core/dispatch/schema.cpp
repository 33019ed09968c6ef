#include "core/dispatch/schema.h"

#include "base/scanner.h"
#include "base/text.h"
#include "core/dispatch/bind.h"

namespace taper::detail {
namespace {

constexpr size_t kMaxParameters = 30;

Scalar read_number(Scanner& scanner) {
  const std::string_view text = scanner.word("+-.");
  if (text == "True" || text == "False") return text == "True";
  if (const std::optional<int64_t> whole = parse_decimal<int64_t>(text)) return *whole;
  const std::optional<double> real = parse_decimal<double>(text);
  if (!real) fail("the default '{}' is not a number", text);
  return *real;
}

Value read_default(Scanner& scanner, const Parameter& p) {
  if (scanner.take("None")) return {};
  for (const std::string_view quote : {"\"", "'"}) {
    if (scanner.take(quote)) return scanner.until(quote);
  }
  if (!scanner.take("[")) return read_number(scanner);
  Floats floats;
  SizeList sizes;
  scanner.list("]", [&] {
    if (p.type == Type::floats)
      floats.push_back(read_number(scanner).to<double>());
    else
      sizes.push_back(read_number(scanner).to<int64_t>());
  });
  return p.type == Type::floats ? Value(floats) : Value(sizes);
}

Parameter read_type(Scanner& scanner) {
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
  const std::string_view name = scanner.word();
  const auto* known = std::ranges::find(kTypes, name, &Known::name);
  check(known != kTypes.end(), "the type '{}' is not supported", name);
  Parameter p{};
  p.type = known->one;
  if (scanner.take("(")) {
    p.aliased = p.written = scanner.until(")").find('!') != std::string_view::npos;
    check(p.written, "an operator that returns a view is not supported");
  }
  p.optional = scanner.take("?");
  if (!scanner.take("[")) return p;
  check(known->many.has_value(), "a list of '{}' is not supported", name);
  p.type = known->many.value_or(p.type);
  if (!scanner.take("]")) {
    p.length = static_cast<int8_t>(std::clamp<int64_t>(read_number(scanner).to<int64_t>(), 0, kMaxRank));
    scanner.expect("]");
  }
  p.optional = scanner.take("?") || p.optional;
  return p;
}

Returns read_results(Scanner& scanner) {
  std::vector<Type> types;
  const auto read_result = [&] {
    const Parameter p = read_type(scanner);
    scanner.word();
    check(p.type <= Type::tensors && !p.aliased && !p.optional, "the results must be new tensors");
    types.push_back(p.type);
  };
  if (scanner.take("("))
    scanner.list(")", read_result);
  else
    read_result();
  if (types == std::vector{Type::tensors}) return Returns::tensors;
  check(types.size() <= 5 && std::ranges::count(types, Type::tensors) == 0,
        "the results must be one list, or at most 5 tensors");
  return static_cast<Returns>(types.size());
}

}  // namespace

Schema::Schema(std::string source) : text(std::move(source)) {
  Scanner scanner(text);
  name = scanner.word(":.");
  const size_t colons = name.find("::");
  check(colons > 0 && colons != std::string_view::npos && colons + 2 < name.size() &&
            name.find('.') > colons + 2,
        "the name must have the form namespace::name");
  scanner.expect("(");
  bool keyword_only = false;
  scanner.list(")", [&] {
    if (scanner.take("*")) return void(keyword_only = true);
    Parameter p = read_type(scanner);
    p.name = scanner.word();
    p.keyword_only = keyword_only;
    check(!p.name.empty() && std::ranges::count(parameters, p.name, &Parameter::name) == 0,
          "each parameter needs a name of its own");
    if (scanner.take("=")) {
      p.constant = &defaults.emplace_back(read_default(scanner, p));
      check(coerce(p, defaults.back(), Match::exact), "the default of '{}' has the wrong type", p.name);
    }
    parameters.push_back(p);
  });
  check(!parameters.empty() && parameters.size() <= kMaxParameters, "there must be from 1 to {} parameters",
        kMaxParameters);
  scanner.expect("->");
  returns = read_results(scanner);
  check(scanner.at_end(), "there is more after the results");
}

}  // namespace taper::detail
