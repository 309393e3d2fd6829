// One block shapes its rows of Q or K, a tile for each warp at a time.
//
// All threads fill and drain the tiles, and all warps help to mix a lone one: a decoding step lasts
// as long as its longest chain of instructions.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/shape_plan.h"
#include "kernels/shape_rows.cuh"

namespace kvq {

template <int kWidth>
class ShapeBlock {
 public:
  static constexpr int kWarps = kWidth <= 128 ? 8 : 4, kResident = kWidth <= 128 ? 2 : 1;
  static constexpr int kThreads = kWarps * kWarpSize, kRows = kWarps * kTileRows;
  static constexpr int kMixingVectors = kWidth * kWidth / kVectorWidth<__half>;
  static constexpr int kFeedbackVectors = feedback_weights(kWidth) / kVectorWidth<__half>;

  // The tables come last, because they may be left out.
  struct Shared {
    Tile<kWidth> tiles[kWarps];
    int64_t places[kRows];  // each row's first element in the destination, or -1
    uint4 mixing[kMixingVectors], feedback[kFeedbackVectors];
  };

  __device__ ShapeBlock(const ShapePlan& plan, Shared& shared, bool is_key)
      : plan_(plan),
        kv_(plan.work.kv),
        side_(plan.work.sides[is_key]),
        shared_(shared),
        is_key_(is_key),
        is_cached_(side_.form == ShapedForm::kCache),
        table_(2 * blockIdx.x + is_key) {}

  __device__ void run(uint32_t index) {
    // The tables travel while the first rows do, so a small launch pays for one trip to memory.
    const auto* mixing = stage(shared_.mixing, plan_.work.tables.mixing);
    const auto* feedback = stage(shared_.feedback, plan_.work.tables.feedback);
    __pipeline_commit();
    const float scale = is_key_ ? load_scale(kv_.sides[0], blockIdx.x) : 1.0f;

    const uint32_t start = index * plan_.rows_per_block;
    const uint32_t end = min(start + plan_.rows_per_block, uint32_t(kv_.tokens) * side_.group);
    for (uint32_t first = start; first < end; first += kRows) {
      const int count = min(end - first, kRows);
      fill(first, count, scale);
      __pipeline_wait_prior(0);
      __syncthreads();
      find_places(first, count);
      if (first + kRows < end) prefetch(first + kRows, end);
      shape(count, mixing, feedback);
      const bool has_stats = is_cached_ && kv_.stats;
      const HeadStats stats =
          has_stats ? HeadStats(kv_.stats, kv_.heads, blockIdx.x, 0) : HeadStats();
      __syncthreads();
      drain(count, scale, has_stats, stats);
    }
  }

 private:
  static constexpr int kSteps = kWidth / kShapeStep;
  // A thread keeps to one octet, in every kRowsAtOnce-th row.
  static constexpr int kOctets = kWidth / 8, kRowsAtOnce = kThreads / kOctets;

  __device__ static int row_of(int pass) { return pass * kRowsAtOnce + threadIdx.x / kOctets; }
  __device__ static int column() { return threadIdx.x % kOctets * 8; }
  __device__ int channels() const { return int(kv_.sides[0].head_size) - column(); }

  __device__ Octet& octet(int row) const {
    return shared_.tiles[row / kTileRows][row % kTileRows][threadIdx.x % kOctets];
  }

  __device__ int64_t start_of(uint32_t row, const HeadRows& rows) const {
    const uint32_t token = side_.group == 1 ? row : __umul64hi(row, plan_.group_reciprocal);
    const uint32_t head = row + (blockIdx.x - token) * side_.group;
    return token * rows.token_stride + head * rows.head_stride;
  }

  template <int kCount>
  __device__ const uint4* stage(uint4 (&to)[kCount], const void* tables) const {
    const uint4* from = static_cast<const uint4*>(tables) + uint64_t{table_} * kCount;
    if (kWidth > 128 && !plan_.stages_tables) return from;
#pragma unroll 8
    for (int first = 0; first < kCount; first += kThreads) {
      const int index = first + threadIdx.x;
      if (index < kCount) __pipeline_memcpy_async(to + index, from + index, sizeof(uint4));
    }
    return to;
  }

