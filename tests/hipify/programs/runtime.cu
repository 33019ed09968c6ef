// Streams, events, graphs, textures and device code.
#include <cooperative_groups.h>
#include <cuComplex.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "check.cuh"

__constant__ float scale;

__global__ void sum(cudaTextureObject_t texture, __half* out, cuFloatComplex* total) {
  extern __shared__ float parts[];
  const auto block = cooperative_groups::this_thread_block();
  parts[threadIdx.x] = tex1Dfetch<float>(texture, threadIdx.x) * scale;
  block.sync();
#ifdef __CUDACC__
  out[threadIdx.x] = __float2half(parts[blockDim.x - 1 - threadIdx.x]);
#else
#error This needs a compiler for GPUs
#endif
  if (threadIdx.x == 0) *total = cuCaddf(*total, make_cuFloatComplex(parts[0], 0));
}

void CUDART_CB finished(cudaStream_t, cudaError_t status, void*) { std::puts(cudaGetErrorName(status)); }

int main() {
  cudaDeviceProp device;
  int processors = 0;
  CHECK(cudaGetDeviceProperties(&device, 0));
  CHECK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));

  const int count = device.warpSize;
  float *host, *in, two = 2;
  __half* out;
  cuFloatComplex* total;
  CHECK(cudaMallocHost(&host, count * sizeof(float)));
  CHECK(cudaMalloc(&in, count * sizeof(float)));
  CHECK(cudaMallocManaged(&out, count * sizeof(__half)));
  CHECK(cudaHostAlloc(&total, sizeof *total, cudaHostAllocMapped));
  CHECK(cudaMemcpyToSymbol(scale, &two, sizeof two));

  cudaResourceDesc resource{};
  resource.resType = cudaResourceTypeLinear;
  resource.res.linear = {in, cudaCreateChannelDesc<float>(), count * sizeof(float)};
  cudaTextureDesc sampling{};
  sampling.readMode = cudaReadModeElementType;
  cudaTextureObject_t texture;
  CHECK(cudaCreateTextureObject(&texture, &resource, &sampling, nullptr));

  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t plan;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  CHECK(cudaMemcpyAsync(in, host, count * sizeof(float), cudaMemcpyHostToDevice, stream));
  sum<<<processors, count, count * sizeof(float), stream>>>(texture, out, total);
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&plan, graph));

  cudaEvent_t done;
  CHECK(cudaEventCreate(&done, cudaEventDisableTiming));
  CHECK(cudaGraphLaunch(plan, stream));
  CHECK(cudaStreamAddCallback(stream, finished, nullptr, 0));
  CHECK(cudaEventRecord(done, stream));
  CHECK(cudaStreamWaitEvent(stream, done));
  CHECK(cudaEventSynchronize(done));
  CHECK(cudaFreeHost(host));
  CHECK(cudaFree(in));
}
