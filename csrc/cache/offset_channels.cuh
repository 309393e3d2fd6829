// Finds the channels of K that must stay rounded when they are read beside an FP8 cache.
// kvq_plugin/ops/attention/offset_channels.py says why.
#pragma once

#include "cache/kv_cache.h"
#include "cache/paged_sequences.h"
#include "common/pack.cuh"

namespace kvq {

constexpr int kNeighbours = 16;

using CodePack = Pack<uint8_t, kKvPackWidth>;

// What lies outside the block table or the cache reads as 0. Both loads are clamped instead of
// skipped, because a branch would keep one neighbour's loads from overlapping the next one's.
__device__ inline uint2 load_key_codes(const PagedSequences& kv, int sequence, uint32_t position,
                                       int head, int column) {
  const TokenPlace place = place_of(kv, sequence, min(position, uint32_t(kv.max_length) - 1));
  const uint32_t page = min(place.page, kv.page_count - 1);
  const PagedCache<int64_t>& cache = kv.sides[0].cache;
  const int64_t slot = int64_t{page} * uint32_t(kv.page_size.divisor()) + place.within;
  const uint2 codes =
      __ldg(reinterpret_cast<const uint2*>(cache.data + cache.offset(slot, page, head) + column));
  const uint32_t kept = position < kv.max_length && place.page == page ? UINT32_MAX : 0;
  return {codes.x & kept, codes.y & kept};
}

// Such a head's errors cancel only if all its channels are kept rounded, or none.
__device__ inline bool is_exempt(const int32_t* has_feedback, int head) {
  return has_feedback && __ldg(has_feedback + head);
}

// `key`, with `decode`'s value of its own code in each channel whose neighbours span at most two.
template <typename T, typename Decode>
__device__ Pack<T, kKvPackWidth> keep_offsets_rounded(Pack<T, kKvPackWidth> key,
                                                      const PagedSequences& kv, int sequence,
                                                      int position, int length, int head,
                                                      int column, Decode decode) {
  const int last = max(position, min(kNeighbours, length) - 1);
  uint2 own{}, neighbours[kNeighbours]{};
  if (uint32_t(sequence) < kv.sequences && kv.max_length && kv.page_count) {
    own = load_key_codes(kv, sequence, position, head, column);
#pragma unroll
    for (int back = 0; back < kNeighbours; ++back)
      neighbours[back] = load_key_codes(kv, sequence, max(last - back, 0), head, column);
  }
  uint2 low = own, high = own;
#pragma unroll
  for (const uint2 codes : neighbours) {
    low = {__vminu4(low.x, codes.x), __vminu4(low.y, codes.y)};
    high = {__vmaxu4(high.x, codes.x), __vmaxu4(high.y, codes.y)};
  }
  const CodePack spans{{{high.x - low.x, high.y - low.y}}};
  const Pack<T, kKvPackWidth> cached = decode(own);
#pragma unroll
  for (int i = 0; i < kKvPackWidth; ++i) key.set(i, spans.get(i) <= 1 ? cached.get(i) : key.get(i));
  return key;
}

}  // namespace kvq
