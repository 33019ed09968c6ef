// The part of NCCL that Taper calls. RCCL has the same names.
#pragma once

#include "backends/gpu/driver.h"
#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {

struct NcclApi : PairedApi {
  static constexpr int kSuccess = 0;   // ncclSuccess
  static constexpr int kSum = 0;       // ncclSum
  static constexpr int kProduct = 1;   // ncclProd
  static constexpr int kMax = 2;       // ncclMax
  static constexpr int kMin = 3;       // ncclMin
  static constexpr int kInt8 = 0;      // ncclInt8
  static constexpr int kUint8 = 1;     // ncclUint8
  static constexpr int kInt32 = 2;     // ncclInt32
  static constexpr int kUint32 = 3;    // ncclUint32
  static constexpr int kInt64 = 4;     // ncclInt64
  static constexpr int kUint64 = 5;    // ncclUint64
  static constexpr int kFloat16 = 6;   // ncclFloat16
  static constexpr int kFloat32 = 7;   // ncclFloat32
  static constexpr int kFloat64 = 8;   // ncclFloat64
  static constexpr int kBFloat16 = 9;  // ncclBfloat16

  // ncclUniqueId
  struct Id {
    std::array<char, 128> internal;
  };

  Function<const char*(int)> error_text{library, "ncclGetErrorString"};
  Function<const char*(Handle)> last_error{library, "ncclGetLastError"};
  Function<int(Id*)> get_unique_id{library, "ncclGetUniqueId"};
  Function<int(Handle*, int, Id, int)> comm_init_rank{library, "ncclCommInitRank"};
  Function<int(Handle, int*)> comm_async_error{library, "ncclCommGetAsyncError"};
  Function<int(Handle)> comm_destroy{library, "ncclCommDestroy"};
  Function<int(Handle)> comm_abort{library, "ncclCommAbort"};
  Function<int(const void*, void*, size_t, int, int, Handle, Handle)> all_reduce{library, "ncclAllReduce"};
  Function<int(const void*, void*, size_t, int, int, int, Handle, Handle)> reduce{library, "ncclReduce"};
  Function<int(const void*, void*, size_t, int, int, Handle, Handle)> reduce_scatter{library,
                                                                                     "ncclReduceScatter"};
  Function<int(const void*, void*, size_t, int, int, Handle, Handle)> broadcast{library, "ncclBroadcast"};
  Function<int(const void*, size_t, int, int, Handle, Handle)> send{library, "ncclSend"};
  Function<int(void*, size_t, int, int, Handle, Handle)> receive{library, "ncclRecv"};
  Function<int()> group_start{library, "ncclGroupStart"};
  Function<int()> group_end{library, "ncclGroupEnd"};
};

}  // namespace taper::detail::gpu
