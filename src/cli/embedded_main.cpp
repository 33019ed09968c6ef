// The main() that taper_add_executable() offers: `taper run` and `taper bench` on the embedded model. It
// reads its arguments with getopt, as CLI11 would add a megabyte.
#include <getopt.h>
#include <taper/embedded.h>
#include <taper/settings.h>

#include <charconv>
#include <cstring>

#include "cli/commands.h"
#include "cli/outputs.h"
#include "cli/report.h"

// Among the executable's sources, if it has operators of its own.
extern "C" [[gnu::weak]] void taper_define_operators();

namespace {

constexpr const char* kUsage = R"(Runs the model that this executable holds.

  -i, --input FILE   .npy by position, or .npz, .safetensors or .pt by name (default: the model's samples)
  -o, --output FILE  Write the outputs to .npz, .safetensors, .pt or .npy
  --threads N        Number of threads
  --bench            Time it
  --json             Print the report as JSON
)";

int parse_and_run(int argc, char** argv) {
  using namespace taper::cli;
  static constexpr option kOptions[] = {{"input", required_argument, nullptr, 'i'},
                                        {"output", required_argument, nullptr, 'o'},
                                        {"threads", required_argument, nullptr, 't'},
                                        {"bench", no_argument, nullptr, 'b'},
                                        {"json", no_argument, nullptr, 'j'},
                                        {"help", no_argument, nullptr, 'h'},
                                        {}};
  Options options;
  options.path = "the embedded model";
  options.open = [](const std::string&, const taper::LoadOptions& how) { return taper::load_embedded(how); };
  auto command = run;
  for (int letter = 0; (letter = getopt_long(argc, argv, "i:o:h", kOptions, nullptr)) != -1;) {
    if (letter == 'h') {
      std::fputs(kUsage, stdout);
      return 0;
    }
    if (letter == '?') {
      std::fputs(kUsage, stderr);
      return 2;
    }
    if (letter == 'i') options.inputs.emplace_back(optarg);
    if (letter == 'o') options.output = optarg;
    if (letter == 'b') command = bench;
    if (letter == 'j') options.json = true;
    if (letter != 't') continue;
    int threads = 0;
    if (*std::from_chars(optarg, optarg + std::strlen(optarg), threads).ptr != '\0' || threads < 1) {
      std::fputs("--threads takes a positive number\n", stderr);
      return 2;
    }
    taper::set_num_threads(threads);
  }
  if (optind < argc) {
    std::fputs(kUsage, stderr);
    return 2;
  }
  check_outputs({options.output}, {"/proc/self/exe"});
  check_outputs({options.output}, options.inputs);
  if (taper_define_operators) taper_define_operators();
  return command(options);
}

}  // namespace

int main(int argc, char** argv) {
  return taper::cli::exit_status([&] { return parse_and_run(argc, argv); });
}
