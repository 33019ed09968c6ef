// `taper convert`.
#include "cli/commands.h"
#include "cli/report.h"
#include "formats/tensors/tensor_files.h"
#include "runtime/files/saving.h"

namespace taper::cli {
namespace {

using namespace detail;

void check_output_format(const std::string& output) {
  if (is_program_file_name(output)) return;
  try {
    check_tensor_file_name(output);
  } catch (const Error& error) {
    fail("{}: {} for tensors, or in .pt2, .taper or .onnx for a program", output, error.what());
  }
}

void convert_program(Options options) {
  check(!options.load.precision || extension_of(options.output) == ".taper",
        "only a .taper file keeps a precision");
  options.load.optimize = false;  // The program is only saved, and never run.
  options.open_program().save(options.output);
}

void convert_tensors(const Options& options) {
  check(!options.load.precision && options.load.model.empty(),
        "--precision and --model are for programs, not for files of tensors");
  save_tensors(load_tensors(options.path, options.load.mmap.value_or(false), options.load.verify),
               options.output);
}

}  // namespace

int convert(const Options& options) {
  check_output_format(options.output);
  Report report;
  report.add_file_size("input_bytes", options.path);
  if (is_program_file_name(options.output)) {
    convert_program(options);
  } else {
    convert_tensors(options);
  }
  report.add_file_size("output_bytes", options.output).print(options.json);
  return 0;
}

}  // namespace taper::cli
