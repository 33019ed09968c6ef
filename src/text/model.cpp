#include <algorithm>

#include "runtime/session.h"
#include "text/model_parts.h"

namespace taper::text {
namespace {

// As in transformers, what the file says about truncation and padding does not count.
std::optional<Tokenizer> tokenizer_of(const Program& program) {
  const auto file = program.extra_files().find("tokenizer.json");
  if (file == program.extra_files().end()) return std::nullopt;
  return with_error_context(program.session_().path() + ": tokenizer.json", [&] {
    return Tokenizer::from_str(file->second).without_truncation_or_padding();
  });
}

}  // namespace

void ModelParts::check_task(const char* job, std::initializer_list<Task> tasks) const {
  check(std::ranges::count(tasks, manifest.task) > 0,
        "{}: a model for {} cannot {}. That needs a model for {}", program.session_().path(), manifest.task,
        job, *tasks.begin());
}

Model::Model(const Program& program, const ModelOptions& options) {
  check(options.max_length >= 0, "max_length must be positive, or 0 for the model's own, not {}",
        options.max_length);
  check(options.max_batch > 0, "max_batch must be positive, not {}", options.max_batch);
  const Manifest manifest(program);
  const int64_t length =
      options.max_length == 0 ? manifest.max_length : std::min(options.max_length, manifest.max_length);
  parts_of_model_.reset(new ModelParts{program, manifest, options, length, tokenizer_of(program)});
}

const Program& Model::program() const { return parts_().program; }
Task Model::task() const { return parts_().manifest.task; }
const std::string& Model::name() const { return parts_().manifest.name; }
int64_t Model::max_length() const { return parts_().max_length; }

const Tokenizer& Model::tokenizer() const {
  const std::optional<Tokenizer>& tokenizer = parts_().tokenizer;
  if (!tokenizer) fail("{}: a model for {} has no tokenizer", program().session_().path(), task());
  return *tokenizer;
}

Model load(const std::string& path, const LoadOptions& load_options, const ModelOptions& options) {
  return Model(taper::load(path, load_options), options);
}

}  // namespace taper::text
