// The subcommands of `taper`. Each calls the libraries, prints a report as text or as JSON, and returns the
// exit status.
#pragma once

#include <taper/quantize.h>

#include <string>
#include <vector>

namespace taper::cli {

// The parsed arguments of every subcommand but `monitor` and `hipify`.
struct Options {
  Program open_program() const { return loader(path, load); }

  std::string path;                // The model, or the file to convert.
  std::vector<std::string> paths;  // `ops` and `flight` take several files instead.
  LoadOptions load;
  // An executable that holds its model has a loader of its own.
  Program (*loader)(const std::string& path, const LoadOptions& options) = taper::load;
  std::vector<std::string> inputs;  // Files of tensors.
  std::vector<std::string> plugins;
  std::string output;
  bool json = false;

  // For `inspect`.
  bool plan = false;
  bool graph = false;
  bool passes = false;

  // For `bench` and `profile`. If `runs` is 0, they run for `seconds`.
  int runs = 0;
  double seconds = 3;

  // For `profile`.
  std::string trace;
  std::string html;
  std::string baseline;  // The model or the saved profile to compare with.
  size_t rows = 20;

  // For `quantize`.
  std::string scheme;
  QuantizeOptions quantize;
  std::optional<size_t> sensitive_layers;
  std::optional<int64_t> calibration_tokens;
  std::vector<std::string> evaluation;  // Files of text.

  // For `compile`.
  std::string architecture;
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
// `taper hipify` parses its own arguments, which follow `argv[0]`.
int translate_to_hip(int argc, char** argv);

}  // namespace taper::cli
