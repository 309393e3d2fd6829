// What a block needs to know of its side and head: where its rows, tables and results lie.
#pragma once

#include "common/prefetch.cuh"
#include "kernels/shape/heuristics.h"
#include "kernels/shape/rows.cuh"

namespace kvq {

// A thread moves one pack of a row. Where kRoundsAll, no code for unrounded rows is in the way.
template <int kWidth, typename Codec, bool kRoundsAll>
class ShapeJob {
 public:
  static constexpr int kPacksPerRow = kWidth / 8, kPanels = kWidth / kPanelWidth;
  static constexpr int kMixingVectors = kWidth * kWidth / kVectorWidth<__half>;
  static constexpr int kFeedbackVectors = feedback_weights(kWidth) / kVectorWidth<__half>;

  __device__ ShapeJob(const ShapePlan& plan, ShapedRows rows)
      : plan_(plan),
        kv_(plan.work.kv),
        side_(plan.work.sides[rows]),
        is_key_(rows == kKey || rows == kKeyCopy),
        is_cached_(side_.form == ShapedForm::kCache),
        table_(2 * blockIdx.x + is_key_) {}

 protected:
  __device__ static int column() { return threadIdx.x % kPacksPerRow * 8; }
  __device__ int channels() const { return int(kv_.sides[0].head_size) - column(); }
  __device__ uint32_t row_count() const { return uint32_t(kv_.tokens) * side_.group; }
  __device__ bool is_rounded() const { return kRoundsAll || side_.form != ShapedForm::kUnrounded; }
  __device__ bool has_stats() const { return is_cached_ && kv_.stats; }

  __device__ const uint4* mixing() const {
    return static_cast<const uint4*>(plan_.work.tables.mixing) + uint64_t{table_} * kMixingVectors;
  }

  __device__ const uint4* feedback() const {
    return static_cast<const uint4*>(plan_.work.tables.feedback) +
           uint64_t{table_} * kFeedbackVectors;
  }

  __device__ float scale() const { return is_key_ ? load_scale(kv_.sides[0], blockIdx.x) : 1.0f; }

  __device__ HeadStats stats() const {
    return has_stats() ? HeadStats(kv_.stats, kv_.heads, blockIdx.x, 0) : HeadStats();
  }

  __device__ Centring centring() const {
    const ShapeTables& tables = plan_.work.tables;
    Centring centre{{}, load_pack<8>(tables.gain + table_ * kWidth + column())};
    if (is_key_) centre.offset = load_pack<8>(tables.offset + blockIdx.x * kWidth + column());
    return centre;
  }

  __device__ uint32_t token_of(uint32_t row) const {
    return is_key_ ? row : plan_.by_group.divide(row);
  }

  __device__ int64_t start_of(uint32_t row, const HeadRows& rows) const {
    const uint32_t token = token_of(row);
    const uint32_t head = row + (blockIdx.x - token) * side_.group;
    return token * rows.token_stride + head * rows.head_stride;
  }

  __device__ int64_t entry_of(uint32_t row) const {
    return is_cached_ ? load_listed_entry(kv_.slots, row) : 0;
  }

  // A row's first element in the destination, or -1.
  __device__ int64_t place_of(uint32_t row, int64_t entry) const {
    if (!is_cached_) return start_of(row, side_.output);
    const int64_t offset = cache_offset(kv_.sides[0], kv_.slots, entry, blockIdx.x);
    return is_stored(kv_.slots, entry) ? offset : -1;
  }

  __device__ Destination destination(float scale, FloatType type, bool is_packed) const {
    const KvSide& keys = kv_.sides[0];
    const int64_t stride = is_cached_ ? keys.cache_column_stride : side_.output.column_stride;
    void* data = is_cached_ ? keys.cache.data : side_.output.data;
    return {data, is_packed ? 1 : stride, side_.form, type, scale, is_key_, is_packed};
  }

  // `packs` is the row in its tile.
  __device__ void emit(const Half8* packs, uint32_t row, int64_t place, const Destination& to,
                       const HeadStats& stats) const {
    if (place < 0 || channels() <= 0) return;
    const Half8& x = packs[column() / 8];
    if constexpr (Codec::kHasVectorScales) {
      if (is_cached_)
        return emit_levels(x, packs[kPacksPerRow].get(0), row, place, to.scale, stats);
    }
    to.store(place + column() * to.stride, channels(), x);
    if (!kv_.stats) return;
    const float peak = peak_magnitude(x);
    if (!is_key_) {
      if (__builtin_expect(!(peak <= Codec::kMax), false)) observe_query(x, row);
    } else if (is_cached_ && !stats.is_ordinary<Codec>(peak * to.scale, to.scale)) {
      stats.observe<Codec>(Dequantizer<float>(to.scale)(x), to.scale);
    }
  }

  __device__ void emit_levels(const Half8& x, __half vector_scale, uint32_t row, int64_t place,
                              float scale, const HeadStats& stats) const {
    reinterpret_cast<uint32_t*>(kv_.sides[0].cache.data + place)[column() / 8] =
        Kvq4Codec::encode(x);
    if (column() == 0) vector_scale_pair(plan_.work, entry_of(row))[0] = vector_scale;
    if (kv_.stats) stats.observe<Codec>(Kvq4Codec::times(x, float(vector_scale) * scale), scale);
  }

  __device__ void observe_query(const Half8& x, uint32_t row) const {
    if (&side_ != &plan_.work.sides[kQuery]) return;
    // A padding token's Q may hold anything, and its output is never used.
    const bool has_slots = plan_.work.sides[1].form == ShapedForm::kCache;
    if (has_slots && !is_stored(kv_.slots, load_listed_entry(kv_.slots, token_of(row)))) return;
    // Unrounded Q is clipped only where fp16 saturates.
    constexpr float kBelowHalfMax = 65472.0f;
    const float limit = is_rounded() ? ShapedCodec::kMax : kBelowHalfMax;
    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) count += fabsf(x.as_float(i)) > limit;
    count_clipped_query(kv_.stats, kv_.heads, blockIdx.x, count);
  }

  const ShapePlan& plan_;
  const KvCacheParams& kv_;
  const ShapeSide& side_;
  const bool is_key_, is_cached_;
  const uint32_t table_;
};

}  // namespace kvq
