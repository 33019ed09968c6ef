#include "runtime/files/loading.h"

#include <taper/embedded.h>

#include "base/optional_parts.h"
#include "formats/pt2/pt2.h"
#include "formats/tensors/tensor_files.h"
#include "runtime/modules/parts.h"
#include "runtime/moving.h"
#include "runtime/weights/packing.h"
#include "runtime/weights/releasing.h"

namespace taper {
namespace detail {
namespace {

void check_has_operators(const Exported& model) {
  const std::set<std::string>& missing = model.missing_operators;
  if (missing.empty()) return;
  const std::string names = join(missing);
  const bool is_for_gpu =
      std::ranges::any_of(std::array{"cudnn", "miopen", "flash_attention", "efficient_attention"},
                          [&](const char* word) { return names.find(word) != std::string::npos; });
  fail("the model needs {} that {} does not have: {}{}",
       missing.size() == 1 ? "an operator" : format("{} operators", missing.size()),
       is_selective() ? "this selective build of Taper" : "Taper", names,
       is_for_gpu ? ". Export it on the CPU, or without run_decompositions()" : "");
}

// Sets the model's autocast type. A file's optimized graph is of no use for another type than its own.
void set_precision(Exported& model, DType precision) {
  check(precision == DType::float32 || precision == DType::bfloat16,
        "the precision must be float32 or bfloat16, not {}", precision);
  const std::optional<DType> autocast = precision == DType::float32 ? std::nullopt : std::optional(precision);
  if (model.precision != autocast) model.optimized.reset();
  model.precision = autocast;
}

Bytes open_program_file(const std::string& path, const LoadOptions& options) {
  return with_error_context(
      path, [&] { return open_data_file(path, options.mmap.value_or(false), options.verify); });
}

Exported read_program_file(const Bytes& bytes, const LoadOptions& options) {
  Exported model;
  if (is_packed_file(bytes)) {
    check(options.model.empty(), "a .taper file holds one program, so `model` must not be given");
    model = if_built<kLoadsTaper>(".taper files",
                                  [&] { return read_packed_file(bytes, optimizer_fingerprint()); });
  } else {
    model = if_built<kLoadsPt2>(".pt2 archives", [&] { return read_pt2(bytes, options.model); });
  }
  model.approximate_training = options.approximate_training;
  if (options.precision) set_precision(model, *options.precision);
  return model;
}

// Returns whether any parameter then requires grad.
bool require_grad_as_recorded(const ProgramSession& session) {
  const std::vector<Weight>& weights = session.model().weights;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i].is_trainable()) session.own_weights().shown()[i].requires_grad_();
  }
  return std::ranges::any_of(weights, &Weight::is_trainable);
}

Program load_copy(const void* data, size_t size, const char* name, const LoadOptions& options) {
  Bytes bytes = with_error_context(name, [&] {
    check(data && size > 0, "it is empty");
    return Bytes::copy_of({static_cast<const char*>(data), size});
  });
  bytes.verify = true;
  return load_bytes(std::move(bytes), name, options);
}

}  // namespace

void print_warning(const std::string& subject, const std::string& warning) {
  std::string line = format("{}: warning: {}", subject, warning);
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  std::fputs((line + "\n").c_str(), stderr);
}

Exported read_exported(const std::string& path, const LoadOptions& options) {
  const Bytes bytes = open_program_file(path, options);
  return with_error_context(path, [&] { return read_program_file(bytes, options); });
}

Program make_program(Exported model, const std::string& name, const LoadOptions& options) {
  const DispatchGuard guard(dispatch_state().without_autocast());
  check_has_operators(model);
  std::optional<Graph> optimized = std::exchange(model.optimized, std::nullopt);
  if (!options.optimize || !backend_of(options.device).capabilities.packs_weights) optimized.reset();

  adopt_tilings(std::exchange(model.tilings, {}));
  auto shared = std::make_shared<SharedProgram>(std::move(model), name, options.optimize);
  auto session = std::make_shared<ProgramSession>(std::move(shared));
  session->threads = options.threads;
  if (options.device.is_meta())
    session->own_weights().show_as_meta();
  else
    move_session(*session, options.device);
  // A graph that was optimized for fixed weights would never run in a program that is to be trained.
  const bool is_trained = options.trainable && require_grad_as_recorded(*session);
  if (!options.device.is_meta() && !is_trained) session->prepare(std::move(optimized));
  if constexpr (kHasTraining) {
    const std::set<std::string>& in_other_mode = session->model().in_other_mode;
    if (!in_other_mode.empty()) Parts::of(*session).set_saved_modes(in_other_mode);
  }
  return Program(std::move(session));
}

Program load_bytes(Bytes bytes, const std::string& name, const LoadOptions& options) {
  const Span span(profiler::Kind::compilation, "taper::load");
  bytes.verify = bytes.verify || options.verify;
  Program program = with_error_context(name, [&] {
    const ThreadScope thread_scope(checked_threads(options.threads, 0));
    Exported model = read_program_file(bytes, options);
    check_has_checksums(!options.verify || !model.lacks_checksums);
    return make_program(std::move(model), name, options);
  });
  for (const std::string& warning : program.warnings()) {
    if (!options.quiet) print_warning(name, warning);
  }
  return program;
}

Program load_in_place(void* data, size_t size, const LoadOptions& options) {
  constexpr const char* kName = "the embedded model";
  if (!options.mmap.value_or(true)) return load_copy(data, size, kName, options);
  return load_bytes({static_cast<std::byte*>(data), static_cast<int64_t>(size), nullptr}, kName, options);
}

}  // namespace detail

Program load(const std::string& path, const LoadOptions& options) {
  const int threads =
      detail::with_error_context(path, [&] { return detail::checked_threads(options.threads, 0); });
  const detail::ThreadScope thread_scope(threads);
  return load_bytes(detail::open_program_file(path, options), path, options);
}

Program load_from_memory(const void* data, size_t size, const LoadOptions& options) {
  return detail::load_copy(data, size, "the archive in memory", options);
}

}  // namespace taper
