// The part of OpenCL 1.2 that Taper calls.
#pragma once

#include "backends/gpu/driver.h"
#include "backends/gpu/drivers/library.h"

namespace taper::detail::gpu {

struct OpenClApi {
  static constexpr int kSuccess = 0;                        // CL_SUCCESS
  static constexpr int kComplete = 0;                       // CL_COMPLETE
  static constexpr uint64_t kGpu = 1 << 2;                  // CL_DEVICE_TYPE_GPU
  static constexpr uint64_t kAnyType = 0xFFFFFFFF;          // CL_DEVICE_TYPE_ALL
  static constexpr uint64_t kProfiling = 1 << 1;            // CL_QUEUE_PROFILING_ENABLE
  static constexpr uint64_t kReadWrite = 1;                 // CL_MEM_READ_WRITE
  static constexpr uint32_t kType = 0x1000;                 // CL_DEVICE_TYPE
  static constexpr uint32_t kComputeUnits = 0x1002;         // CL_DEVICE_MAX_COMPUTE_UNITS
  static constexpr uint32_t kMaxWorkGroupSize = 0x1004;     // CL_DEVICE_MAX_WORK_GROUP_SIZE
  static constexpr uint32_t kMaxAllocationSize = 0x1010;    // CL_DEVICE_MAX_MEM_ALLOC_SIZE
  static constexpr uint32_t kFloatFeatures = 0x101B;        // CL_DEVICE_SINGLE_FP_CONFIG
  static constexpr uint64_t kCorrectlyRoundedDivide = 128;  // CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT
  static constexpr uint32_t kGlobalMemorySize = 0x101F;     // CL_DEVICE_GLOBAL_MEM_SIZE
  static constexpr uint32_t kName = 0x102B;                 // CL_DEVICE_NAME
  static constexpr uint32_t kDriverVersion = 0x102D;        // CL_DRIVER_VERSION
  static constexpr uint32_t kVersion = 0x102F;              // CL_DEVICE_VERSION
  static constexpr uint32_t kExtensions = 0x1030;           // CL_DEVICE_EXTENSIONS
  static constexpr uint32_t kBinarySizes = 0x1165;          // CL_PROGRAM_BINARY_SIZES
  static constexpr uint32_t kBinaries = 0x1166;             // CL_PROGRAM_BINARIES
  static constexpr uint32_t kBuildLog = 0x1183;             // CL_PROGRAM_BUILD_LOG
  static constexpr uint32_t kStatus = 0x11D3;               // CL_EVENT_COMMAND_EXECUTION_STATUS
  static constexpr uint32_t kEndTime = 0x1283;              // CL_PROFILING_COMMAND_END
  static constexpr int kNoDeviceMemory = -4;                // CL_MEM_OBJECT_ALLOCATION_FAILURE
  static constexpr int kNoHostMemory = -6;                  // CL_OUT_OF_HOST_MEMORY

  using Query = int(Handle, uint32_t, size_t, void*, size_t*);
  using Release = int(Handle);

  Library library{"libOpenCL.so.1", "libOpenCL.so"};
  Function<int(uint32_t, Handle*, uint32_t*)> get_platforms{library, "clGetPlatformIDs"};
  Function<int(Handle, uint64_t, uint32_t, Handle*, uint32_t*)> get_devices{library, "clGetDeviceIDs"};
  Function<Query> device_info{library, "clGetDeviceInfo"};
  Function<Handle(const intptr_t*, uint32_t, const Handle*, void*, void*, int*)> create_context{
    library, "clCreateContext"};
  Function<Handle(Handle, Handle, uint64_t, int*)> create_queue{library, "clCreateCommandQueue"};
  Function<int(Handle)> flush{library, "clFlush"};
  Function<int(Handle)> finish{library, "clFinish"};
  Function<Handle(Handle, uint64_t, size_t, void*, int*)> create_buffer{library, "clCreateBuffer"};
  Function<Release> release_buffer{library, "clReleaseMemObject"};
  Function<int(Handle, Handle, uint32_t, size_t, size_t, const void*, uint32_t, const Handle*, Handle*)>
      write{library, "clEnqueueWriteBuffer"};
  Function<int(Handle, Handle, uint32_t, size_t, size_t, void*, uint32_t, const Handle*, Handle*)> read{
    library, "clEnqueueReadBuffer"};
  Function<int(Handle, Handle, Handle, size_t, size_t, size_t, uint32_t, const Handle*, Handle*)> copy{
    library, "clEnqueueCopyBuffer"};
  Function<int(Handle, uint32_t, const Handle*, Handle*)> enqueue_marker{library,
                                                                         "clEnqueueMarkerWithWaitList"};
  Function<int(Handle, uint32_t, const Handle*, Handle*)> enqueue_barrier{library,
                                                                          "clEnqueueBarrierWithWaitList"};
  Function<int(uint32_t, const Handle*)> wait{library, "clWaitForEvents"};
  Function<Query> event_info{library, "clGetEventInfo"};
  Function<Query> event_profiling_info{library, "clGetEventProfilingInfo"};
  Function<Release> release_event{library, "clReleaseEvent"};
  Function<Handle(Handle, uint32_t, const char**, const size_t*, int*)> program_from_source{
    library, "clCreateProgramWithSource"};
  Function<Handle(Handle, uint32_t, const Handle*, const size_t*, const unsigned char**, int*, int*)>
      program_from_binary{library, "clCreateProgramWithBinary"};
  Function<int(Handle, uint32_t, const Handle*, const char*, void*, void*)> build{library, "clBuildProgram"};
  Function<int(Handle, Handle, uint32_t, size_t, void*, size_t*)> build_info{library,
                                                                             "clGetProgramBuildInfo"};
  Function<Query> program_info{library, "clGetProgramInfo"};
  Function<Release> release_program{library, "clReleaseProgram"};
  Function<Handle(Handle, const char*, int*)> create_kernel{library, "clCreateKernel"};
  Function<int(Handle, uint32_t, size_t, const void*)> set_argument{library, "clSetKernelArg"};
  Function<int(Handle, Handle, uint32_t, const size_t*, const size_t*, const size_t*, uint32_t, const Handle*,
               Handle*)>
      launch{library, "clEnqueueNDRangeKernel"};
};

}  // namespace taper::detail::gpu
