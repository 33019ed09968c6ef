#include "text/tokenizer/post_processor.h"

#include <algorithm>

#include "text/tokenizer/characters.h"

namespace taper::text::tokenization {
namespace {

// Limits what a template adds to each text.
constexpr size_t kMaxTemplateItems = 256;

// Moves the offsets inward past the tokens' white space.
void trim_offsets(TextTokens& text, bool has_prefix_space) {
  for (size_t i = 0; i < text.margins.size(); ++i) {
    Offsets& offsets = text.offsets[i];
    const auto [leading, trailing] = text.margins[i];
    const bool is_added_space = has_prefix_space && leading == 1 && (i == 0 || offsets.begin == 0);
    if (leading > 0) offsets.begin = std::min(offsets.begin + (is_added_space ? 0 : leading), offsets.end);
    if (trailing > 0 && offsets.end >= trailing)
      offsets.end = std::max(offsets.end - trailing, offsets.begin);
  }
}

// Reads ["[CLS]", 101].
Token id_in_pair(const Json& pair) {
  const std::vector<Json> parts = pair.items();
  check(parts.size() == 2, "'{}' must be a token and its id", pair.name());
  return id_of(parts[1]);
}

}  // namespace

Margins margins_of(std::string_view token) {
  Margins margins;
  bool is_leading = true;
  for (size_t at = 0; at < token.size();) {
    const char32_t c = read_character(token, at);
    const bool is_space = is_white_space(c) || byte_of_byte_level(c) == ' ';
    is_leading &= is_space;
    margins.leading += is_leading ? 1 : 0;
    margins.trailing = is_space ? margins.trailing + 1 : 0;
  }
  return margins;
}

void TextTokens::truncate(size_t count, bool cut_left) {
  const auto cut = [&](auto& items) {
    if (items.size() <= count) return;
    if (cut_left) items.erase(items.begin(), items.end() - static_cast<ptrdiff_t>(count));
    items.resize(count);
  };
  cut(ids);
  cut(offsets);
  cut(margins);
}

PostProcessor::PostProcessor(const Json& root)
    : layouts_{Layout{{0, {}, 0}}, Layout{{0, {}, 0}, {1, {}, 1}}} {
  for_each_step(root, "post_processor", "processors",
                [&](std::string_view type, const Json& settings) { add(type, settings); });
}

void PostProcessor::add(std::string_view type, const Json& settings) {
  if ((type == "ByteLevel" || type == "RobertaProcessing") && flag_of(settings, "trim_offsets", false))
    trims_.push_back(settings["add_prefix_space"].boolean());
  if (type == "ByteLevel") return;
  check(!has_own_layouts_, "only one post-processor may add tokens");
  has_own_layouts_ = true;
  if (type == "TemplateProcessing") {
    layouts_ = {read_layout(settings["single"], settings["special_tokens"], 1),
                read_layout(settings["pair"], settings["special_tokens"], 2)};
    return;
  }
  check(type == "BertProcessing" || type == "RobertaProcessing", "Taper does not know it");
  const Token separator = id_in_pair(settings["sep"]);
  layouts_[0] = {{{}, {id_in_pair(settings["cls"])}, 0}, {0, {}, 0}, {{}, {separator}, 0}};
  Layout& pair = layouts_[1] = layouts_[0];
  // `tokenizers` goes by the members: without its two flags, RobertaProcessing is read as BertProcessing.
  const bool is_roberta = settings.find("trim_offsets") && settings.find("add_prefix_space");
  if (is_roberta) pair.push_back({{}, {separator}, 0});
  const int32_t second_type = is_roberta ? 0 : 1;
  pair.push_back({1, {}, second_type});
  pair.push_back({{}, {separator}, second_type});
}

PostProcessor::Layout PostProcessor::read_layout(const Json& pieces, const Json& special_tokens,
                                                 size_t texts) {
  Layout layout;
  size_t count = 0;
  for (const Json& piece : pieces.items()) {
    const Json choice = piece.choice();
    Item item{{}, {}, id_of(choice["type_id"])};
    if (choice.name() == "Sequence") {
      item.text = choice_of(choice["id"], {"A", "B"});
      check(*item.text < texts, "the template for a single text uses a second one");
    } else {
      for (const Json& id : special_tokens[text_of(choice["id"])]["ids"].items())
        item.ids.push_back(id_of(id));
    }
    count += std::max<size_t>(item.ids.size(), 1);
    check(count <= kMaxTemplateItems, "'{}' has more than {} items", pieces.name(), kMaxTemplateItems);
    layout.push_back(std::move(item));
  }
  return layout;
}

size_t PostProcessor::added_count(size_t texts) const {
  size_t count = 0;
  for (const Item& item : layouts_[texts - 1]) count += item.ids.size();
  return count;
}

Encoding PostProcessor::process(std::span<TextTokens> texts, const EncodeOptions& options) const {
  size_t size = added_count(texts.size());
  for (TextTokens& text : texts) {
    for (const bool has_prefix_space : trims_) trim_offsets(text, has_prefix_space);
    size += text.ids.size();
  }
  Encoding encoding;
  encoding.ids.reserve(size);
  encoding.type_ids.reserve(size);
  encoding.special_tokens_mask.reserve(size);
  for (const Item& item : layouts_[texts.size() - 1]) {
    if (!item.text && !options.add_special_tokens) continue;
    const std::vector<Token>& ids = item.text ? texts[*item.text].ids : item.ids;
    encoding.ids.insert(encoding.ids.end(), ids.begin(), ids.end());
    encoding.type_ids.resize(encoding.ids.size(), item.type_id);
    encoding.special_tokens_mask.resize(encoding.ids.size(), item.text ? 0 : 1);
    if (!options.with_offsets) continue;
    if (item.text) {
      const std::vector<Offsets>& offsets = texts[*item.text].offsets;
      encoding.offsets.insert(encoding.offsets.end(), offsets.begin(), offsets.end());
    }
    encoding.offsets.resize(encoding.ids.size());
  }
  return encoding;
}

}  // namespace taper::text::tokenization
