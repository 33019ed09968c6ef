// libFuzzer's entry points. TAPER_FUZZ names the target. JSON is mutated value by value, as few edits of its
// bytes would get past the parser.
#include <cstdlib>
#include <random>

#include "core/dispatch/op.h"
#include "targets.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace taper::detail::fuzz {
namespace {

std::string_view target() {
  static const char* const name = std::getenv("TAPER_FUZZ");
  return name ? name : "";
}

// A value, with the key of the nearest member that holds it.
struct Place {
  std::string_view key, text;
  bool is_item;
};

std::vector<Place> places_in(std::string_view json) {
  std::vector<Place> places;
  std::vector<std::pair<size_t, std::string_view>> open;
  std::string_view key;
  const auto add = [&](size_t begin, size_t end) {
    places.push_back({key, json.substr(begin, end - begin), !open.empty() && json[open.back().first] == '['});
  };
  for (size_t i = 0; i < json.size(); ++i) {
    const size_t begin = i;
    if (json[i] == '[' || json[i] == '{') {
      open.emplace_back(i, key);
    } else if ((json[i] == ']' || json[i] == '}') && !open.empty()) {
      const size_t start = open.back().first;
      key = open.back().second;
      open.pop_back();
      add(start, i + 1);
    } else if (json[i] == '"') {
      for (++i; i < json.size() && json[i] != '"';) i += json[i] == '\\' ? 2 : 1;
      i + 1 < json.size() && json[i + 1] == ':' ? void(key = json.substr(begin, i + 1 - begin))
                                                : add(begin, i + 1);
    } else if (std::isalnum(static_cast<unsigned char>(json[i])) != 0 || json[i] == '-') {
      i = std::min(json.find_first_of(",]}", i), json.size()) - 1;
      add(begin, i + 1);
    }
  }
  return places;
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  // `donor` gives values to splice in.
  std::string mutated(std::string_view json, std::string_view donor) {
    const std::vector<Place> places = places_in(json);
    if (places.empty()) return std::string(json);
    Place place = pick(places);
    for (int tries = 0; tries < 4 && (!is_number(place) || place.key == "\"values\""); ++tries)
      place = pick(places);
    if (one_in(3)) place = pick(places);
    size_t begin = place.text.data() - json.data();
    size_t length = place.text.size();
    std::string text;
    if (place.is_item && one_in(6)) {
      // The item is removed, with the comma before or after it.
      const bool follows_comma = json[begin - 1] == ',';
      if (follows_comma || json.substr(begin + length, 1) == ",") ++length;
      if (follows_comma) --begin;
    } else if (place.is_item && one_in(6)) {
      text = format("{},{}", place.text, place.text);
    } else {
      text = replacement(place, places_in(donor));
    }
    return std::string(json).replace(begin, length, text);
  }

  bool one_in(unsigned count) { return random_() % count == 0; }

 private:
  template <class Range>
  auto pick(const Range& items) -> std::ranges::range_value_t<Range> {
    return std::begin(items)[random_() % std::size(items)];
  }

  static bool is_number(const Place& place) {
    return place.text[0] == '-' || std::isdigit(place.text[0]) != 0;
  }

  // Mostly one that takes the same types.
  std::string other_operator(std::string_view quoted) {
    const bool is_dotted = quoted.starts_with("\"torch.ops.aten.");
    std::string name(quoted.substr(1, quoted.size() - 2));
    if (is_dotted)
      name = "aten::" + name.substr(15, name.ends_with(".default") ? name.size() - 23 : name.size());
    const Op* old = find_op(name);
    const Op* op = pick(all_ops());
    for (int tries = 0;
         old && tries < 200 &&
         !std::ranges::equal(old->parameters, op->parameters, {}, &Parameter::type, &Parameter::type);
         ++tries)
      op = pick(all_ops());
    return format("\"{}\"",
                  is_dotted ? format("torch.ops.aten.{}", op->name.substr(6)) : std::string(op->name));
  }

  std::string replacement(const Place& place, std::vector<Place> others) {
    constexpr const char* kEdges[] = {"0",
                                      "0",
                                      "1",
                                      "1",
                                      "-1",
                                      "-1",
                                      "2",
                                      "-2",
                                      "3",
                                      "7",
                                      "64",
                                      "65",
                                      "1000",
                                      "65536",
                                      "2147483647",
                                      "2147483648",
                                      "-2147483649",
                                      "4294967296",
                                      "1099511627776",
                                      "4611686018427387904",
                                      "9223372036854775807",
                                      "-9223372036854775808",
                                      "0.5",
                                      "-0.5",
                                      "1e30",
                                      "1e-30",
                                      "NaN",
                                      "Infinity",
                                      "-Infinity"};
    if (is_number(place) && !one_in(8)) {
      if (place.key == "\"dtype\"" || place.key == "\"as_scalar_type\"")
        return std::to_string(random_() % 15);
      if (place.key == "\"how\"" || place.key == "\"order\"") return std::to_string(random_() % 4);
      return one_in(3)
                 ? std::to_string(std::strtoll(place.text.data(), nullptr, 10) + pick(std::array{-1, 1}))
                 : pick(kEdges);
    }
    if (place.text == "true" || place.text == "false") return place.text == "true" ? "false" : "true";
    if (place.key == "\"op\"" || place.key == "\"target\"") return other_operator(place.text);
    if (!one_in(10))
      std::erase_if(others, [&](const Place& other) {
        return other.key != place.key || other.is_item != place.is_item;
      });
    return others.empty() || one_in(8) ? pick(std::array{"null", "[]", "[1]", "[0,0]", "1"})
                                       : std::string(pick(others).text);
  }

  std::minstd_rand random_;
};

bool takes_json() { return target() == "graph" || target() == "operator" || target() == "tokenizer"; }
std::string_view as_text(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string message = feed(target(), as_text(data, size));
  // An operator should refuse a list in its own words, before the list does.
  check(target() != "operator" || message.find("list of length") == std::string::npos, "{}", message);
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  Mutator mutator(seed);
  if (target() == "tokenizer" && mutator.one_in(2)) {
    // Mostly the text, which follows the first 0.
    const size_t start = mutator.one_in(4) ? 0 : as_text(data, size).find('\0') + 1;
    if (start < most) return start + LLVMFuzzerMutate(data + start, size - start, most - start);
  }
  if (!takes_json() || mutator.one_in(50)) return LLVMFuzzerMutate(data, size, most);
  static std::string donor;  // An earlier input.
  const std::string text(as_text(data, size));
  const size_t length =
      mutator.mutated(text, mutator.one_in(4) ? donor : text).copy(reinterpret_cast<char*>(data), most);
  if (mutator.one_in(8)) donor = text;
  return length;
}

}  // namespace taper::detail::fuzz
