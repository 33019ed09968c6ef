// Launches and calls whose form a translator can get wrong. nvcc needs no include of the runtime.
#include <algorithm>

#include "check.cuh"

template <int A, int B>
__device__ int table[A + B];

namespace a {
__global__ void k(int n) { table<1, 2>[0] = n; }
template <int N, bool B>
__global__ void t(int n) {
  table<1, 2>[1] = B ? n : N;
}
}  // namespace a

struct Holder {
  void (*fn)(int);
};

__global__ void nothing() {}
__global__ void pair(int2 both) { table<1, 2>[2] = both.x + both.y; }

template <int A, int B>
constexpr int kSum = A + B;

#define GO(f) f<<<1, 2>>>
#define EACH(f, ...) \
  f<<<1,             \
      2>>>(__VA_ARGS__)

int main(int n, char**) {
  const char* slash = "c:\\"; const char* angles = "<<<";
  std::puts(slash), std::puts(angles), std::puts(R"(a" x<<<1,2>>>(y) )");

  Holder holder{a::k}, *s = &holder;
  a::k<<<dim3{2,3}, std::min(n,64)>>>(n);
  a::k<<<n<8?1:2, 64, 0, 0>>>(n);
  a :: k<<<1,2>>>(3);
  s->fn<<<1,2>>>(3);
  a::t<4,(8>2)><<<1,2>>>(3);
  a::k<<<kSum<1, 2>, n >> 1, kSum<3, 4> >>>(n);
  a::k << < 1, 2 >> > (n);
  pair<<<1, 1>>>(int2{1, 2});
  if (n > 1) nothing<<<1, 1>>>(); else ::nothing<<<2, 2>>>();
  GO(a::k)(3);
  EACH(a::k, 3);

  int host[3] = {1, 2, 3};
  CHECK(cudaFuncSetCacheConfig(a::t<1,true>, cudaFuncCachePreferL1));
  CHECK(cudaMemcpyToSymbol(table<1,2>, host, sizeof host));
  CHECK(cudaMemcpyFromSymbol(host, table<1,2>, sizeof host));
  cudaFuncAttributes attributes;
  CHECK(cudaFuncGetAttributes(&attributes, nothing));
  CHECK(cudaDeviceSynchronize());
  return std::max(0.25f, 0.5f) == 0.5f ? 0 : 1;
}
