// `taper hipify`.
#include <taper/hipify.h>

#include <CLI/CLI.hpp>

#include "base/file.h"
#include "cli/commands.h"

namespace taper::cli {

int translate_to_hip(int argc, char** argv) {
  CLI::App app("Translates CUDA source to HIP.", "taper hipify");
  std::string path;
  app.add_option("PATH", path)->required();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const std::string text = hipify::translate(detail::read_file(path).text()).text;
  std::fwrite(text.data(), 1, text.size(), stdout);
  return 0;
}

}  // namespace taper::cli
