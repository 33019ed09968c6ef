// What the user has asked `taper hipify` to do, and the Job that this amounts to. The requests cover those of
// hipify-perl and of hipify_torch.
#pragma once

#include "hipify/project/job.h"

namespace taper::detail::hipify {

// Paths are as the user wrote them.
struct Request {
  Options options;
  std::vector<std::string> paths;  // Files and folders. A lone "-" is standard input.
  std::string project;             // Instead of `paths`: a folder to translate as a PyTorch extension.
  std::string config;              // Instead of `project`: a JSON file with hipify_torch's settings.
  std::string output;
  std::string custom_map;             // A JSON file.
  std::vector<std::string> includes;  // Globs.
  std::vector<std::string> ignores;   // Globs.
  std::vector<std::string> excluded;  // Like `ignores`, but paths.
  std::vector<std::string> include_folders;
  bool in_place = false;
  // The next three each keep the job from writing. A report does too, unless the user has said where to
  // write.
  bool no_output = false;
  bool check = false;
  bool diff = false;
  bool report = false;

  bool is_project() const { return !project.empty() || !config.empty(); }
};

// Reads the request's JSON files, if it has any.
Job make_job(Request request);

struct RequestResult : ProjectResult {
  // The translation of a single source that has no output file, and so belongs on standard output.
  std::string text_to_print;
};

// Runs the job that make_job() gave for this request.
RequestResult run_job(const Request& request, Job job);

}  // namespace taper::detail::hipify
