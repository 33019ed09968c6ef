// Implements DeviceLinks for distributed training: events that order its threads' streams, and collectives
// with NCCL or RCCL.
#include "backends/gpu/device.h"
#include "backends/gpu/drivers/compilers.h"
#include "backends/gpu/drivers/nccl_api.h"
#include "backends/gpu/drivers/runtime.h"
#include "backends/gpu/links.h"

namespace taper::detail::gpu {
namespace {

// Opens NCCL or RCCL on first use. A missing library is an Error.
const NcclApi& nccl_for(Device::Type type) {
  if (type == Device::Type::cuda) {
    static const auto& nccl = *new NcclApi{{false, Library({"libnccl.so.2"}, cuda_search_paths())}};
    nccl.library.require("Install NCCL, or use the gloo back end");
    return nccl;
  }
  static const auto& rccl =
      *new NcclApi{{true, Library({"librccl.so.1"}, hip_runtime_library().sibling_paths())}};
  rccl.library.require("Install RCCL, or use the gloo back end");
  return rccl;
}

// How NCCL is to reduce a tensor.
struct NcclReduction {
  int type;              // An ncclDataType_t.
  int op;                // An ncclRedOp_t.
  int64_t element_size;  // The bytes in one of the elements that NCCL counts.
};

// Returns nothing if NCCL cannot do the reduction. As in PyTorch, a complex number is summed as two real
// ones, and the sum and the product of bools are their maximum and minimum.
std::optional<NcclReduction> nccl_reduction(DType dtype, DeviceRing::Op op) {
  constexpr int kNone = -1;
  constexpr std::array<int, kDTypeCount> kTypes{
    NcclApi::kUint8,     // bool
    NcclApi::kUint8,     // uint8
    NcclApi::kInt8,      // int8
    kNone,               // int16
    NcclApi::kInt32,     // int32
    NcclApi::kInt64,     // int64
    kNone,               // uint16
    NcclApi::kUint32,    // uint32
    NcclApi::kUint64,    // uint64
    NcclApi::kFloat16,   // float16
    NcclApi::kBFloat16,  // bfloat16
    NcclApi::kFloat32,   // float32
    NcclApi::kFloat64,   // float64
    NcclApi::kFloat32,   // complex64
    NcclApi::kFloat64,   // complex128
  };
  const bool is_bool = dtype == DType::bool_;
  // These are in the order of DeviceRing::Op.
  const std::array ops{is_bool ? NcclApi::kMax : NcclApi::kSum, is_bool ? NcclApi::kMin : NcclApi::kProduct,
                       NcclApi::kMin, NcclApi::kMax};
  const int type = kTypes[static_cast<size_t>(dtype)];
  if (type == kNone || (is_complex(dtype) && op != DeviceRing::Op::sum)) return std::nullopt;
  return NcclReduction{type, ops[static_cast<size_t>(op)], itemsize(dtype) / (is_complex(dtype) ? 2 : 1)};
}

class NcclRing final : public DeviceRing {
 public:
  NcclRing(Device device, int rank, int size, FunctionRef<void(const Bytes&)> share)
      : api_(nccl_for(device.type())), gpu_(gpu_of(device)), runtime_(static_cast<Runtime&>(gpu_.driver())) {
    check(runtime_.shares_runtime(api_.library),
          "RCCL belongs to another release of ROCm than the HIP runtime");
    // Rank 0 creates the communicator's id, and every rank must have it before any can join.
    const auto id = std::make_shared<NcclApi::Id>();
    if (rank == 0) call(api_.get_unique_id, id.get());
    share({reinterpret_cast<std::byte*>(id.get()), sizeof(NcclApi::Id), id});
    Handle comm = nullptr;
    call(api_.comm_init_rank, &comm, size, *id, rank);
    comm_ = comm;
  }
  NcclRing(const NcclRing&) = delete;
  NcclRing& operator=(const NcclRing&) = delete;
  ~NcclRing() override { close(api_.comm_destroy); }

