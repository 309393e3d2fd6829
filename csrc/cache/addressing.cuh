// Where a token's values lie: its slot, its row of K or V, and its scale.
#pragma once

#include "cache/kv_cache.h"

namespace kvq {

// A token's slot; -1 for padding, and past any cache if the table does not reach it.
__device__ inline int64_t look_up(const PageTable& table, uint32_t token) {
  const int32_t sequence = __ldg(table.sequences + token),
                position = __ldg(table.positions + token);
  if ((sequence | position) < 0) return -1;
  if (sequence >= table.sequence_count) return INT64_MAX;
  const uint32_t page = table.page_size.divide(position);
  const int64_t index = int64_t{__ldg(table.starts + sequence)} + page;
  const int64_t end = min(int64_t{__ldg(table.starts + sequence + 1)}, int64_t{table.page_count});
  if (index < 0 || index >= end) return INT64_MAX;
  return (int64_t{__ldg(table.pages + index)} - page) * table.page_size.divisor() + position;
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
__device__ inline int64_t cache_offset(const KvSide& side, const SlotMap& slots, int64_t entry,
                                       uint32_t head) {
  const int64_t slot = entry * slots.multiplier + slots.offset;
  return side.cache.offset(slot, slots.page_size.divide(slot), head);
}

template <typename Code>
__device__ Code* cache_address(const KvSide& side, const SlotMap& slots, int64_t entry,
                               uint32_t head) {
  return reinterpret_cast<Code*>(side.cache.data + cache_offset(side, slots, entry, head));
}

__device__ inline float load_scale(const KvSide& side, uint32_t head) {
  return __ldg(side.scale + head * side.scale_stride);
}

}  // namespace kvq
