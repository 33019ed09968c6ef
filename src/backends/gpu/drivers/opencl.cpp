// The Driver for OpenCL 1.2. A stream is an in-order command queue.
#include <thread>

#include "backends/gpu/drivers/opencl_api.h"
#include "base/mutex.h"

namespace taper::detail::gpu {
namespace {

const OpenClApi& cl() {
  static const auto& api = *new OpenClApi;
  return api;
}

void check_cl(int status, const char* call) {
  if (status == OpenClApi::kSuccess) return;
  const bool is_memory = status == OpenClApi::kNoDeviceMemory || status == OpenClApi::kNoHostMemory;
  raise(is_memory ? Error::Kind::memory : Error::Kind::runtime, "{} failed with OpenCL's error {}{}",
        {call, status, is_memory ? ": out of memory" : ""});
}

template <class F, class... Arguments>
void call_cl(const F& function, Arguments... arguments) {
  check_cl(function(arguments...), function.name);
}

// Calls a function that returns a new object, and gives its status through its last parameter.
template <class F, class... Arguments>
Handle create(const F& function, Arguments... arguments) {
  int status = 0;
  Handle object = function(arguments..., &status);
  check_cl(status, function.name);
  return object;
}

// Calls one of the clGet*Info functions, and returns the value as a T.
template <class T, class F, class... Arguments>
T get_info(const F& function, Arguments... arguments) {
  if constexpr (std::is_same_v<T, std::string>) {
    size_t size = 0;
    call_cl(function, arguments..., 0, nullptr, &size);
    std::string text(size, '\0');
    call_cl(function, arguments..., size, text.data(), nullptr);
    return text.substr(0, text.find('\0'));
  } else {
    T value{};
    call_cl(function, arguments..., sizeof value, &value, nullptr);
    return value;
  }
}

// An OpenCL buffer has no address, but tensors and plans do arithmetic on addresses. So each buffer gets a
// fake one, outside any process's address space: bit 62 is set, bits 40 to 61 hold the buffer's number, and
// the low 40 bits hold an offset in the buffer.
constexpr int kOffsetBits = 40;
constexpr uint64_t kTag = uint64_t{1} << 62;
constexpr uint64_t kMaxBuffers = kTag >> kOffsetBits;

// Maps between buffers and their fake addresses.
class BufferTable {
 public:
  std::byte* add(Handle buffer) {
    const std::lock_guard lock(mutex_);
    if (free_numbers_.empty()) {
      free_numbers_.push_back(buffers_.size());
      buffers_.emplace_back();
    }
    const uint64_t number = free_numbers_.back();
    check(number < kMaxBuffers, "there are more than {} blocks of memory", kMaxBuffers);
    free_numbers_.pop_back();
    buffers_[number] = buffer;
    return std::bit_cast<std::byte*>(kTag | number << kOffsetBits);
  }

  Handle remove(const std::byte* block) {
    const std::lock_guard lock(mutex_);
    free_numbers_.push_back(number_of(block));
    return buffers_[free_numbers_.back()];
  }

  // Returns the buffer that holds an address, and the offset in that buffer.
  std::pair<Handle, size_t> find(const std::byte* address) {
    const std::lock_guard lock(mutex_);
    return {buffers_.at(number_of(address)), std::bit_cast<uint64_t>(address) % (uint64_t{1} << kOffsetBits)};
  }

 private:
  static uint64_t number_of(const std::byte* address) {
    return (std::bit_cast<uint64_t>(address) ^ kTag) >> kOffsetBits;
  }

  Mutex mutex_;
  std::vector<Handle> buffers_;
  std::vector<uint64_t> free_numbers_;
};
auto& buffers = *new BufferTable;

// OpenCL 1.2 has no graphs, so a capture records a list of commands. Replaying the list still saves the time
// that generating and looking up each kernel takes.
using Commands = std::vector<std::function<void(Handle stream)>>;

class OpenClDriver : public Driver {
 public:
  explicit OpenClDriver(Handle device)
      : device_(device),
        context_(create(cl().create_context, nullptr, 1, &device_, nullptr, nullptr)),
        max_allocation_(get_info<int64_t>(cl().device_info, device, OpenClApi::kMaxAllocationSize)) {
    const auto text = [&](uint32_t key) { return get_info<std::string>(cl().device_info, device, key); };
    const auto has_extension = [all = text(OpenClApi::kExtensions)](const char* name) {
      return all.find(name) != std::string::npos;
    };
    properties_.name = text(OpenClApi::kName);
    properties_.compiler = text(OpenClApi::kVersion) + " " + text(OpenClApi::kDriverVersion);
    properties_.total_memory = get_info<int64_t>(cl().device_info, device, OpenClApi::kGlobalMemorySize);
    properties_.multi_processor_count = get_info<int>(cl().device_info, device, OpenClApi::kComputeUnits);
    properties_.has_float64 = has_extension("cl_khr_fp64") && has_extension("cl_khr_int64_base_atomics");
    // Without correctly rounded division, x / x need not be 1.
    const auto float_features = get_info<uint64_t>(cl().device_info, device, OpenClApi::kFloatFeatures);
    if ((float_features & OpenClApi::kCorrectlyRoundedDivide) != 0)
      options_ += " -cl-fp32-correctly-rounded-divide-sqrt";
    const auto threads = get_info<size_t>(cl().device_info, device, OpenClApi::kMaxWorkGroupSize);
    check(threads >= kThreads, "{} has work groups of {}, and Taper needs {}", properties_.name, threads,
          kThreads);
  }

