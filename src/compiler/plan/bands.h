// Runs consecutive calls band by band. Linear layers, 1 x 1 convolutions, norms and pointwise programs
// compute each row, which is a token or a pixel, from that row alone. So one thread can take a band of rows
// through a whole chain of them. The values between the calls then stay in that thread's cache, and the
// threads meet once for the chain. A row's arithmetic does not depend on its band, so no result changes.
#pragma once

#include <span>
#include <vector>

#include "compiler/plan/trace.h"

namespace taper::detail {

class BandChain {
 public:
  // A tensor of the chain's calls that has a row for each of the chain's rows, along `dim`.
  struct RowTensor {
    Tensor view;
    int64_t dim;
    // If only this chain uses its region, a thread keeps a band of it in a buffer. This is the buffer's
    // index, or -1.
    int64_t buffer;
  };

  // The position of the chain's first call among the trace's calls that were not dropped, and their number.
  size_t first() const { return first_; }
  size_t size() const { return calls_.size(); }

  // With too few rows for each thread, it is faster for the threads to share each call.
  bool suits(const Context& context) const { return context.threads() <= most_threads_; }
  void run(const Context& context) const;

 private:
  friend class ChainFinder;
  friend class BandWorker;

  size_t first_ = 0;
  int64_t rows_ = 0;
  int64_t most_threads_ = 0;
  int64_t written_row_bytes_ = 0;  // The bytes that the calls write for one row.
  std::vector<Call> calls_;        // Copies of the trace's calls, with views in place of their tensors.
  std::vector<RowTensor> row_tensors_;
  std::vector<int64_t> buffer_row_bytes_;
};

// Finds the chains that gain from bands. It comes before lay_out_arena(), because a region that a chain
// shares with other calls must live through the whole chain.
std::vector<BandChain> find_band_chains(Trace& trace);

}  // namespace taper::detail
