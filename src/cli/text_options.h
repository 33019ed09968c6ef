// The command line of the subcommands that need the text library. A build without that library still has
// them, so that they can say what is missing.
#pragma once

#include <CLI/CLI.hpp>
#include <span>

#include "cli/text/commands.h"

namespace taper::cli {

struct TextCommand {
  const char* name;
  const char* description;
  // Adds the arguments that follow the model, which is the first one.
  void (*declare)(CLI::App& sub, Options& options, TextOptions& text_options);
  int (*run)(const Options& options, const TextOptions& text_options);
  bool takes_several_models = false;
};

std::span<const TextCommand> text_commands();

}  // namespace taper::cli
