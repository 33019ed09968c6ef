// The fuzz target of the CUDA lexer and of the translator on top of it.
#include <algorithm>
#include <stdexcept>

#include "hipify/translate.h"
#include "targets.h"

namespace taper::detail::fuzz {
namespace {

// Not an Error, which is what a refused input ends in.
void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

void check_tokens(std::string_view source) {
  const hipify::Tokens tokens(source);
  const hipify::Brackets brackets(tokens);
  auto comment = tokens.comments().begin();
  uint32_t at = hipify::text_start(source);
  const auto take = [&](hipify::Span span) {
    require(at <= span.begin && span.begin <= span.end && span.end <= source.size(), "tokens are in order");
    require(hipify::without_splices(tokens.bytes({at, span.begin})).find_first_not_of(" \t\f\v\r\n") ==
                std::string::npos,
            "only white space lies between tokens and comments");
    at = span.end;
  };
  for (size_t i = 0; i < tokens.size(); ++i) {
    while (comment != tokens.comments().end() && comment->begin < tokens[i].begin) take(*comment++);
    take(tokens[i]);
    const size_t partner = brackets.partner(i);
    require(partner == hipify::Brackets::kNone || brackets.partner(partner) == i, "brackets come in pairs");
  }
  std::for_each(comment, tokens.comments().end(), take);
  take({static_cast<uint32_t>(source.size()), static_cast<uint32_t>(source.size())});
}

}  // namespace

void feed_hipify(std::string_view input) {
  if (input.empty()) return;
  const auto bit = [&](int place) { return (input[0] >> place & 1) != 0; };
  hipify::Options options{bit(0), bit(1), bit(2), bit(3), bit(4), {}};
  // A second run is the same only if the map leaves the shape of an expression as it was.
  if (bit(5)) options.custom_map = {{"mine", "ours::mine"}, {"own.h", "your.h"}};
  const std::string_view source = input.substr(1), name = bit(6) ? "a.cu" : "a.h";
  check_tokens(source);

  const hipify::Changes changes =
      find_changes(source, name, hipify::NameMap(options), [](hipify::Span, bool) { return false; });
  uint32_t at = 0;
  for (const hipify::Edit& edit : changes.edits) {
    require(at <= edit.begin && edit.begin <= edit.end && edit.end <= source.size(), "edits do not overlap");
    at = edit.end;
  }
  const std::string text = apply_edits(source, changes.edits);
  require(unified_diff(source, changes.edits, "a", "b").empty() == changes.edits.empty(),
          "edits give a diff");
  const auto added = std::ranges::count(text, '\n') - std::ranges::count(source, '\n');
  require(added == 0 || added == 1, "the only new line is the runtime's include");
  require(taper::hipify::translate(text, options, name).text == text, "a second translation changes nothing");
}

}  // namespace taper::detail::fuzz