  __device__ void fill(uint32_t first, int count, float scale) const {
    constexpr int kPasses = kRows / kRowsAtOnce;
    const HeadRows& input = side_.input;
    const auto& [offset, gain, mixing, feedback] = plan_.work.tables;
    Centring centre{{}, load_pack<8>(gain + table_ * kWidth + column())};
    if (is_key_) centre.offset = load_pack<8>(offset + blockIdx.x * kWidth + column());

    const auto fill_packed = [&](auto real) {
      using T = decltype(real);
      Pack<T, 8> rows[kPasses] = {};
      const T* data = static_cast<const T*>(input.data) + column();
#pragma unroll
      for (int pass = 0; pass < kPasses && row_of(pass) < count; ++pass) {
        if (channels() > 0) rows[pass] = load_pack<8>(data + start_of(first + row_of(pass), input));
      }
      centre.divide_by(scale);
#pragma unroll
      for (int pass = 0; pass < kPasses && row_of(pass) < count; ++pass) {
        octet(row_of(pass)) = centre(rows[pass]);
      }
    };
    if (__builtin_expect(plan_.is_packed, true)) {
      return kv_.float_type == FloatType::kBFloat16 ? fill_packed(__nv_bfloat16{})
                                                    : fill_packed(__half{});
    }
    centre.divide_by(scale);
#pragma unroll 1
    for (int row = row_of(0); row < count; row += kRowsAtOnce) {
      const int64_t element = start_of(first + row, input) + column() * input.column_stride;
      octet(row) =
          centre(gather(input.data, kv_.float_type, element, input.column_stride, channels()));
    }
  }

  // The last warps do this, since a small launch gives them no tile.
  __device__ void find_places(uint32_t first, int count) const {
    const int row = kThreads - 1 - threadIdx.x;
    if (row >= count) return;
    if (!is_cached_) {
      shared_.places[row] = start_of(first + row, side_.output);
      return;
    }
    const int64_t entry = load_entry(kv_.slots, first + row);
    const auto* cache = static_cast<const char*>(kv_.sides[0].cache);
    shared_.places[row] =
        is_stored(kv_.slots, entry)
            ? cache_address<char>(kv_.sides[0], kv_.slots, entry, blockIdx.x) - cache
            : -1;
  }

  __device__ void prefetch(uint32_t first, uint32_t end) const {
    constexpr int kLine = 128 / sizeof(__half);
    const uint32_t row = first + threadIdx.x % kRows;
    if (!plan_.is_packed || row >= end) return;
    const auto* data = static_cast<const __half*>(side_.input.data) + start_of(row, side_.input);
    for (int at = threadIdx.x / kRows * kLine; at < kv_.sides[0].head_size; at += 2 * kLine) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(data + at));
    }
  }

  __device__ void shape(int count, const uint4* mixing, const uint4* feedback) const {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    Sums sums[kSteps] = {};
    if (count <= kTileRows) {
      // The sums meet in the idle tiles. Each is added up in the same order as below.
      constexpr int kShare = kSteps / kWarps;
      auto* meeting = reinterpret_cast<Sums*>(shared_.tiles + 1) + lane;
      Sums share[kShare] = {};
      mix<kWidth>(shared_.tiles[0], mixing, warp * kShare, share);
#pragma unroll
      for (int i = 0; i < kShare; ++i) meeting[(warp * kShare + i) * kWarpSize] = share[i];
      __syncthreads();
      if (warp > 0) return;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) sums[step] = meeting[step * kWarpSize];
    } else {
      if (warp * kTileRows >= count) return;
      mix<kWidth>(shared_.tiles[warp], mixing, 0, sums);
    }
    feed_forward<kWidth>(sums, feedback, side_.form != ShapedForm::kUnrounded, shared_.tiles[warp]);
  }

  __device__ void drain(int count, float scale, bool has_stats, const HeadStats& stats) const {
    using Fp8 = __nv_fp8_e4m3;
    const KvSide& keys = kv_.sides[0];
    const Destination to{is_cached_ ? keys.cache : side_.output.data,
                         is_cached_ ? keys.cache_column_stride : side_.output.column_stride,
                         side_.form,
                         kv_.float_type,
                         scale,
                         is_key_,
                         plan_.is_packed};
    if (channels() <= 0) return;
#pragma unroll 1
    for (int row = row_of(0); row < count; row += kRowsAtOnce) {
      const int64_t place = shared_.places[row];
      const Octet x = octet(row);
      if (place < 0) continue;
      to.store(place + column() * to.stride, channels(), x);
      if (has_stats && !stats.is_ordinary<Fp8>(peak_magnitude(x) * scale, scale)) {
        stats.observe<Fp8>(Dequantizer<float>(scale)(x), scale);
      }
    }
  }

  const ShapePlan& plan_;
  const KvCacheParams& kv_;
  const ShapeSide& side_;
  Shared& shared_;
  const bool is_key_, is_cached_;
  const uint32_t table_;
};

}  // namespace kvq
