// The subcommands of `taper` that need the text library.
#pragma once

#include <taper/text.h>

#include "cli/commands.h"
#include "text/server/options.h"

namespace taper::cli {

// Their arguments, besides those in Options. `Options::inputs` has their files of texts or of sound.
struct TextOptions {
  text::ModelOptions model;
  std::vector<std::string> texts;  // Those that are given as arguments.

  // For `generate` and `chat`.
  text::GenerateOptions generate;
  std::optional<std::string> system;

  text::EmbedOptions embed;
  text::ClassifyOptions classify;

  // For `rerank`.
  std::string query;
  int64_t top = INT64_MAX;

  // For `transcribe`.
  text::TranscribeOptions transcribe;
  std::string format;

  // For `serve`.
  text::server::ServerOptions server;
  std::vector<std::string> names;
  std::string key_file;
};

int generate(const Options& options, const TextOptions& text_options);
int chat(const Options& options, const TextOptions& text_options);
int embed(const Options& options, const TextOptions& text_options);
int rerank(const Options& options, const TextOptions& text_options);
int classify(const Options& options, const TextOptions& text_options);
int transcribe(const Options& options, const TextOptions& text_options);
int serve(const Options& options, const TextOptions& text_options);

}  // namespace taper::cli
