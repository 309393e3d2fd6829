// V's part of a shaping launch. It counts the tokens. In FP8, it is written as write_kv writes it.
#pragma once

#include "kernels/shape/heuristics.h"
#include "kernels/shape/rows.cuh"

namespace kvq {

constexpr int kValuePacksInFlight = 4;

template <typename T, int kPack, int kInFlight = 1>
__device__ void write_values(const ShapePlan& plan, uint32_t block) {
  using Codec = ShapedCodec;
  const KvCacheParams& kv = plan.work.kv;
  const KvSide& side = kv.sides[1];
  const uint32_t head = blockIdx.x, start = block * plan.values_per_block;
  const uint32_t packs = side.head_size / kPack;
  const uint32_t count = min(plan.values_per_block, uint32_t(kv.tokens) - start) * packs;
  const float scale = load_scale(side, head);
  const HeadStats stats = kv.stats ? HeadStats(kv.stats, kv.heads, head, 1) : HeadStats();
  if (kv.stats && (head | block | threadIdx.x) == 0) count_tokens(kv.stats, kv.tokens);

#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
    Pack<T, kPack> x[kInFlight];
    int64_t entries[kInFlight];
    uint32_t columns[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t index = first + i * blockDim.x, token = start + index / packs;
      if (index >= count) break;
      columns[i] = index % packs * kPack;
      x[i] = load_pack<kPack>(row_address<T>(side, token, head) + columns[i] * side.column_stride);
      entries[i] = load_listed_entry(kv.slots, token);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * blockDim.x >= count) break;
      if (is_stored(kv.slots, entries[i])) {
        auto* codes = cache_address<typename Codec::Code>(side, kv.slots, entries[i], head);
        store_pack(codes + columns[i] * side.cache_column_stride,
                   typename Codec::Encoder(scale)(x[i]));
        if (kv.stats) stats.observe<Codec>(x[i], scale);
      } else if (kv.stats && (head | columns[i]) == 0) {
        uncount_token(kv.stats, is_padding(kv.slots, entries[i]));
      }
    }
  }
}

__device__ inline void write_values(const ShapePlan& plan, uint32_t block) {
  dispatch(plan.work.kv.float_type, [&](auto real) {
    using T = decltype(real);
    if constexpr (sizeof(T) == 2) {
      if (plan.is_packed) return write_values<T, kKvPackWidth, kValuePacksInFlight>(plan, block);
    }
    write_values<T, 1>(plan, block);
  });
}

// Neighbouring lanes hold a vector, padded to the width, and all of them take part in its shuffles.
template <int kWidth, typename T>
__device__ void write_kvq4_values(const ShapePlan& plan, uint32_t block) {
  using Codec = Kvq4Codec;
  constexpr int kLanes = kWidth / kKvPackWidth;
  const KvCacheParams& kv = plan.work.kv;
  const KvSide& side = kv.sides[1];
  const uint32_t head = blockIdx.x, start = block * plan.values_per_block;
  const uint32_t end = min(start + plan.values_per_block, uint32_t(kv.tokens));
  const uint32_t pack = threadIdx.x % kLanes, column = pack * kKvPackWidth;
  const float scale = load_scale(side, head);
  const HeadStats stats = kv.stats ? HeadStats(kv.stats, kv.heads, head, 1) : HeadStats();
  if (kv.stats && (head | block | threadIdx.x) == 0) count_tokens(kv.stats, kv.tokens);

#pragma unroll 1
  for (uint32_t first = start; first < end; first += blockDim.x / kLanes) {
    const uint32_t token = first + threadIdx.x / kLanes;
    const bool exists = token < end && column < side.head_size;
    const auto given = exists ? load_pack<kKvPackWidth>(row_address<T>(side, token, head) + column)
                              : Pack<T, kKvPackWidth>{};
    const int64_t entry = exists ? load_listed_entry(kv.slots, token) : -1;
    const auto x = Codec::rotated(Codec::in_range(given, scale), side.head_size);
    const __half vector_scale = Codec::size_of(x).over_lanes(kLanes).vector_scale(side.head_size);
    if (exists && is_stored(kv.slots, entry)) {
      cache_address<uint32_t>(side, kv.slots, entry, head)[pack] =
          Codec::encode(Codec::times(x, Codec::inverse(vector_scale)));
      if (pack == 0) vector_scale_pair(plan.work, entry)[1] = vector_scale;
      if (kv.stats) stats.observe<Codec>(given, scale);
    } else if (exists && kv.stats && (head | pack) == 0) {
      uncount_token(kv.stats, is_padding(kv.slots, entry));
    }
  }
}

}  // namespace kvq
