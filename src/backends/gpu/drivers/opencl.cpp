// The driver for OpenCL 1.2.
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

// For the functions that return an object, and their status through a last parameter.
template <class F, class... Arguments>
Handle create(const F& function, Arguments... arguments) {
  int status = 0;
  Handle made = function(arguments..., &status);
  check_cl(status, function.name);
  return made;
}

template <class T, class F, class... Arguments>
T ask(const F& function, Arguments... arguments) {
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

// A buffer has no address, so it gets one that no process has: a tag, a number, and the offset in it.
constexpr int kOffsetBits = 40;
constexpr uint64_t kTag = uint64_t{1} << 62, kMostBuffers = kTag >> kOffsetBits;

class Buffers {
 public:
  std::byte* add(Handle buffer) {
    const std::lock_guard lock(mutex_);
    if (unused_.empty()) {
      unused_.push_back(all_.size());
      all_.emplace_back();
    }
    const uint64_t number = unused_.back();
    check(number < kMostBuffers, "there are more than {} blocks of memory", kMostBuffers);
    unused_.pop_back();
    all_[number] = buffer;
    return std::bit_cast<std::byte*>(kTag | number << kOffsetBits);
  }

  Handle remove(const std::byte* block) {
    const std::lock_guard lock(mutex_);
    unused_.push_back(number_of(block));
    return all_[unused_.back()];
  }

  std::pair<Handle, size_t> find(const std::byte* address) {
    const std::lock_guard lock(mutex_);
    return {all_.at(number_of(address)), std::bit_cast<uint64_t>(address) % (uint64_t{1} << kOffsetBits)};
  }

 private:
  static uint64_t number_of(const std::byte* address) {
    return (std::bit_cast<uint64_t>(address) ^ kTag) >> kOffsetBits;
  }

  Mutex mutex_;
  std::vector<Handle> all_;
  std::vector<uint64_t> unused_;
};
auto& buffers = *new Buffers;

// OpenCL 1.2 has no graphs. A list of the commands still spares a run the generator.
using Commands = std::vector<std::function<void(Handle stream)>>;

class OpenClDriver : public Driver {
 public:
  explicit OpenClDriver(Handle device)
      : device_(device),
        context_(create(cl().create_context, nullptr, 1, &device_, nullptr, nullptr)),
        largest_(ask<int64_t>(cl().device_info, device, OpenClApi::kLargestBlock)) {
    const auto text = [&](uint32_t key) { return ask<std::string>(cl().device_info, device, key); };
    const auto has = [all = text(OpenClApi::kExtensions)](const char* name) {
      return all.find(name) != std::string::npos;
    };
    properties_.name = text(OpenClApi::kName);
    properties_.compiler = text(OpenClApi::kVersion) + " " + text(OpenClApi::kDriverVersion);
    properties_.total_memory = ask<int64_t>(cl().device_info, device, OpenClApi::kMemory);
    properties_.multi_processor_count = ask<int>(cl().device_info, device, OpenClApi::kUnits);
    properties_.has_float64 = has("cl_khr_fp64") && has("cl_khr_int64_base_atomics");
    if ((ask<uint64_t>(cl().device_info, device, OpenClApi::kFloatFeatures) & OpenClApi::kRoundsDivision) !=
        0)
      options_ += " -cl-fp32-correctly-rounded-divide-sqrt";  // Or x / x need not be 1.
    const auto threads = ask<size_t>(cl().device_info, device, OpenClApi::kMostThreads);
    check(threads >= kThreads, "{} has work groups of {}, and Taper needs {}", properties_.name, threads,
          kThreads);
  }

  const Properties& properties() const override { return properties_; }

  std::byte* allocate(int64_t bytes) override {
    if (bytes > largest_) {
      raise(Error::Kind::memory, "out of memory: a block of {} bytes is needed, and the largest on {} has {}",
            {bytes, properties_.name, largest_});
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
      return commands->push_back([=, this](Handle later) { copy(later, to, from, bytes); });
    const auto [target, target_offset] = buffers.find(to);
    const auto [source, source_offset] = buffers.find(from);
    call_cl(cl().copy, stream, source, target, source_offset, target_offset, bytes, 0, nullptr, nullptr);
  }

  Handle create_stream() override {
    return create(cl().create_queue, context_, device_, OpenClApi::kProfiling);
  }
  void synchronize(Handle stream) override { call_cl(cl().finish, stream); }

  // OpenCL cannot be asked. A marker on an idle queue is reached at once, but by another thread.
  bool is_idle(Handle stream) override {
    const std::unique_ptr<void, decltype(&release_event)> end(record_event(stream), release_event);
    for (int tries = 0; tries < 50 && !is_reached(end.get()); ++tries)
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    return is_reached(end.get());
  }

  Handle record_event(Handle stream) override {
    Handle event = nullptr;
    call_cl(cl().mark, stream, 0, nullptr, &event);
    call_cl(cl().flush, stream);  // Or another stream could wait for it for ever.
    return event;
  }

  void destroy_event(Handle event) noexcept override { release_event(event); }

  bool is_reached(Handle event) override {
    const int status = ask<int>(cl().event_info, event, OpenClApi::kStatus);
    check_cl(std::min(status, OpenClApi::kComplete), "a command");
    return status == OpenClApi::kComplete;
  }

  void wait_on_host(Handle event) override { call_cl(cl().wait, 1, &event); }
  void wait_in_stream(Handle stream, Handle event) override {
    call_cl(cl().hold, stream, 1, &event, nullptr);
  }

  int64_t nanoseconds(Handle start, Handle end) override {
    return ask<int64_t>(cl().event_time, end, OpenClApi::kEndTime) -
           ask<int64_t>(cl().event_time, start, OpenClApi::kEndTime);
  }

  Handle build(const Source& source, std::string* binary) override {
    const bool is_debugged = !source.debug_path.empty();
    const char* text = source.text.c_str();
    const Program program(create(cl().from_source, context_, 1, &text, nullptr), release_program);
    const auto build_with = [&](const std::string& options) {
      return cl().build(program.get(), 1, &device_, options.c_str(), nullptr, nullptr);
    };
    int status = build_with(is_debugged ? options_ + " -g" : options_);
    if (status != OpenClApi::kSuccess && is_debugged)  // -g is OpenCL 2.0's.
      status = build_with(options_);
    if (status != OpenClApi::kSuccess) {
      fail("the kernel {} does not compile:\n{}", source.name,
           ask<std::string>(cl().build_info, program.get(), device_, OpenClApi::kBuildLog));
    }
    if (binary) {
      binary->resize(ask<size_t>(cl().program_info, program.get(), OpenClApi::kBinarySizes));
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
    const Program program(cl().from_binary(context_, 1, &device_, &size, &first, nullptr, &status),
                          release_program);
    if (status == OpenClApi::kSuccess) status = cl().build(program.get(), 1, &device_, "", nullptr, nullptr);
    return status == OpenClApi::kSuccess ? cl().create_kernel(program.get(), name.c_str(), &status) : nullptr;
  }

  void launch(Handle stream, const Launch& launch) override {
    std::vector<int64_t> words(launch.words.begin(), launch.words.end());
    if (Commands* commands = captured(stream)) {
      return commands->push_back(
          [this, function = launch.function, blocks = launch.blocks, words,
           addresses = std::vector(launch.buffers.begin(), launch.buffers.end())](Handle later) {
            this->launch(later, {function, blocks, addresses, words});
          });
    }
    const std::lock_guard lock(mutex_);  // The arguments belong to the kernel, and not to the launch.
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

  static inline constinit thread_local std::pair<Handle, Commands*> capture{};
  static Commands* captured(Handle stream) { return capture.first == stream ? capture.second : nullptr; }

  Handle device_, context_;
  int64_t largest_;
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
  // Of all vendors, with the GPUs first.
  static std::vector<Handle> devices() {
    constexpr const char* kCure =
        "Install the GPU's OpenCL driver, or pocl-opencl-icd to run kernels on the CPU";
    cl().library.require(kCure);
    check_room_for_opencl();
    std::array<Handle, 64> platforms{};
    uint32_t platform_count = 0;
    if (cl().get_platforms(platforms.size(), platforms.data(), &platform_count) != OpenClApi::kSuccess)
      platform_count = 0;
    std::vector<Handle> all;
    for (Handle platform : std::span(platforms).first(std::min<size_t>(platform_count, platforms.size()))) {
      std::array<Handle, Device::kMost_> own{};
      uint32_t found = 0;
      if (cl().get_devices(platform, OpenClApi::kAnyType, own.size(), own.data(), &found) ==
          OpenClApi::kSuccess)
        all.insert(all.end(), own.begin(), own.begin() + std::min<size_t>(found, own.size()));
    }
    check(!all.empty(), "OpenCL finds no device. {}", kCure);
    std::ranges::stable_partition(all, [](Handle device) {
      return (ask<uint64_t>(cl().device_info, device, OpenClApi::kType) & OpenClApi::kGpu) != 0;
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
