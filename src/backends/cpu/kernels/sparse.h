// Products with a sparse matrix whose entries are grouped by row, and the grouping itself.
#pragma once

#include <cstdint>
#include <span>

#include "base/context.h"

namespace taper::detail::cpu {

// Row r of a sparse matrix has the entries from offsets[r] up to offsets[r + 1]. Entry k lies in the column
// columns[k], and its value has the index order[k], or k if `order` is null.
struct SparseRows {
  int64_t rows;
  int64_t entries;
  const int64_t* offsets;
  const int64_t* columns;
  const int64_t* order;
};

// A product with dense matrices, all of which are contiguous and have rows of `width` values.
template <class T>
struct SparseProduct {
  SparseRows pattern;
  int64_t width;
  const T* left;  // The values of the sparse matrix, or for a sampled product a dense matrix.
  const T* right;
  int64_t right_rows;
  T* out;
};

// The inner loops, which compute the rows from `begin` up to `end`. They are no part of kernels(), so that
// an executable without sparse operators does not link them.
template <class T>
struct SparseLoops {
  void (*multiply)(const SparseProduct<T>&, int64_t begin, int64_t end);
  void (*multiply_sampled)(const SparseProduct<T>&, int64_t begin, int64_t end);
};

// Both raise an Error for an offset or an index that is out of range. T is float or double.
//
// Multiplies the sparse matrix by `right`.
template <class T>
void multiply_sparse(const Context& context, const SparseProduct<T>& product);
// Gives each entry the dot product of its row's row in `left` and its column's row in `right`.
template <class T>
void multiply_sampled(const Context& context, const SparseProduct<T>& product);

// A stable counting sort. The positions of the keys that equal g go to `order`, from offsets[g] up to
// offsets[g + 1].
void group_by_key(const Context& context, std::span<const int64_t> keys, std::span<int64_t> offsets,
                  int64_t* order);

}  // namespace taper::detail::cpu
