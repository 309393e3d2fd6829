// How the write and the read divide their work.
//
// A thread owns one pack of one head of one token, in K or in V. The block's three dimensions are
// (pack, head, token), so no thread divides to find its place.
#pragma once

#include "cache/kv_cache.h"
#include "common/launch_config.h"

namespace kvq {

constexpr int kKvThreads = 256;

inline LaunchConfig kv_launch_config(const KvCacheParams& params, int width) {
  constexpr int kMaxBlockZ = 64;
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

}  // namespace kvq
