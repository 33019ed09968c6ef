// A lock for a library that lives in someone else's process, which may fork or be interrupted at any time.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "base/function_ref.h"

namespace taper::detail {

// Use it with std::lock_guard, like a std::mutex. It differs in two ways.
//
// A fork() waits until no other thread holds any Mutex, so that the child finds the guarded data in a
// consistent state. The fork waits for two seconds at most. If a Mutex is held for longer, locking it in the
// child throws, where a std::mutex would hang.
//
// A thread that waits for a Mutex can be cancelled, and lock() then throws.
class Mutex {
 public:
  void lock();
  void unlock();

 private:
  std::atomic<uint32_t> holder_{0};  // The fork generation in which the lock was taken, or 0 if it is free.
  std::atomic<uint32_t> waiters_{0};
};

// Whether the calling thread holds any Mutex.
bool holds_a_mutex();

// How many times the calling thread has locked a Mutex. Tests use it.
int64_t mutexes_locked();

// Every wait for a Mutex runs through this hook. The Python module sets it to release the GIL during the
// wait, because the holder of the Mutex may be waiting for the GIL.
extern void (*while_blocked)(FunctionRef<void()> wait);

}  // namespace taper::detail
