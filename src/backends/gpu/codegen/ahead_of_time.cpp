// Compiles a model's kernels ahead of time, with no GPU. A dry run of the model on a fake driver collects the
// source of every kernel that it launches.
#include <taper/program.h>

#include <list>

#include "backends/gpu/codegen/kernel_files.h"
#include "backends/gpu/vendor.h"
#include "base/cancel.h"
#include "base/scoped.h"
#include "runtime/inputs.h"
#include "runtime/session.h"

namespace taper::detail::gpu {
namespace {

// A driver that records the launched kernels and computes nothing. Every download gives zeros.
class DryRunDriver final : public Driver, public Vendor {
 public:
  DryRunDriver() {
    properties_.total_memory = int64_t{1} << 50;
    properties_.multi_processor_count = 128;
  }

  bool has_libraries = false;  // Whether to pretend that the vendor's libraries accept every call.
  std::map<Handle, Source> launched;

  const Properties& properties() const override { return properties_; }
  std::byte* allocate(int64_t bytes) override {
    auto* block = std::bit_cast<std::byte*>(next_address_);
    next_address_ += bytes;
    return block;
  }
  void release(std::byte* /*block*/) override {}
  void upload(Handle /*stream*/, std::byte* /*to*/, const std::byte* /*from*/, int64_t /*bytes*/) override {}
  void download(Handle /*stream*/, std::byte* to, const std::byte* /*from*/, int64_t bytes) override {
    std::fill_n(to, bytes, std::byte{});
  }
  void copy(Handle /*stream*/, std::byte* /*to*/, const std::byte* /*from*/, int64_t /*bytes*/) override {}
  Handle create_stream() override { return this; }
  void synchronize(Handle /*stream*/) override {}
  bool is_idle(Handle /*stream*/) override { return true; }
  Handle record_event(Handle /*stream*/) override { return this; }
  void destroy_event(Handle /*event*/) noexcept override {}
  bool is_reached(Handle /*event*/) override { return true; }
  void wait_on_host(Handle /*event*/) override {}
  void wait_in_stream(Handle /*stream*/, Handle /*event*/) override {}
  int64_t nanoseconds(Handle /*start*/, Handle /*end*/) override { return 0; }
  Handle build(const Source& source, std::string* /*binary*/) override {
    return &sources_.emplace_back(source);
  }
  Handle load(const std::string& /*name*/, const std::string& /*binary*/) override { return nullptr; }
  void launch(Handle /*stream*/, const Launch& launch) override {
    launched.emplace(launch.function, *static_cast<Source*>(launch.function));
  }
  void begin_capture(Handle /*stream*/) override {}
  Handle end_capture(Handle /*stream*/) noexcept override { return nullptr; }
  void launch_graph(Handle /*stream*/, Handle /*graph*/) override {}
  void destroy_graph(Handle /*graph*/) noexcept override {}

  Vendor* vendor() override { return has_libraries ? this : nullptr; }
  bool multiply(const Tensor& /*out*/, const Tensor& /*a*/, const Tensor& /*b*/) override { return true; }
  bool convolve(const Tensor& /*out*/, const Tensor& /*input*/, const Tensor& /*weight*/,
                const Window& /*window*/) override {
    return true;
  }
  bool correlate(const Tensor& /*out*/, const Tensor& /*small*/, const Tensor& /*large*/,
                 const Window& /*window*/) override {
    return true;
  }
  bool factorize_cholesky(const Tensor& /*matrices*/, const Tensor& /*info*/) override { return true; }
  bool attend(const Tensor& /*out*/, const Tensor& /*query*/, const Tensor& /*key*/, const Tensor& /*value*/,
              double /*scale*/, bool /*is_causal*/) override {
    return true;
  }

 private:
  Properties properties_;
  uint64_t next_address_ = uint64_t{1} << 61;  // Outside any process's address space.
  std::list<Source> sources_;                  // A kernel's Handle points to its entry.
};

// Each dialect has one DryRunDriver for the whole process, so dry runs take turns.
constinit Mutex dry_run_mutex;

std::map<Handle, Source> collect_kernels(const std::string& model, Device::Type dialect,
                                         const TensorList& inputs, LoadOptions options) {
  const std::lock_guard lock(dry_run_mutex);
  static auto& fake_devices = *new std::map<Device::Type, Device>;
  if (!fake_devices.contains(dialect))
    fake_devices[dialect] = add_stand_in(dialect, std::make_unique<DryRunDriver>());
  auto& driver = static_cast<DryRunDriver&>(gpu_of(fake_devices[dialect]).driver());
  driver.launched.clear();
  options.device = fake_devices[dialect];
  // The machine that runs the model may or may not have the vendor's libraries, and each case needs other
  // kernels.
  for (const bool has_libraries : {false, true}) {
    driver.has_libraries = has_libraries;
    const Program program = load(model, options);
    ProgramSession& session = program.session_();
    TensorList copies;
    for (const Tensor& t : inputs) copies.push_back(t.cpu().clone());
    session.run(inputs.empty() ? sample_leaves(session) : leaves_for(session, copies));
  }
  return std::move(driver.launched);
}

}  // namespace
}  // namespace taper::detail::gpu

std::vector<std::string> taper::gpu::compile(const std::string& model, const std::string& architecture,
                                             const std::string& directory, const TensorList& inputs,
                                             LoadOptions options) {
  using namespace detail::gpu;
  const Device::Type dialect = dialect_of(architecture);
  detail::check(!directory.empty(), "the directory has no name");
  const detail::EagerScope eagerly;
  const detail::NoGrad no_grad;
  std::vector<std::string> names;
  for (auto& [function, source] : collect_kernels(model, dialect, inputs, std::move(options))) {
    detail::stop_if_cancelled();
    source.debug_path = settings()->debug ? source_path(directory, dialect, source) : "";
    write_kernel(directory, dialect, source, compile_for(source, architecture));
    names.push_back(stem_of(source));
  }
  std::ranges::sort(names);
  return names;
}
