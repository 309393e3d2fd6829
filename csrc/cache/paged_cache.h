// The one view of a paged cache, through which every kernel writes and reads it.
#pragma once

#include "cache/fast_divisor.h"

namespace kvq {

// K's or V's cache, [pages, page_size, heads, bytes], in any memory order. A slot numbers a token
// across pages: page * page_size + its place in the page. Strides are in bytes.
//
// Index is int64_t, or int32_t where slots and strides fit: each term of an address then takes one
// instruction. Addresses are 64-bit either way.
template <typename Index>
struct PagedCache {
  char* data;
  int64_t head_stride;  // spans the whole cache where heads are outermost
  Index slot_stride;    // between neighbours in a page
  Index page_gap;       // a page's stride less page_size * slot_stride

  // K and V share their page size, and the FastDivisor that finds `page` from `slot`.
  __host__ __device__ int64_t offset(Index slot, Index page, uint32_t head) const {
    return head * head_stride + int64_t{slot} * slot_stride + int64_t{page} * page_gap;
  }
};

constexpr int kVectorScalePairBytes = 4;  // K's and V's, of one head and token

// Narrows numbers to 32 bits, and remembers whether they all fitted.
class Narrowing {
 public:
  int32_t operator()(int64_t value) {
    fits_ &= value == static_cast<int32_t>(value);
    return fits_ ? value : 1;
  }

  PagedCache<int32_t> operator()(const PagedCache<int64_t>& cache) {
    return {cache.data, cache.head_stride, (*this)(cache.slot_stride), (*this)(cache.page_gap)};
  }

  bool fits() const { return fits_; }

 private:
  bool fits_ = true;
};

}  // namespace kvq