  void reduce(const Bytes& bytes, DType dtype, Op op, std::optional<int> root) override {
    const auto [type, nccl_op, element_size] = nccl_reduction(dtype, op).value();
    const int64_t count = bytes.size / element_size;
    if (root) {
      call(api_.reduce, bytes.data, bytes.data, count, type, nccl_op, *root, comm_, gpu_.stream());
    } else {
      call(api_.all_reduce, bytes.data, bytes.data, count, type, nccl_op, comm_, gpu_.stream());
    }
  }

  void broadcast(const Bytes& bytes, int root) override {
    call(api_.broadcast, bytes.data, bytes.data, bytes.size, NcclApi::kUint8, root, comm_, gpu_.stream());
  }

  void reduce_scatter(const Bytes& result, const Bytes& parts, DType dtype, Op op) override {
    const auto [type, nccl_op, element_size] = nccl_reduction(dtype, op).value();
    call(api_.reduce_scatter, parts.data, result.data, result.size / element_size, type, nccl_op, comm_,
         gpu_.stream());
  }

  // The sends and receives are issued as one group, because ranks that wait for each other would deadlock.
  void exchange(std::span<const Bytes> sends, std::span<const Bytes> receives) override {
    const auto post = [&](const auto& function, std::span<const Bytes> buffers) {
      for (size_t peer = 0; peer < buffers.size(); ++peer) {
        if (buffers[peer].size > 0)
          call(function, buffers[peer].data, buffers[peer].size, NcclApi::kUint8, peer, comm_, gpu_.stream());
      }
    };
    call(api_.group_start);
    try {
      post(api_.send, sends);
      post(api_.receive, receives);
    } catch (const Error&) {
      api_.group_end();
      throw;
    }
    call(api_.group_end);
  }

  void check_health() override {
    int status = NcclApi::kSuccess;
    call(api_.comm_async_error, comm_, &status);
    check_nccl(status, "a transfer");
  }

  void break_off() noexcept override { close(api_.comm_abort); }

 private:
  void check_nccl(int status, const char* what) const {
    if (status == NcclApi::kSuccess) return;
    const char* details = api_.last_error ? api_.last_error(comm_) : nullptr;
    fail("{} failed in {} ({}){}{}", what, api_.either("NCCL", "RCCL"), api_.error_text(status),
         details && *details ? ": " : "", details ? details : "");
  }

  template <class F, class... Arguments>
  void call(const F& function, Arguments... arguments) const {
    const Runtime::Current current(runtime_);
    check_nccl(function(arguments...), function.name);
  }

  // Ends the communicator with ncclCommDestroy or ncclCommAbort, unless it has been ended already.
  void close(const Function<int(Handle)>& destroy_or_abort) noexcept {
    quietly([&] {
      Handle comm = std::exchange(comm_, nullptr);
      if (comm) call(destroy_or_abort, comm);
    });
  }

  const NcclApi& api_;
  Gpu& gpu_;
  Runtime& runtime_;
  Handle comm_ = nullptr;
};

class GpuLinks final : public DeviceLinks {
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
      if (taper::gpu::device_count(type) == 0) continue;
      nccl_for(type);
      return;
    }
    fail("there is no CUDA or HIP device. Use the gloo back end");
  }

  bool has_rings(Device device) const override {
    return device.type() == Device::Type::cuda || device.type() == Device::Type::hip;
  }

  bool ring_reduces(DType dtype, DeviceRing::Op op) const override {
    return nccl_reduction(dtype, op).has_value();
  }

  std::unique_ptr<DeviceRing> connect(Device device, int rank, int size,
                                      FunctionRef<void(const Bytes&)> share) override {
    return std::make_unique<NcclRing>(device, rank, size, share);
  }
};

}  // namespace

DeviceLinks& device_links() {
  static GpuLinks links;
  return links;
}

}  // namespace taper::detail::gpu
