// The main() that taper_add_executable() offers, which does `taper run` or `taper bench` on the embedded
// model. It parses its few options itself, because CLI11 would add a megabyte to the executable.
#include <taper/embedded.h>
#include <taper/settings.h>

#include <optional>
#include <span>

#include "base/check.h"
#include "base/platform/process.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "formats/tensors/overwriting.h"

// The executable's own sources define this function if they have operators of their own.
extern "C" [[gnu::weak]] void taper_define_operators();

namespace taper::cli {
namespace {

constexpr const char* kUsage = R"(Runs the model that this executable holds.

  -i, --input FILE   .npy by position, or .npz, .safetensors or .pt by name (default: the model's samples)
  -o, --output FILE  Write the outputs to .npz, .safetensors, .pt or .npy
  --threads N        Number of threads
  --bench            Time it
  --json             Print the report as JSON
)";

struct KnownOption {
  std::string_view name;
  std::string_view short_name;
  bool takes_value;
};

constexpr KnownOption kKnownOptions[] = {{"--input", "-i", true}, {"--output", "-o", true},
                                         {"--threads", "", true}, {"--bench", "", false},
                                         {"--json", "", false},   {"--help", "-h", false}};

struct ParsedOption {
  std::string_view name;  // Always the full long name.
  std::string value;
};

// Removes one option from the front of `words`. It accepts `--input x`, `--input=x`, `-i x` and `-ix`, and a
// long name may be cut short. Returns nothing if the option is unknown, or if its value is missing or
// unwanted.
std::optional<ParsedOption> take_option(std::span<char*>& words) {
  const std::string_view word = words[0];
  words = words.subspan(1);
  const bool is_long = word.starts_with("--");
  const std::string_view name = word.substr(0, is_long ? word.find('=') : 2);
  const bool has_attached_value = name.size() < word.size();
  for (const KnownOption& option : kKnownOptions) {
    const bool matches = is_long ? name != "--" && option.name.starts_with(name) : name == option.short_name;
    if (!matches || name.empty()) continue;
    if (has_attached_value && !option.takes_value) return std::nullopt;
    if (has_attached_value)
      return ParsedOption{option.name, std::string(word.substr(name.size() + (is_long ? 1 : 0)))};
    if (!option.takes_value) return ParsedOption{option.name, ""};
    if (words.empty()) return std::nullopt;
    const std::string value = words[0];
    words = words.subspan(1);
    return ParsedOption{option.name, value};
  }
  return std::nullopt;
}

int parse_and_run(std::span<char*> words) {
  Options options;
  options.path = "the embedded model";
  options.loader = [](const std::string& /*path*/, const LoadOptions& load) { return load_embedded(load); };
  auto* command = run;
  while (!words.empty()) {
    const std::string word = words[0];
    const std::optional<ParsedOption> option = take_option(words);
    if (!option) {
      print_line(stderr, detail::format("'{}' is not an option, or its value is missing or unwanted", word));
      std::fputs(kUsage, stderr);
      return kWrongUsage;
    }
    if (option->name == "--help") {
      std::fputs(kUsage, stdout);
      return 0;
    }
    if (option->name == "--input") options.inputs.push_back(option->value);
    if (option->name == "--output") options.output = option->value;
    if (option->name == "--bench") command = bench;
    if (option->name == "--json") options.json = true;
    if (option->name == "--threads") {
      const int threads = detail::parse_decimal<int>(option->value).value_or(0);
      if (threads < 1) {
        print_line(stderr, "--threads takes a positive number");
        return kWrongUsage;
      }
      set_num_threads(threads);
    }
  }
  detail::check_no_overwriting({options.output}, {detail::platform::executable_path()});
  detail::check_no_overwriting({options.output}, options.inputs);
  if (taper_define_operators) taper_define_operators();
  return command(options);
}

}  // namespace
}  // namespace taper::cli

int main(int argc, char** argv) {
  return taper::cli::run_main([&] { return taper::cli::parse_and_run({argv + 1, argv + argc}); });
}
