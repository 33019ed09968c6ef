// taper-select [--embed] OUT MODEL...
//
// A tool of the build, which writes the list of the models' operators as C++ source. With --embed there is
// one model, and the source holds the model too.
#include <cstdio>
#include <exception>

#include "base/atomic_file.h"
#include "runtime/files/selective_build.h"

int main(int argc, char** argv) {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  const bool embeds = !arguments.empty() && arguments[0] == "--embed";
  if (embeds) arguments.erase(arguments.begin());
  if (arguments.size() < 2 || (embeds && arguments.size() > 2)) {
    std::fputs("usage: taper-select [--embed] OUT MODEL...\n", stderr);
    return 2;
  }
  const std::vector<std::string> models(arguments.begin() + 1, arguments.end());
  try {
    std::string source = taper::detail::operator_list_source(models);
    if (embeds) source += taper::detail::embedded_model_source(models[0]);
    taper::detail::write_file_atomically(arguments[0], source);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
