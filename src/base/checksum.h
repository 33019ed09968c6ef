// CRC-32, as zip archives and .taper files use it.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace taper::detail {

// `sum` is the checksum of the bytes that came before `data`, if there were any.
uint32_t checksum_of(std::string_view data, uint32_t sum = 0);

// The checksum of each block of a buffer, computed while the block is still in cache from being read. The
// checksum of any part of the buffer can be combined from those, and needs to read only the part's two ends.
class BlockChecksums {
 public:
  static constexpr int64_t kBlockBytes = int64_t{32} << 10;

  explicit BlockChecksums(std::string_view buffer) : buffer_(buffer), sums_(buffer.size() / kBlockBytes) {}

  // Computes the checksums of the whole blocks in [begin, end). `begin` is a multiple of kBlockBytes. Threads
  // may compute different blocks at the same time.
  void compute_blocks(int64_t begin, int64_t end);
  // `part` lies in the buffer, and has not changed since its blocks were computed.
  uint32_t checksum(std::string_view part) const;

 private:
  std::string_view buffer_;
  std::vector<uint32_t> sums_;
};

}  // namespace taper::detail
