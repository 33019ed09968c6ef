// Objects that concurrent callers take and put back without a lock.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <memory>

namespace taper::detail {

// A small number that differs between the threads that have asked for it.
size_t index_of_this_thread();

// A thread looks at a slot of its own first. So it usually gets back the object that it left, whose memory is
// in its cache, and touches no cache line that another thread writes.
template <class T>
class CallerSlots {
 public:
  CallerSlots() = default;
  CallerSlots(const CallerSlots&) = delete;
  CallerSlots& operator=(const CallerSlots&) = delete;
  ~CallerSlots() { clear(); }

  // Returns null if every slot is empty.
  std::unique_ptr<T> take() {
    const size_t first = index_of_this_thread();
    for (size_t i = 0; i < kSlots; ++i) {
      std::atomic<T*>& slot = slots_[(first + i) * kSpacing % kSlots];
      if (!slot.load(std::memory_order_relaxed)) continue;
      if (T* object = slot.exchange(nullptr, std::memory_order_acquire)) return std::unique_ptr<T>(object);
    }
    return nullptr;
  }

  // Destroys the object if every slot is full.
  void put(std::unique_ptr<T> object) {
    const size_t first = index_of_this_thread();
    T* const given = object.release();
    for (size_t i = 0; i < kSlots; ++i) {
      T* empty = nullptr;
      if (slots_[(first + i) * kSpacing % kSlots].compare_exchange_strong(empty, given,
                                                                          std::memory_order_release))
        return;
    }
    object.reset(given);
  }

  void clear() {
    while (take()) {
    }
  }

 private:
  static constexpr size_t kSlots = 256;
  // Neighbouring threads' slots lie in different cache lines. The number is odd, so a search visits every
  // slot.
  static constexpr size_t kSpacing = 9;

  std::array<std::atomic<T*>, kSlots> slots_{};
};

}  // namespace taper::detail
