// The write's statistics. Ordinary values cost a comparison and no atomic: a thread reports only a
// new maximum, a clipped or non-finite value, or a token that was not stored.
#pragma once

#include <cuda/ptx>

#include "cache/kv_cache.h"
#include "common/reduce.cuh"
#include "formats/codec.cuh"

namespace kvq {

__device__ inline void add_to(int64_t* counter, int64_t amount) {
  atomicAdd(reinterpret_cast<unsigned long long*>(counter), amount);
}

// One thread counts every token of the launch; tokens that are not stored take themselves off.
__device__ inline void count_tokens(int64_t* stats, int64_t tokens) {
  add_to(stats + kTokens, tokens);
}

__device__ inline void uncount_token(int64_t* stats, bool is_padding) {
  add_to(stats + kTokens, -1);
  if (!is_padding) add_to(stats + kOutOfRange, 1);
}

// The lanes that arrive together share one atomic, so they must all be of one head.
__device__ inline void count_clipped_query(int64_t* stats, uint32_t heads, uint32_t head,
                                           uint32_t count) {
  const uint32_t peers = __activemask();
  count = __reduce_add_sync(peers, count);
  if (count == 0 || (peers & cuda::ptx::get_sreg_lanemask_lt())) return;
  add_to(stats + query_stats_start(heads) + blockIdx.y % kStatsStripes * heads + head, count);
}

// One head's statistics, for K or for V.
class HeadStats {
 public:
  HeadStats() = default;  // for a launch without statistics

  // The maximum that this loads may be stale, which only costs a needless report.
  __device__ HeadStats(int64_t* stats, uint32_t heads, uint32_t head, uint32_t side)
      : maxima_(stats + kStatsTotals), rows_(2 * heads), row_(2 * head + side) {
    known_amax_ = __ldca(reinterpret_cast<const float*>(maxima_ + row_));
  }

  // Whether values up to this magnitude change nothing. NaN is not ordinary.
  template <typename Codec>
  __device__ bool is_ordinary(float peak, float scale) const {
    return peak <= fminf(known_amax_, fabsf(scale) * Codec::kMax);
  }

  template <typename Codec, typename T, int kWidth>
  __device__ void observe(const Pack<T, kWidth>& x, float scale) const {
    if (__builtin_expect(is_ordinary<Codec>(peak_magnitude(x), scale), true)) return;

    const float limit = fabsf(scale) * Codec::kMax;
    float amax = 0.0f;
    uint32_t counts = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float magnitude = fabsf(x.as_float(i));
      const bool finite = isfinite(magnitude);
      amax = fmaxf(amax, finite ? magnitude : 0.0f);
      counts += finite ? magnitude > limit : kOneNonFinite;
    }
    report(__float_as_uint(amax), counts);
  }

 private:
  static constexpr uint32_t kOneNonFinite = 1 << 16;  // clipped values count below it

  // The lanes that report on one head share one set of atomics.
  __device__ void report(uint32_t amax_bits, uint32_t counts) const {
    const uint32_t peers = __match_any_sync(__activemask(), row_);
    amax_bits = __reduce_max_sync(peers, amax_bits);
    counts = __reduce_add_sync(peers, counts);
    if (peers & cuda::ptx::get_sreg_lanemask_lt()) return;

    if (amax_bits > __float_as_uint(known_amax_)) {
      atomicMax(reinterpret_cast<uint32_t*>(maxima_ + row_), amax_bits);
    }
    const uint64_t stripe = blockIdx.y % kStatsStripes;
    int64_t* counters = maxima_ + rows_ + (stripe * rows_ + row_) * kStatsCounts;
    if (counts % kOneNonFinite) add_to(counters + kClipped, counts % kOneNonFinite);
    if (counts / kOneNonFinite) add_to(counters + kNonFinite, counts / kOneNonFinite);
  }

  int64_t* maxima_;
  uint32_t rows_, row_;
  float known_amax_;
};

}  // namespace kvq
