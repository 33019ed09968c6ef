// `taper serve`.
#include <cstdlib>

#include "base/platform/console.h"
#include "base/text.h"
#include "cli/report.h"
#include "cli/text/input.h"
#include "text/server/access.h"
#include "text/server/server.h"

namespace taper::cli {
namespace {

using namespace detail;

std::optional<std::string> server_key(const TextOptions& text_options) {
  if (!text_options.key_file.empty()) {
    const std::string contents = join(InputStream(text_options.key_file).lines(), " ");
    const std::vector<std::string_view> words = split_text(contents, ' ');
    check(words.size() == 1, "{}: the file must hold the key and nothing else", text_options.key_file);
    return std::string(words[0]);
  }
  if (text_options.server.api_key) return text_options.server.api_key;
  const char* variable = std::getenv("TAPER_API_KEY");
  return variable ? std::optional<std::string>(variable) : std::nullopt;
}

// The file's name, without its folder and its extension.
std::string stem_of(const std::string& path) {
  const std::string name = path.substr(path.rfind('/') + 1);
  return name.substr(0, name.rfind('.'));
}

}  // namespace

int serve(const Options& options, const TextOptions& text_options) {
  text::server::ServerOptions server_options = text_options.server;
  server_options.api_key = server_key(text_options);
  text::server::check_access_options(server_options);  // Before the models, which may take long to load.
  const std::vector<std::string>& names = text_options.names;
  check(names.empty() || names.size() == options.paths.size(), "give --name once for each of the {} models",
        options.paths.size());
  std::vector<text::server::NamedModel> models;
  for (const std::string& path : options.paths) {
    models.push_back({names.empty() ? stem_of(path) : names[models.size()],
                      text::load(path, options.load, text_options.model)});
  }

  const platform::StopSignals signals(platform::StopSignals::Which::all);
  text::server::Server server(models, server_options);
  std::vector<std::string> ids;
  for (const text::server::NamedModel& model : models) ids.push_back(model.id);
  if (options.json) {
    print_json(JsonObject().add("url", server.url()).add("models", ids).text());
  } else {
    print_line(stdout, format("Serving {} on {}", join(ids), server.url()));
  }
  std::fflush(stdout);
  server.run([&] { return signals.count(); }, [](const std::string& line) { print_line(stderr, line); });
  return 0;
}

}  // namespace taper::cli