  const Properties& properties() const override { return properties_; }

  std::byte* allocate(int64_t bytes) override {
    if (bytes > max_allocation_) {
      raise(Error::Kind::memory, "out of memory: a block of {} bytes is needed, and the largest on {} has {}",
            {bytes, properties_.name, max_allocation_});
    }
    int status = 0;
    Handle buffer = cl().create_buffer(context_, OpenClApi::kReadWrite, bytes, nullptr, &status);
    return status == OpenClApi::kSuccess ? buffers.add(buffer) : nullptr;
  }

  void release(std::byte* block) override { call_cl(cl().release_buffer, buffers.remove(block)); }

  void upload(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) override {
    const auto [buffer, offset] = buffers.find(to);
    call_cl(cl().write, stream, buffer, 1, offset, bytes, from, 0, nullptr, nullptr);
  }

  void download(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) override {
    const auto [buffer, offset] = buffers.find(from);
    call_cl(cl().read, stream, buffer, 1, offset, bytes, to, 0, nullptr, nullptr);
  }

  void copy(Handle stream, std::byte* to, const std::byte* from, int64_t bytes) override {
    if (Commands* commands = captured(stream))
      return commands->push_back([=, this](Handle replay_stream) { copy(replay_stream, to, from, bytes); });
    const auto [target, target_offset] = buffers.find(to);
    const auto [source, source_offset] = buffers.find(from);
    call_cl(cl().copy, stream, source, target, source_offset, target_offset, bytes, 0, nullptr, nullptr);
  }

  Handle create_stream() override {
    return create(cl().create_queue, context_, device_, OpenClApi::kProfiling);
  }
  void synchronize(Handle stream) override { call_cl(cl().finish, stream); }

  // OpenCL cannot query a queue, so this enqueues a marker. On an idle queue the marker completes at once,
  // but on another thread, so it is polled for up to 10 ms.
  bool is_idle(Handle stream) override {
    const std::unique_ptr<void, decltype(&release_event)> end(record_event(stream), release_event);
    for (int tries = 0; tries < 50 && !is_reached(end.get()); ++tries)
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    return is_reached(end.get());
  }

  Handle record_event(Handle stream) override {
    Handle event = nullptr;
    call_cl(cl().enqueue_marker, stream, 0, nullptr, &event);
    call_cl(cl().flush, stream);  // Without a flush, another stream could wait for the event forever.
    return event;
  }

  void destroy_event(Handle event) noexcept override { release_event(event); }

  bool is_reached(Handle event) override {
    const int status = get_info<int>(cl().event_info, event, OpenClApi::kStatus);
    // A negative status is an error, and a positive one means that the command is queued or running.
    check_cl(std::min(status, OpenClApi::kComplete), "a command");
    return status == OpenClApi::kComplete;
  }

  void wait_on_host(Handle event) override { call_cl(cl().wait, 1, &event); }
  void wait_in_stream(Handle stream, Handle event) override {
    call_cl(cl().enqueue_barrier, stream, 1, &event, nullptr);
  }

  int64_t nanoseconds(Handle start, Handle end) override {
    return get_info<int64_t>(cl().event_profiling_info, end, OpenClApi::kEndTime) -
           get_info<int64_t>(cl().event_profiling_info, start, OpenClApi::kEndTime);
  }

  Handle build(const Source& source, std::string* binary) override {
    const bool is_debugged = !source.debug_path.empty();
    const char* text = source.text.c_str();
    const Program program(create(cl().program_from_source, context_, 1, &text, nullptr), release_program);
    const auto build_with = [&](const std::string& options) {
      return cl().build(program.get(), 1, &device_, options.c_str(), nullptr, nullptr);
    };
    int status = build_with(is_debugged ? options_ + " -g" : options_);
    // The option -g is from OpenCL 2.0, so a compiler may reject it.
    if (status != OpenClApi::kSuccess && is_debugged) status = build_with(options_);
    if (status != OpenClApi::kSuccess) {
      fail("the kernel {} does not compile:\n{}", source.name,
           get_info<std::string>(cl().build_info, program.get(), device_, OpenClApi::kBuildLog));
    }
    if (binary) {
      binary->resize(get_info<size_t>(cl().program_info, program.get(), OpenClApi::kBinarySizes));
      char* first = binary->data();
      call_cl(cl().program_info, program.get(), OpenClApi::kBinaries, sizeof(void*),
              static_cast<void*>(&first), nullptr);
    }
    return create(cl().create_kernel, program.get(), source.name.c_str());
  }

