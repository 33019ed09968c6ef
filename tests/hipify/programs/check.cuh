#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>

#define CHECK(call)                                                      \
  do {                                                                   \
    const cudaError_t status = (call);                                   \
    if (status != cudaSuccess) {                                         \
      std::printf("%s at %d\n", cudaGetErrorString(status), __LINE__);   \
      std::exit(1);                                                      \
    }                                                                    \
  } while (0)
