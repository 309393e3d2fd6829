// How the write and the read divide their work.
//
// A thread owns one pack of one head of one token, in K or in V. The block's three dimensions are
// (pack, head, token), so no thread divides to find its place.
#pragma once

#include "cache/kv_cache.h"
#include "cache/paged_sequences.h"
#include "cache/recent_window.h"
#include "common/launch_config.h"

namespace kvq {

constexpr int kKvThreads = 256;

inline LaunchConfig kv_launch_config(const KvCacheParams& params, int width) {
  const int64_t head_size = std::max(params.sides[0].head_size, params.sides[1].head_size);
  const int packs = std::clamp<int64_t>(head_size / width, 1, kKvThreads);
  const int head_groups = ceil_div(params.heads, kKvThreads / packs);
  const int heads = ceil_div(params.heads, head_groups);
  const int tokens = std::min<int64_t>({kKvThreads / (packs * heads), params.tokens, kMaxBlockZ});

  // Sides and heads vary fastest across the grid: neighbouring blocks touch neighbouring memory.
  const int64_t token_groups = ceil_div(params.tokens, tokens);
  const int layers = ceil_div(token_groups, kMaxGridY);
  return {dim3(2 * head_groups, ceil_div(token_groups, layers), layers),
          dim3(packs, heads, tokens)};
}

// The block is (pack, head, K or V), and the grid (sequence, token, group of heads).
inline LaunchConfig recent_launch_config(const PagedSequences& kv, int query_tokens,
                                         const RecentRing& ring) {
  const int sides = 2 - kv.is_latent;
  int packs = 2 * ring.width / (sides * kKvPackWidth);
  // A vector's lanes reduce to find its scale, so they are a power of two.
  if (traits_of(kv.format).has_vector_scales)
    packs = ring.width <= 32 ? 8 : ring.width <= 64 ? 16 : 32;
  const int heads = std::min(ring.heads, kKvThreads / (sides * packs));
  return {dim3(kv.sequences, std::min(query_tokens, ring.tokens), ceil_div(ring.heads, heads)),
          dim3(packs, heads, sides)};
}

constexpr int kHeadsInFlight = 4;  // of a thread that gathers a context

inline LaunchConfig gather_launch_config(int tokens, int heads, int head_size) {
  const int packs = head_size / kKvPackWidth;
  const int height = std::min<int>(ceil_div(heads, kHeadsInFlight), kKvThreads / packs);
  const int depth = std::min(kKvThreads / (packs * height), kMaxBlockZ);
  return {dim3(ceil_div(tokens, depth), 2), dim3(packs, height, depth)};
}

}  // namespace kvq
