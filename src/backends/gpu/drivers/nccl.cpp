// DeviceLinks: events for the distributed library's threads, and its collectives by NCCL or RCCL.
#include "backends/gpu/device.h"
#include "backends/gpu/drivers/compilers.h"
#include "backends/gpu/drivers/nccl_api.h"
#include "backends/gpu/drivers/runtime.h"
#include "backends/gpu/links.h"

namespace taper::detail::gpu {
namespace {

const NcclApi& nccl_for(Device::Type type) {
  if (type == Device::Type::cuda) {
    static const auto& nccl = *new NcclApi{{false, Library({"libnccl.so.2"}, cuda_places())}};
    nccl.library.require("Install NCCL, or use the gloo back end");
    return nccl;
  }
  static const auto& rccl = *new NcclApi{{true, Library({"librccl.so.1"}, hip_runtime_library().beside())}};
  rccl.library.require("Install RCCL, or use the gloo back end");
  return rccl;
}

struct Arithmetic {
  int type, op;
  int64_t width;  // Of what NCCL counts.
};

// As in PyTorch, complex numbers add as pairs, and the sum and product of bools are their maximum and
// minimum.
std::optional<Arithmetic> arithmetic_for(DType dtype, DeviceRing::Op op) {
  constexpr int kNone = -1;
  constexpr std::array<int, kDTypeCount> kTypes{NcclApi::kUint8,
                                                NcclApi::kUint8,
                                                NcclApi::kInt8,
                                                kNone,
                                                NcclApi::kInt32,
                                                NcclApi::kInt64,
                                                kNone,
                                                NcclApi::kUint32,
                                                NcclApi::kUint64,
                                                NcclApi::kFloat16,
                                                NcclApi::kBFloat16,
                                                NcclApi::kFloat32,
                                                NcclApi::kFloat64,
                                                NcclApi::kFloat32,
                                                NcclApi::kFloat64};
  const bool is_bool = dtype == DType::bool_;
  const std::array ops{is_bool ? NcclApi::kMax : NcclApi::kSum, is_bool ? NcclApi::kMin : NcclApi::kProduct,
                       NcclApi::kMin, NcclApi::kMax};
  const int type = kTypes[static_cast<size_t>(dtype)];
  if (type == kNone || (is_complex(dtype) && op != DeviceRing::Op::sum)) return std::nullopt;
  return Arithmetic{type, ops[static_cast<size_t>(op)], itemsize(dtype) / (is_complex(dtype) ? 2 : 1)};
}

class NcclRing final : public DeviceRing {
 public:
  NcclRing(Device device, int rank, int size, FunctionRef<void(const Bytes&)> share)
      : api_(nccl_for(device.type())), gpu_(gpu_of(device)), runtime_(static_cast<Runtime&>(gpu_.driver())) {
    check(runtime_.shares_runtime(api_.library),
          "RCCL belongs to another release of ROCm than the HIP runtime");
    const auto id = std::make_shared<NcclApi::Id>();
    if (rank == 0) call(api_.new_id, id.get());
    share({reinterpret_cast<std::byte*>(id.get()), sizeof(NcclApi::Id), id});
    Handle made = nullptr;
    call(api_.connect, &made, size, *id, rank);
    ring_ = made;
  }
  NcclRing(const NcclRing&) = delete;
  NcclRing& operator=(const NcclRing&) = delete;
  ~NcclRing() override { close(api_.destroy); }

  void reduce(const Bytes& bytes, DType dtype, Op op, std::optional<int> root) override {
    const auto [type, code, width] = arithmetic_for(dtype, op).value();
    root
        ? call(api_.reduce, bytes.data, bytes.data, bytes.size / width, type, code, *root, ring_,
               gpu_.stream())
        : call(api_.all_reduce, bytes.data, bytes.data, bytes.size / width, type, code, ring_, gpu_.stream());
  }

  void broadcast(const Bytes& bytes, int root) override {
    call(api_.broadcast, bytes.data, bytes.data, bytes.size, NcclApi::kUint8, root, ring_, gpu_.stream());
  }

  void reduce_scatter(const Bytes& result, const Bytes& parts, DType dtype, Op op) override {
    const auto [type, code, width] = arithmetic_for(dtype, op).value();
    call(api_.reduce_scatter, parts.data, result.data, result.size / width, type, code, ring_, gpu_.stream());
  }

  // Transfers that wait for each other must start as one group.
  void exchange(std::span<const Bytes> sends, std::span<const Bytes> receives) override {
    const auto post = [&](const auto& function, std::span<const Bytes> all) {
      for (size_t peer = 0; peer < all.size(); ++peer) {
        if (all[peer].size > 0)
          call(function, all[peer].data, all[peer].size, NcclApi::kUint8, peer, ring_, gpu_.stream());
      }
    };
    call(api_.begin_group);
    try {
      post(api_.send, sends);
      post(api_.receive, receives);
    } catch (const Error&) {
      api_.end_group();
      throw;
    }
    call(api_.end_group);
  }

  void check_health() override {
    int status = NcclApi::kSuccess;
    call(api_.later_error, ring_, &status);
    check_nccl(status, "a transfer");
  }

  void break_off() noexcept override { close(api_.abort_all); }

 private:
  void check_nccl(int status, const char* what) const {
    if (status == NcclApi::kSuccess) return;
    const char* more = api_.last_error ? api_.last_error(ring_) : nullptr;
    fail("{} failed in {} ({}){}{}", what, api_.either("NCCL", "RCCL"), api_.error_text(status),
         more && *more ? ": " : "", more ? more : "");
  }

  template <class F, class... Arguments>
  void call(const F& function, Arguments... arguments) const {
    const Runtime::Current current(runtime_);
    check_nccl(function(arguments...), function.name);
  }

  void close(const Function<int(Handle)>& how) noexcept {
    quietly([&] {
      if (Handle open = std::exchange(ring_, nullptr)) call(how, open);
    });
  }

  const NcclApi& api_;
  Gpu& gpu_;
  Runtime& runtime_;
  Handle ring_ = nullptr;
};

class Links final : public DeviceLinks {
 public:
  Event record(Device device) override {
    note_host_work();
    return std::make_shared<Marker>(*gpu_of(device).current_queue());
  }

  bool is_reached(const Event& event) override {
    const auto& marker = *static_cast<Marker*>(event.get());
    return marker.gpu.driver().is_reached(marker.event);
  }

  void follow(const Event& event) override {
    const auto& [gpu, recorded] = *static_cast<Marker*>(event.get());
    if (gpu.current_queue() == gpu.default_queue()) gpu.current_queue() = gpu.new_queue();
    gpu.driver().wait_in_stream(gpu.current_queue()->stream, recorded);
  }

  void require_rings() override {
    for (const Device::Type type : {Device::Type::cuda, Device::Type::hip}) {
      if (taper::gpu::device_count(type) > 0) return void(nccl_for(type));
    }
    fail("there is no CUDA or HIP device. Use the gloo back end");
  }

  bool has_rings(Device device) const override {
    return device.type() == Device::Type::cuda || device.type() == Device::Type::hip;
  }

  bool ring_reduces(DType dtype, DeviceRing::Op op) const override {
    return arithmetic_for(dtype, op).has_value();
  }

  std::unique_ptr<DeviceRing> connect(Device device, int rank, int size,
                                      FunctionRef<void(const Bytes&)> share) override {
    return std::make_unique<NcclRing>(device, rank, size, share);
  }
};

}  // namespace

DeviceLinks& device_links() {
  static Links links;
  return links;
}

}  // namespace taper::detail::gpu
