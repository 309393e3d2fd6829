// Scatters K and V into an FP8 cache by slot, and gathers them back.
#pragma once

#include <algorithm>

#include "cache/paged_cache.h"

namespace kvq {

constexpr int kKvPackWidth = 8;  // values that a thread moves at once

// K or V: the tokens' rows, their cache and their scales. Strides are in elements.
struct KvSide {
  void* rows;  // [tokens, heads, head_size]
  PagedCache<int64_t> cache;
  const float* scale;  // [heads]
  int64_t token_stride, head_stride;
  int64_t scale_stride;  // 0 where all heads share a scale
  int64_t head_size;
  int64_t column_stride, cache_column_stride;
};

// FlashInfer's addressing: token t lies at positions[t] of sequence sequences[t], whose pages are
// pages[starts[s]] to pages[starts[s + 1] - 1].
struct PageTable {
  const int32_t *sequences, *positions;  // [tokens]; null where slots are given directly
  const int32_t *pages, *starts;
  uint32_t page_count, sequence_count;
  FastDivisor<> page_size;
};

// Token t uses slot entries[t] * multiplier + offset.
struct SlotMap {
  const void* entries;  // [tokens]
  int64_t stride;
  int64_t skipped;      // this entry is padding, as are negative ones
  int64_t first, last;  // entries outside [first, last] miss the cache
  int64_t multiplier, offset;
  int64_t capacity;  // in slots
  FastDivisor<int64_t> page_size;
  bool is_int64;
  PageTable table;  // if set, gives the entries
};

// The statistics are int64. kvq_plugin/ops/cache/stats.py mirrors their layout:
//   totals [kStatsTotals], amax bits [heads, K or V], counts [kStatsStripes, heads, K or V, 2],
//   clipped values of Q [kStatsStripes, heads]
// Atomics on one address take turns, so blocks spread their counts over stripes, which readers sum.
enum StatsTotal { kTokens, kOutOfRange, kStatsTotals };
enum StatsCount { kClipped, kNonFinite, kStatsCounts };
constexpr int kStatsStripes = 16;

constexpr __host__ __device__ int64_t query_stats_start(int64_t heads) {
  return kStatsTotals + 2 * heads * (1 + kStatsStripes * kStatsCounts);
}

constexpr int64_t stats_size(int64_t heads) {
  return query_stats_start(heads) + kStatsStripes * heads;
}

struct KvCacheParams {
  int64_t tokens;
  int heads;
  FloatType float_type;
  FormatId format;
  int64_t* stats;  // may be null; only writes by slot and shaping use it
  SlotMap slots;
  KvSide sides[2];  // K, V
};

// Whether every row of K and V, and of their caches, splits into whole aligned packs.
inline bool splits_into_packs(const KvCacheParams& params) {
  return std::all_of(params.sides, params.sides + 2, [](const KvSide& side) {
    const int64_t counts = side.head_size | side.token_stride | side.head_stride |
                           side.cache.slot_stride | side.cache.head_stride | side.cache.page_gap |
                           reinterpret_cast<intptr_t>(side.cache.data);
    return side.column_stride == 1 && side.cache_column_stride == 1 && counts % kKvPackWidth == 0 &&
           reinterpret_cast<uintptr_t>(side.rows) % kVectorBytes == 0;
  });
}

cudaError_t write_kv(const KvCacheParams& params, DeviceStream stream);
cudaError_t read_kv(const KvCacheParams& params, DeviceStream stream);

}  // namespace kvq
