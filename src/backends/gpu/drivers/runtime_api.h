// The parts of CUDA's driver API and of HIP's runtime API that Taper calls. Device addresses are declared as
// pointers. CUDA's CUdeviceptr is an integer of the same size, so it is passed in the same way.
#pragma once

#include "backends/gpu/driver.h"
#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {

struct RuntimeApi : PairedApi {
  static constexpr int kSuccess = 0;           // CUDA_SUCCESS, hipSuccess
  static constexpr int kOutOfMemory = 2;       // CUDA_ERROR_OUT_OF_MEMORY, hipErrorOutOfMemory
  static constexpr int kNotReady = 600;        // CUDA_ERROR_NOT_READY, hipErrorNotReady
  static constexpr unsigned kNonBlocking = 1;  // CU_STREAM_NON_BLOCKING, hipStreamNonBlocking
  static constexpr unsigned kTimedEvent = 0;   // CU_EVENT_DEFAULT, hipEventDefault
  static constexpr int kRelaxedCapture = 2;    // CU_STREAM_CAPTURE_MODE_RELAXED, hipStreamCaptureModeRelaxed
  static constexpr int kCapabilityMajor = 75;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  static constexpr int kCapabilityMinor = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
  const int multiprocessor_count =
      either(16, 63);  // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, hipDeviceAttributeMultiprocessorCount

  // hipDeviceProp_t, of which only gcnArchName is read. Its offset is different in ROCm 5 and in later
  // releases.
  template <size_t kBefore, size_t kAfter>
  struct alignas(8) HipProperties {
    std::array<char, kBefore> before;
    std::array<char, 256> architecture;
    std::array<char, kAfter> after;
  };
  using Properties5 = HipProperties<396, 140>;
  using Properties6 = HipProperties<1160, 56>;

  Function<int(unsigned)> init{library, either("cuInit", "hipInit")};
  Function<int(int*)> version{library, either("cuDriverGetVersion", "hipRuntimeGetVersion")};
  Function<int(int, const char**)> cuda_error_text{library, "cuGetErrorString"};
  Function<const char*(int)> hip_error_text{library, "hipGetErrorName"};
  Function<int()> clear_last_error{library, "hipGetLastError"};

  Function<int(int*)> device_count{library, either("cuDeviceGetCount", "hipGetDeviceCount")};
  Function<int(int*, int)> device{library, either("cuDeviceGet", "hipDeviceGet")};
  Function<int(char*, int, int)> device_name{library, either("cuDeviceGetName", "hipDeviceGetName")};
  Function<int(size_t*, int)> total_memory{library, either("cuDeviceTotalMem_v2", "hipDeviceTotalMem")};
  Function<int(int*, int, int)> attribute{library, either("cuDeviceGetAttribute", "hipDeviceGetAttribute")};
  Function<int(void*, int)> properties5{library, "hipGetDeviceProperties"};
  Function<int(void*, int)> properties6{library, "hipGetDevicePropertiesR0600"};  // Since ROCm 6.

  Function<int(Handle*, int)> primary_context{library, "cuDevicePrimaryCtxRetain"};
  Function<int(Handle)> push_context{library, "cuCtxPushCurrent_v2"};
  Function<int(Handle*)> pop_context{library, "cuCtxPopCurrent_v2"};
  Function<int(int*)> current_device{library, "hipGetDevice"};
  Function<int(int)> set_device{library, "hipSetDevice"};

  Function<int(void**, size_t)> allocate{library, either("cuMemAlloc_v2", "hipMalloc")};
  Function<int(void*)> release{library, either("cuMemFree_v2", "hipFree")};
  using Copy = int(void*, const void*, size_t, Handle);
  Function<Copy> upload{library, either("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync")};
  Function<Copy> download{library, either("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync")};
  Function<Copy> copy{library, either("cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync")};

  Function<int(Handle*, unsigned)> create_stream{library,
                                                 either("cuStreamCreate", "hipStreamCreateWithFlags")};
  Function<int(Handle)> synchronize{library, either("cuStreamSynchronize", "hipStreamSynchronize")};
  Function<int(Handle)> query_stream{library, either("cuStreamQuery", "hipStreamQuery")};
  Function<int(Handle, Handle, unsigned)> wait_in_stream{library,
                                                         either("cuStreamWaitEvent", "hipStreamWaitEvent")};
  Function<int(Handle*, unsigned)> create_event{library, either("cuEventCreate", "hipEventCreateWithFlags")};
  Function<int(Handle, Handle)> record_event{library, either("cuEventRecord", "hipEventRecord")};
  Function<int(Handle)> destroy_event{library, either("cuEventDestroy_v2", "hipEventDestroy")};
  Function<int(Handle)> query_event{library, either("cuEventQuery", "hipEventQuery")};
  Function<int(Handle)> wait_on_host{library, either("cuEventSynchronize", "hipEventSynchronize")};
  Function<int(float*, Handle, Handle)> elapsed_time{library,
                                                     either("cuEventElapsedTime", "hipEventElapsedTime")};

  Function<int(Handle*, const void*)> load_module{library, either("cuModuleLoadData", "hipModuleLoadData")};
  Function<int(Handle*, Handle, const char*)> get_function{
    library, either("cuModuleGetFunction", "hipModuleGetFunction")};
  Function<int(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**,
               void**)>
      launch{library, either("cuLaunchKernel", "hipModuleLaunchKernel")};

  Function<int(Handle, int)> begin_capture{library,
                                           either("cuStreamBeginCapture_v2", "hipStreamBeginCapture")};
  Function<int(Handle, Handle*)> end_capture{library, either("cuStreamEndCapture", "hipStreamEndCapture")};
  Function<int(Handle*, Handle, unsigned long long)> instantiate{
    library, either("cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags")};
  Function<int(Handle, Handle)> launch_graph{library, either("cuGraphLaunch", "hipGraphLaunch")};
  Function<int(Handle)> destroy_graph{library, either("cuGraphDestroy", "hipGraphDestroy")};
  Function<int(Handle)> destroy_graph_exec{library, either("cuGraphExecDestroy", "hipGraphExecDestroy")};
};

}  // namespace taper::detail::gpu
