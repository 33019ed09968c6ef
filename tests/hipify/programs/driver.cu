// The driver, NVRTC and the runtime in one file.
#include <cuda.h>
#include <nvrtc.h>

#include <string>

#include "check.cuh"

const char* kSource = R"(extern "C" __global__ void fill(int* out) { out[threadIdx.x] = 1; })";

int main() {
  nvrtcProgram program;
  size_t size = 0;
  if (nvrtcCreateProgram(&program, kSource, "fill.cu", 0, nullptr, nullptr) != NVRTC_SUCCESS) return 1;
  if (const nvrtcResult result = nvrtcCompileProgram(program, 0, nullptr)) std::puts(nvrtcGetErrorString(result));
  nvrtcGetPTXSize(program, &size);
  std::string code(size, '\0');
  nvrtcGetPTX(program, code.data());

  CUdevice device;
  CUcontext context;
  CUmodule module;
  CUfunction fill;
  CUstream stream;
  CUevent event;
  CUdeviceptr out;
  int lanes = 0, grid = 0, block = 0, first = 0;
  void* arguments[] = {&out};
  for (const CUresult result : {
           cuInit(0),
           cuDeviceGet(&device, 0),
           cuDeviceGetAttribute(&lanes, CU_DEVICE_ATTRIBUTE_WARP_SIZE, device),
           cuDevicePrimaryCtxRetain(&context, device),
           cuCtxSetCurrent(context),
           cuModuleLoadData(&module, code.data()),
           cuModuleGetFunction(&fill, module, "fill"),
           cuOccupancyMaxPotentialBlockSize(&grid, &block, fill, nullptr, 0, 0),
           cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING),
           cuEventCreate(&event, CU_EVENT_DEFAULT),
           cuMemAlloc(&out, lanes * sizeof(int)),
           cuMemsetD32(out, 0, lanes),
           cuLaunchKernel(fill, 1, 1, 1, lanes, 1, 1, 0, stream, arguments, nullptr),
           cuEventRecord(event, stream),
           cuMemcpyDtoH(&first, out, sizeof first),
           cuMemFree(out),
       }) {
    if (result != CUDA_SUCCESS) return 1;
  }
  CHECK(cudaGetLastError());
  return first - 1;
}