  Handle load(const std::string& name, const std::string& binary) override {
    const size_t size = binary.size();
    const auto* first = reinterpret_cast<const unsigned char*>(binary.data());
    int status = 0;
    const Program program(cl().program_from_binary(context_, 1, &device_, &size, &first, nullptr, &status),
                          release_program);
    if (status == OpenClApi::kSuccess) status = cl().build(program.get(), 1, &device_, "", nullptr, nullptr);
    return status == OpenClApi::kSuccess ? cl().create_kernel(program.get(), name.c_str(), &status) : nullptr;
  }

  void launch(Handle stream, const Launch& launch) override {
    std::vector<int64_t> words(launch.words.begin(), launch.words.end());
    if (Commands* commands = captured(stream)) {
      return commands->push_back(
          [this, function = launch.function, blocks = launch.blocks, words,
           addresses = std::vector(launch.buffers.begin(), launch.buffers.end())](Handle replay_stream) {
            this->launch(replay_stream, {function, blocks, addresses, words});
          });
    }
    // OpenCL keeps the arguments in the kernel object, which all threads share.
    const std::lock_guard lock(mutex_);
    uint32_t next = 0;
    for (const std::byte* address : launch.buffers) {
      auto [buffer, offset] = buffers.find(address);
      words[next] = static_cast<int64_t>(offset);
      call_cl(cl().set_argument, launch.function, next++, sizeof(Handle), static_cast<const void*>(&buffer));
    }
    call_cl(cl().set_argument, launch.function, next, words.size() * sizeof(int64_t), words.data());
    const size_t local = kThreads;
    const size_t global = launch.blocks * local;
    call_cl(cl().launch, stream, launch.function, 1, nullptr, &global, &local, 0, nullptr, nullptr);
  }

  void begin_capture(Handle stream) override { capture = {stream, new Commands}; }
  Handle end_capture(Handle /*stream*/) noexcept override { return std::exchange(capture, {}).second; }

  void launch_graph(Handle stream, Handle graph) override {
    for (const auto& command : *static_cast<Commands*>(graph)) command(stream);
  }

  void destroy_graph(Handle graph) noexcept override { delete static_cast<Commands*>(graph); }

 private:
  static void release_event(Handle event) { cl().release_event(event); }
  static void release_program(Handle program) { cl().release_program(program); }
  using Program = std::unique_ptr<void, decltype(&release_program)>;

  // The stream that this thread is capturing, and the commands recorded so far.
  static inline constinit thread_local std::pair<Handle, Commands*> capture{};
  static Commands* captured(Handle stream) { return capture.first == stream ? capture.second : nullptr; }

  Handle device_;
  Handle context_;
  int64_t max_allocation_;
  std::string options_ = "-w";
  Properties properties_;
  Mutex mutex_;
};

class OpenClPlatform final : public Platform {
 public:
  int count() override { return static_cast<int>(devices().size()); }
  std::unique_ptr<Driver> open(int index) override {
    return std::make_unique<OpenClDriver>(devices()[index]);
  }

 private:
  // Lists the devices of all OpenCL platforms, with the GPUs first.
  static std::vector<Handle> devices() {
    constexpr const char* kAdvice =
        "Install the GPU's OpenCL driver, or pocl-opencl-icd to run kernels on the CPU";
    cl().library.require(kAdvice);
    check_opencl_can_load();
    std::array<Handle, 64> platforms{};
    uint32_t platform_count = 0;
    if (cl().get_platforms(platforms.size(), platforms.data(), &platform_count) != OpenClApi::kSuccess)
      platform_count = 0;
    std::vector<Handle> all;
    for (Handle platform : std::span(platforms).first(std::min<size_t>(platform_count, platforms.size()))) {
      std::array<Handle, Device::kMax_> listed{};
      uint32_t found = 0;
      if (cl().get_devices(platform, OpenClApi::kAnyType, listed.size(), listed.data(), &found) ==
          OpenClApi::kSuccess)
        all.insert(all.end(), listed.begin(), listed.begin() + std::min<size_t>(found, listed.size()));
    }
    check(!all.empty(), "OpenCL finds no device. {}", kAdvice);
    std::ranges::stable_partition(all, [](Handle device) {
      return (get_info<uint64_t>(cl().device_info, device, OpenClApi::kType) & OpenClApi::kGpu) != 0;
    });
    return all;
  }
};

}  // namespace

Platform& opencl_platform() {
  static OpenClPlatform platform;
  return platform;
}

}  // namespace taper::detail::gpu
