// Lists of sizes, strides or dimensions. Short lists are stored inline, so making a tensor does not allocate
// them.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>

namespace taper {
namespace detail {

[[noreturn, gnu::cold]] void fail_entry(int64_t index, int64_t size);

// The part of std::vector that Taper needs, for trivially copyable elements. Lengths and indices can come
// from a file, so an index past the end throws Error.
template <class T>
class SmallVector {
 public:
  using value_type = T;

  SmallVector() = default;
  SmallVector(std::initializer_list<T> items) { append(items.begin(), items.end()); }
  // Makes a list of one item, so that sum(x, 1) reads as it does in PyTorch.
  template <std::integral I>
    requires(!std::same_as<I, bool>)
  SmallVector(I item) {
    push_back(static_cast<int64_t>(item));
  }
  template <class Range>
    requires std::is_convertible_v<typename Range::value_type, T> &&
             requires(const Range& r) {
               r.data();
               r.begin();
             } && (!std::same_as<typename Range::value_type, char>)
  SmallVector(const Range& items) {
    append(items.begin(), items.end());
  }
  template <class U>
  SmallVector(const U* first, const U* last) {
    append(first, last);
  }
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector(SmallVector&& other) noexcept { *this = std::move(other); }
  ~SmallVector() { delete[] heap_; }

  SmallVector& operator=(const SmallVector& other) {
    if (this == &other) return *this;
    if (heap_ == nullptr && other.heap_ == nullptr) {
      inline_ = other.inline_;
      size_ = other.size_;
    } else {
      size_ = 0;
      append(other.begin(), other.end());
    }
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    std::swap(heap_, other.heap_);
    std::swap(capacity_, other.capacity_);
    inline_ = other.inline_;
    size_ = std::exchange(other.size_, 0);
    return *this;
  }

  static SmallVector filled(int64_t count, T item) {
    SmallVector result;
    for (int64_t i = 0; i < count; ++i) result.push_back(item);
    return result;
  }

  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return heap_ ? heap_ : inline_.items; }
  const T* data() const { return heap_ ? heap_ : inline_.items; }
  T* begin() { return data(); }
  T* end() { return data() + size_; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }
  T& operator[](int64_t i) { return data()[within(i, size_)]; }
  const T& operator[](int64_t i) const { return data()[within(i, size_)]; }
  T& back() { return (*this)[size_ - 1]; }
  const T& back() const { return (*this)[size_ - 1]; }

  void push_back(T item) {
    if (size_ == capacity_) grow();
    data()[size_++] = item;
  }
  void pop_back() { size_ = static_cast<int32_t>(within(size_ - 1, size_)); }
  void insert(int64_t index, T item) {
    push_back(item);
    std::rotate(&(*this)[index], end() - 1, end());
  }
  void erase(int64_t index) {
    std::shift_left(&(*this)[index], end(), 1);
    --size_;
  }
  template <class Iterator>
  void append(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }
  // Returns the elements from `first` up to, but not including, `last`.
  SmallVector slice(int64_t first, int64_t last) const {
    return {begin() + within(first, within(last, size_ + 1) + 1), begin() + last};
  }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    if (a.size_ != b.size_) return false;
    for (int64_t i = 0; i < a.size_; ++i) {
      if (a.data()[i] != b.data()[i]) return false;
    }
    return true;
  }
  // Concatenates two lists.
  friend SmallVector operator+(SmallVector a, const SmallVector& b) {
    a.append(b.begin(), b.end());
    return a;
  }

 private:
  static constexpr int32_t kInline = 6;

  int64_t within(int64_t index, int64_t end) const {
    if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(end)) [[unlikely]]
      fail_entry(index, size_);
    return index;
  }

  [[gnu::noinline]] void grow() {
    T* bigger = new T[2 * static_cast<size_t>(capacity_)];
    std::copy(begin(), end(), bigger);
    delete[] std::exchange(heap_, bigger);
    capacity_ *= 2;
  }

  T* heap_ = nullptr;
  int32_t size_ = 0, capacity_ = kInline;
  struct {
    T items[kInline];
  } inline_{};
};

std::string to_string(const SmallVector<int64_t>& shape);

}  // namespace detail

// A list of integers, such as a tensor's sizes or strides. Write one as {2, 3}, or pass a
// std::vector<int64_t>. It has size(), operator[], begin() and end(), and to_string() formats it.
using Shape = detail::SmallVector<int64_t>;
using detail::to_string;

}  // namespace taper
