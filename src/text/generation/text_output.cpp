#include "text/generation/text_output.h"

#include <algorithm>

#include "base/text.h"

namespace taper::text {
namespace {

// The spaces that transformers removes under `clean_up_tokenization_spaces`, in its order.
constexpr std::string_view kLoosePunctuation[] = {" .",   " ?",  " !",  " ,",   " ' ",
                                                  " n't", " 'm", " 's", " 've", " 're"};

// The longest start of `text` that can be cleaned up without knowing what follows. Each pattern starts with a
// space and has at most three other bytes, so none reaches past three bytes that are not spaces.
size_t cleanable_size(std::string_view text) {
  constexpr size_t kReach = 3;
  const auto is_inside_character = [&](size_t i) { return i < text.size() && (text[i] & 0xC0) == 0x80; };
  for (size_t size = text.size(); size > 0; --size) {
    const std::string_view end = text.substr(size - std::min(size, kReach), std::min(size, kReach));
    if (end.find(' ') == std::string_view::npos && !is_inside_character(size)) return size;
  }
  return 0;
}

}  // namespace

std::string cleaned_up(std::string text) {
  for (const std::string_view loose : kLoosePunctuation)
    text = replace_all(text, loose, replace_all(loose, " ", ""));
  return text;
}

TextOutput::TextOutput(const Settings& settings, const ModelTraits& model)
    : options_(&settings.options), model_(&model) {
  if (!settings.with_text) return;
  constexpr size_t kContext = 8;
  const size_t context = settings.continues_text ? std::min(kContext, settings.prompt.size()) : 0;
  decoder_.emplace(*model.tokenizer, options_->skip_special_tokens, std::span(settings.prompt).last(context));
}

void TextOutput::add(Token token) {
  if (!decoder_) return;
  const Tokenizer& tokenizer = *model_->tokenizer;
  // A model's vocabulary may be padded with ids that have no text.
  const std::optional<std::string> name = tokenizer.id_to_token(token);
  if (!name) return;
  append(decoder_->step(token), false);
  // A stop string may be a special token, which the text leaves out.
  if (tokenizer.is_special(token) && std::ranges::count(*options_->stop_strings, *name) > 0) {
    finish();
    has_met_stop_string_ = true;
  }
}

void TextOutput::finish() {
  if (decoder_ && !has_met_stop_string_) append(decoder_->finish(), true);
  settled_ = text_.size();
}

void TextOutput::append(std::string_view piece, bool is_last) {
  if (model_->clean_up_tokenization_spaces) {
    uncleaned_ += piece;
    const size_t size = is_last ? uncleaned_.size() : cleanable_size(uncleaned_);
    text_ += cleaned_up(uncleaned_.substr(0, size));
    uncleaned_.erase(0, size);
  } else {
    text_ += piece;
  }
  look_for_stop_strings();
}

// A stop string can start only in the text that is not settled.
void TextOutput::look_for_stop_strings() {
  const std::string_view open = std::string_view(text_).substr(settled_);
  size_t begin = open.size();
  size_t end = open.size();
  for (const std::string& stop : *options_->stop_strings) {
    const size_t place = open.find(stop);
    if (place == std::string_view::npos) continue;
    has_met_stop_string_ = true;
    begin = std::min(begin, place);
    end = std::min(end, place + stop.size());
  }
  if (has_met_stop_string_) {
    text_.resize(settled_ + (options_->include_stop_string ? end : begin));
    settled_ = text_.size();
    return;
  }
  const auto starts_stop_string = [&](std::string_view rest) {
    return std::ranges::any_of(*options_->stop_strings,
                               [&](const std::string& stop) { return stop.starts_with(rest); });
  };
  while (settled_ < text_.size() && !starts_stop_string(std::string_view(text_).substr(settled_))) ++settled_;
}

}  // namespace taper::text
