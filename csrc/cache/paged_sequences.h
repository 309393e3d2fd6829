// The cached tokens of a batch of sequences, found through a block table.
#pragma once

#include "cache/paged_cache.h"

namespace kvq {

constexpr int kRopeWidth = 64;  // the most channels that follow a latent

struct CachedSide {
  PagedCache<int64_t> cache;
  const float* scale;  // [heads]
  int scale_stride;    // 0 where all heads share a scale
  int head_size;
};

struct PagedSequences {
  CachedSide sides[2];                // K, V
  PagedCache<int64_t> vector_scales;  // if the format has them; its sides then share strides
  FormatId format;
  bool is_latent;  // MLA: V is the first channels of K, and the rest is the rotary part
  int heads;
  const int32_t* block_table;  // [sequences, pages]
  int64_t table_stride;
  int sequences;
  int max_length;  // the tokens that a row of the table can name
  uint32_t page_count;
  FastDivisor<> page_size;
};

// Where a token lies. A page outside the cache reads as zeros.
struct TokenPlace {
  uint32_t page, within;
};

#ifdef __CUDACC__
__device__ inline const int32_t* pages_of(const PagedSequences& kv, int sequence) {
  return kv.block_table + sequence * kv.table_stride;
}

// `position` must be under max_length.
__device__ inline TokenPlace place_of(const PagedSequences& kv, int sequence, uint32_t position) {
  const uint32_t index = kv.page_size.divide(position);
  const uint32_t page = __ldg(pages_of(kv, sequence) + index);
  return {page, position - index * kv.page_size.divisor()};
}

// Null for a page outside the cache.
__device__ inline const char* codes_at(const PagedSequences& kv, const PagedCache<int64_t>& cache,
                                       TokenPlace place, uint32_t head) {
  const int64_t slot = int64_t{place.page} * uint32_t(kv.page_size.divisor()) + place.within;
  return place.page < kv.page_count ? cache.data + cache.offset(slot, place.page, head) : nullptr;
}
#endif

}  // namespace kvq
