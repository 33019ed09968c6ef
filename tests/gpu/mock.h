// A machine with two GPUs, on which the mocks of NVIDIA's libraries, or with AMD defined of AMD's, compute
// plainly. Work runs as late as the rules allow, so a missing wait gives wrong numbers. The CPU cannot follow
// a device's addresses. A call that a real library would refuse ends the process.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#ifdef AMD
#define EITHER(nvidia, amd) amd
#include <hip/hip_runtime_api.h>
#else
#define EITHER(nvidia, amd) nvidia
#include <cuda.h>
#endif

#define REQUIRE(condition) \
  ((condition)             \
       ? void()            \
       : (std::fprintf(stderr, "%s:%d: broken rule: %s\n", __FILE__, __LINE__, #condition), _exit(70)))
// Begins a call, which it counts.
#define ENTER                        \
  std::unique_lock lock(mock.mutex); \
  ++mock.counts[__func__]

using Sizes = std::vector<long>;
using Step = std::function<bool()>;  // False while it waits.

struct EITHER(CUstream_st, ihipStream_t) {
  int device;
  std::deque<Step> steps;
  std::vector<Step>* graph = nullptr;  // While it is captured.
};
using Stream = EITHER(CUstream_st, ihipStream_t);

inline long setting(const char* name, long otherwise) {
  return getenv(name) ? atol(getenv(name)) : otherwise;
}

// CUDA has a stack of contexts, which starts empty. HIP starts on its first device, and remembers an error.
inline thread_local auto& current = *new std::vector<int>(EITHER(0, 1));
inline thread_local int last_error = 0;

struct Machine {
  static constexpr uintptr_t kTag = uintptr_t{1} << 62;
  struct Block {
    size_t size;
    int device;
  };

  int device() const {
    REQUIRE(!current.empty());
    return current.back();
  }

  // The CPU's address of memory that a step of the running stream may use.
  template <class T = char>
  T* at(const void* address, size_t bytes) const {
    const auto after = blocks.upper_bound(uintptr_t(address));
    REQUIRE(after != blocks.begin());
    const auto& [start, block] = *std::prev(after);
    REQUIRE(uintptr_t(address) + bytes <= start + block.size && block.device == running);
    return reinterpret_cast<T*>(uintptr_t(address) ^ kTag);
  }

  void queue(Stream* stream, Step step) {
    REQUIRE(stream && stream->device == device());
    stream->graph ? stream->graph->push_back(step) : stream->steps.push_back(step);
  }
  void put(Stream* stream, std::function<void()> work) {
    queue(stream, [work] {
      work();
      return true;
    });
  }

  // Whether it has finished.
  bool advance(Stream* stream, const bool& enough = false) {
    for (; !stream->steps.empty() && !enough; stream->steps.pop_front(), ++clock) {
      running = stream->device;
      if (!stream->steps.front()()) return false;
    }
    return true;
  }
  void finish(std::unique_lock<std::mutex>& lock, Stream* stream, const bool& enough = false) {
    while (!advance(stream, enough)) {
      lock.unlock();
      usleep(200);
      lock.lock();
    }
  }

  // A library's scratch memory, which must be no tensor's.
  void scribble(void* workspace, size_t bytes) const {
    REQUIRE(uintptr_t(workspace) % 256 == 0);
    if (bytes > 0) std::memset(at(workspace, bytes), 0xFF, std::min<size_t>(bytes, 1 << 16));
  }

  std::mutex mutex;
  std::map<std::string, long> counts;
  std::map<uintptr_t, Block> blocks;
  std::vector<Stream*> streams;
  int running = -1;
  long clock = 0;  // In microseconds.
};
inline Machine& mock = *new Machine;

// What the vendors' libraries call a handle.
struct Session {
  void check() const { REQUIRE(device == mock.device() && last_error == 0); }
  int device = mock.device();
  Stream* stream = nullptr;
};

enum class Type { f32, f64, f16, bf16 };

// Elements of any strides, on the device.
struct Array {
  static long width(Type type) { return type == Type::f32 ? 4 : type == Type::f64 ? 8 : 2; }

  char* place(const Sizes& index) const {
    long offset = 0;
    for (size_t d = 0; d < index.size(); ++d) offset += index[d] * strides[d];
    REQUIRE(uintptr_t(data) % width(type) == 0);
    return mock.at(static_cast<const char*>(data) + offset * width(type), width(type));
  }
  double get(const Sizes& index) const {
    const char* p = place(index);
    if (type == Type::bf16) return std::bit_cast<float>(uint32_t(*(uint16_t*)p) << 16);
    return type == Type::f32 ? *(float*)p : type == Type::f64 ? *(double*)p : double(*(_Float16*)p);
  }
  void set(const Sizes& index, double value) const {
    char* p = place(index);
    if (type == Type::bf16) *(uint16_t*)p = (std::bit_cast<uint32_t>(float(value)) + 0x7FFF) >> 16;
    if (type == Type::f16) *(_Float16*)p = _Float16(value);
    if (type == Type::f32) *(float*)p = float(value);
    if (type == Type::f64) *(double*)p = value;
  }

  Type type;
  Sizes shape, strides;
  const void* data = nullptr;
};

inline void for_each(const Sizes& shape, const std::function<void(const Sizes&)>& visit) {
  for (Sizes index(shape.size());;) {
    visit(index);
    long d = shape.size() - 1;
    for (; d >= 0 && ++index[d] == shape[d]; --d) index[d] = 0;
    if (d < 0) return;
  }
}

// It writes `small`, or else `weight`.
inline void convolve(bool is_forward, const Array& small, const Array& large, const Array& weight,
                     const Sizes& stride, const Sizes& padding, const Sizes& dilation) {
  const size_t rank = stride.size();
  REQUIRE((rank == 2 || rank == 3) && large.shape[1] % weight.shape[1] == 0 &&
          small.shape[1] == weight.shape[0]);
  for (size_t d = 0; d < rank; ++d)
    REQUIRE(small.shape[2 + d] ==
            (large.shape[2 + d] + 2 * padding[d] - dilation[d] * (weight.shape[2 + d] - 1) - 1) / stride[d] +
                1);
  const long outputs = weight.shape[0] / (large.shape[1] / weight.shape[1]);
  Sizes others = (is_forward ? weight : small).shape;
  others[is_forward ? 0 : 1] = 1;
  for_each((is_forward ? small : weight).shape, [&](const Sizes& result) {
    double sum = 0;
    for_each(others, [&](const Sizes& other) {
      Sizes s = is_forward ? result : other, w = is_forward ? other : result;
      is_forward ? w[0] = s[1] : s[1] = w[0];
      Sizes l{s[0], w[0] / outputs * weight.shape[1] + w[1]};
      for (size_t d = 0; d < rank; ++d) {
        l.push_back(s[2 + d] * stride[d] + w[2 + d] * dilation[d] - padding[d]);
        if (l.back() < 0 || l.back() >= large.shape[2 + d]) return;
      }
      sum += large.get(l) * (is_forward ? weight.get(w) : small.get(s));
    });
    (is_forward ? small : weight).set(result, sum);
  });
}

// Both libraries offer these five. The first never runs, the second wants more memory than there is, and each
// of the rest is faster than the one before.
inline size_t workspace_of(long way) { return way == 1 ? size_t{1} << 40 : 1024 * way; }
inline bool begin_way(Stream* stream, long way, void* workspace) {
  ++mock.counts["way " + std::to_string(way)];
  if (way > 0)
    mock.put(stream, [=] {
      mock.scribble(workspace, workspace_of(way));
      mock.clock += 1000 / way;
    });
  return way > 0;
}
