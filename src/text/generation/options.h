// The members of GenerateOptions by name, for code that reads them from JSON or from keyword arguments.
#pragma once

#include <taper/text/generation.h>

namespace taper::text {

// Calls visit(name, member) with a pointer to each member that a generation configuration can set.
template <class Visit>
void for_each_config_option(Visit visit) {
  visit("max_new_tokens", &GenerateOptions::max_new_tokens);
  visit("do_sample", &GenerateOptions::do_sample);
  visit("temperature", &GenerateOptions::temperature);
  visit("top_k", &GenerateOptions::top_k);
  visit("top_p", &GenerateOptions::top_p);
  visit("min_p", &GenerateOptions::min_p);
  visit("repetition_penalty", &GenerateOptions::repetition_penalty);
  visit("num_beams", &GenerateOptions::num_beams);
  visit("stop_strings", &GenerateOptions::stop_strings);
  visit("max_length", &GenerateOptions::max_length);
  visit("min_new_tokens", &GenerateOptions::min_new_tokens);
  visit("min_length", &GenerateOptions::min_length);
  visit("length_penalty", &GenerateOptions::length_penalty);
  visit("early_stopping", &GenerateOptions::early_stopping);
  visit("renormalize_logits", &GenerateOptions::renormalize_logits);
  visit("no_repeat_ngram_size", &GenerateOptions::no_repeat_ngram_size);
  visit("encoder_no_repeat_ngram_size", &GenerateOptions::encoder_no_repeat_ngram_size);
  visit("eos_token_id", &GenerateOptions::eos_token_id);
  visit("bad_words_ids", &GenerateOptions::bad_words_ids);
  visit("suppress_tokens", &GenerateOptions::suppress_tokens);
  visit("begin_suppress_tokens", &GenerateOptions::begin_suppress_tokens);
  visit("forced_bos_token_id", &GenerateOptions::forced_bos_token_id);
  visit("forced_eos_token_id", &GenerateOptions::forced_eos_token_id);
  visit("prompt_lookup_num_tokens", &GenerateOptions::prompt_lookup_num_tokens);
  visit("max_matching_ngram_size", &GenerateOptions::max_matching_ngram_size);
}

// Does the same for every member.
template <class Visit>
void for_each_option(Visit visit) {
  for_each_config_option(visit);
  visit("seed", &GenerateOptions::seed);
  visit("include_stop_string", &GenerateOptions::include_stop_string);
  visit("presence_penalty", &GenerateOptions::presence_penalty);
  visit("frequency_penalty", &GenerateOptions::frequency_penalty);
  visit("logit_bias", &GenerateOptions::logit_bias);
  visit("slide_context", &GenerateOptions::slide_context);
  visit("skip_special_tokens", &GenerateOptions::skip_special_tokens);
}

}  // namespace taper::text
