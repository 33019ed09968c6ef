// CRC-32, as zip archives and .taper files use it.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace taper::detail {

// Continues from `sum`.
uint32_t checksum_of(std::string_view data, uint32_t sum = 0);

// The checksum of each block of a buffer, taken while the block was still in cache from being read. Checking
// any part of the buffer then reads only the two ends of that part again.
class BlockChecksums {
 public:
  static constexpr int64_t kBlock = int64_t{32} << 10;

  explicit BlockChecksums(std::string_view buffer) : buffer_(buffer), sums_(buffer.size() / kBlock) {}

  // Takes the whole blocks from `begin`, a multiple of kBlock, up to `end`. Threads may take different ones.
  void take(int64_t begin, int64_t end);
  // `part` lies in the buffer, and has not changed since its blocks were taken.
  uint32_t of(std::string_view part) const;

 private:
  std::string_view buffer_;
  std::vector<uint32_t> sums_;
};

}  // namespace taper::detail
