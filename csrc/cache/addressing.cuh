// How the cache kernels divide their work, and where a token's values lie.
//
// A thread owns one pack of one head of one token, in K or in V. The block's three dimensions are
// (pack, head, token), so no thread divides to find its place.
#pragma once

#include <algorithm>

#include "cache/kv_cache.h"
#include "common/launch.cuh"
#include "common/pack.cuh"

namespace kvq {

constexpr int kKvThreads = 256;
constexpr int kKvPackWidth = 8;

inline LaunchShape kv_launch_shape(const KvCacheParams& params, int width) {
  constexpr int kMaxBlockZ = 64, kMaxGridY = 65535;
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

__device__ inline uint32_t thread_side() { return blockIdx.x % 2; }

__device__ inline uint32_t thread_head() { return blockIdx.x / 2 * blockDim.y + threadIdx.y; }

__device__ inline uint32_t thread_token() {
  return (blockIdx.z * gridDim.y + blockIdx.y) * blockDim.z + threadIdx.z;
}

// Whether every row of K and V, and of their caches, splits into whole aligned packs.
inline bool splits_into_packs(const KvCacheParams& params) {
  return std::all_of(params.sides, params.sides + 2, [](const KvSide& side) {
    const int64_t counts = side.head_size | side.token_stride | side.head_stride |
                           side.cache_slot_stride | side.cache_head_stride | side.cache_block_gap |
                           reinterpret_cast<intptr_t>(side.cache);
    return side.column_stride == 1 && side.cache_column_stride == 1 && counts % kKvPackWidth == 0 &&
           reinterpret_cast<uintptr_t>(side.rows) % kVectorBytes == 0;
  });
}

// A token's slot; -1 for padding, and past any cache if the table does not reach it.
__device__ inline int64_t look_up(const PageTable& table, uint32_t token) {
  const int32_t sequence = __ldg(table.sequences + token),
                position = __ldg(table.positions + token);
  if ((sequence | position) < 0) return -1;
  if (sequence >= table.sequence_count) return INT64_MAX;
  const uint32_t page = position / table.page_size;
  const int64_t index = int64_t{__ldg(table.starts + sequence)} + page;
  const int64_t end = min(int64_t{__ldg(table.starts + sequence + 1)}, int64_t{table.page_count});
  if (index < 0 || index >= end) return INT64_MAX;
  return (int64_t{__ldg(table.pages + index)} - page) * table.page_size + position;
}

__device__ inline int64_t load_listed_entry(const SlotMap& slots, uint32_t token) {
  const int64_t index = token * slots.stride;
  return slots.is_int64 ? __ldg(static_cast<const long long*>(slots.entries) + index)
                        : __ldg(static_cast<const int*>(slots.entries) + index);
}

__device__ inline int64_t load_entry(const SlotMap& slots, uint32_t token) {
  return slots.table.sequences ? look_up(slots.table, token) : load_listed_entry(slots, token);
}

__device__ inline bool is_padding(const SlotMap& slots, int64_t entry) {
  return entry < 0 || entry == slots.skipped;
}

__device__ inline bool is_stored(const SlotMap& slots, int64_t entry) {
  return (entry >= slots.first) & (entry <= slots.last) & (entry != slots.skipped);
}

template <typename T>
__device__ T* row_address(const KvSide& side, uint32_t token, uint32_t head) {
  return static_cast<T*>(side.rows) + token * side.token_stride + head * side.head_stride;
}

// `entry` must be stored.
template <typename Fp8>
__device__ Fp8* cache_address(const KvSide& side, const SlotMap& slots, int64_t entry,
                              uint32_t head) {
  const int64_t slot = entry * slots.multiplier + slots.offset;
  const int64_t block = __umul64hi(slot, slots.block_reciprocal);
  return static_cast<Fp8*>(side.cache) + head * side.cache_head_stride +
         slot * side.cache_slot_stride + block * side.cache_block_gap;
}

__device__ inline float load_scale(const KvSide& side, uint32_t head) {
  return __ldg(side.scale + head * side.scale_stride);
}

}  // namespace kvq
