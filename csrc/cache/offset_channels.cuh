// Finds the channels of K that must stay rounded when they are read beside an FP8 cache.
// kvq_plugin/ops/attention/offset_channels.py says why.
#pragma once

#include "cache/kv_cache.h"
#include "cache/paged_sequences.h"
#include "common/pack.cuh"

namespace kvq {

constexpr int kNeighbours = 16;

using CodePack = Pack<uint8_t, kKvPackWidth>;

// What lies outside the block table or the cache reads as 0.
__device__ inline CodePack load_key_codes(const PagedSequences& kv, int sequence, uint32_t position,
                                          int head, int column) {
  const bool is_listed = uint32_t(sequence) < kv.sequences && position < kv.max_length;
  const TokenPlace place = is_listed ? place_of(kv, sequence, position) : TokenPlace{UINT32_MAX};
  const char* codes = codes_at(kv, kv.sides[0].cache, place, head);
  return codes ? load_pack<kKvPackWidth>(reinterpret_cast<const uint8_t*>(codes) + column)
               : CodePack{};
}

// `key`, with `decode`'s value of its own code in each channel whose neighbours span at most two.
template <typename T, typename Decode>
__device__ Pack<T, kKvPackWidth> keep_offsets_rounded(Pack<T, kKvPackWidth> key,
                                                      const PagedSequences& kv, int sequence,
                                                      int position, int length, int head,
                                                      int column, Decode decode) {
  const int last = max(position, min(kNeighbours, length) - 1);
  const CodePack own = load_key_codes(kv, sequence, position, head, column);
  uint2 low = own.words[0], high = low;
#pragma unroll
  for (int back = 0; back < kNeighbours; ++back) {
    const uint2 codes = load_key_codes(kv, sequence, max(last - back, 0), head, column).words[0];
    low = {__vminu4(low.x, codes.x), __vminu4(low.y, codes.y)};
    high = {__vmaxu4(high.x, codes.x), __vmaxu4(high.y, codes.y)};
  }
  const CodePack spans{{{high.x - low.x, high.y - low.y}}};
  const Pack<T, kKvPackWidth> cached = decode(own.words[0]);
#pragma unroll
  for (int i = 0; i < kKvPackWidth; ++i) key.set(i, spans.get(i) <= 1 ? cached.get(i) : key.get(i));
  return key;
}

}  // namespace kvq
