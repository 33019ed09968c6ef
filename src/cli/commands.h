// The subcommands. Each prints its report, as text or as JSON, and returns the exit status.
#pragma once

#include <taper/quantize.h>

#include <string>
#include <vector>

namespace taper::cli {

struct Options {
  std::string path;
  std::vector<std::string> paths;  // For `ops` and `flight`.
  LoadOptions load;
  // An executable that holds its model has another.
  Program (*open)(const std::string& path, const LoadOptions& options) = taper::load;
  std::vector<std::string> inputs, plugins;
  std::string output;
  bool json = false, plan = false;
  int runs = 0;  // 0 runs for `seconds`.
  double seconds = 3;
  std::string scheme, architecture;
  QuantizeOptions quantize;
  size_t sensitive = 5;
  std::string trace, html, baseline;  // For `profile`.
  size_t rows = 20;
};

int run(const Options& options);
int bench(const Options& options);
int profile(const Options& options);
int inspect(const Options& options);
int convert(const Options& options);
int quantize(const Options& options);
int compile_kernels(const Options& options);
int list_operators(const Options& options);
int explain_flight(const Options& options);
int config(const Options& options);
// It reads its own arguments, which follow `argv[0]`.
int translate_to_hip(int argc, char** argv);

}  // namespace taper::cli
