#include "base/checksum.h"

#include <libdeflate.h>
#include <zlib.h>

#include "base/cancel.h"
#include "base/numbers.h"

namespace taper::detail {

uint32_t checksum_of(std::string_view data, uint32_t sum) {
  constexpr size_t kBytesBetweenCancelChecks = size_t{16} << 20;
  for (size_t done = 0; done < data.size(); done += kBytesBetweenCancelChecks) {
    stop_if_cancelled();
    const std::string_view piece = data.substr(done, kBytesBetweenCancelChecks);
    sum = libdeflate_crc32(sum, piece.data(), piece.size());
  }
  return sum;
}

void BlockChecksums::compute_blocks(int64_t begin, int64_t end) {
  for (int64_t block = begin / kBlockBytes; block < end / kBlockBytes; ++block)
    sums_[block] = libdeflate_crc32(0, buffer_.data() + block * kBlockBytes, kBlockBytes);
}

uint32_t BlockChecksums::checksum(std::string_view part) const {
  const int64_t begin = part.data() - buffer_.data();
  // The blocks in [first, last) lie wholly inside the part.
  const int64_t first = ceil_div(begin, kBlockBytes);
  const int64_t last = (begin + std::ssize(part)) / kBlockBytes;
  if (first >= last) return checksum_of(part);
  uLong sum = checksum_of(part.substr(0, first * kBlockBytes - begin));
  for (int64_t block = first; block < last; ++block) sum = crc32_combine(sum, sums_[block], kBlockBytes);
  return checksum_of(part.substr(last * kBlockBytes - begin), static_cast<uint32_t>(sum));
}

}  // namespace taper::detail
