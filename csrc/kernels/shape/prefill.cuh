// For many rows: a block keeps its tables in shared memory, and each warp shapes a tile at a time.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "kernels/shape/job.cuh"

namespace kvq {

template <int kWidth, typename Codec, bool kRoundsAll>
class PrefillShaper : ShapeJob<kWidth, Codec, kRoundsAll> {
  using Job = ShapeJob<kWidth, Codec, kRoundsAll>;
  using Job::column, Job::channels, Job::start_of, Job::plan_, Job::kv_, Job::side_;

 public:
  static constexpr int kWarps = prefill_warps(kWidth);
  static constexpr int kThreads = kWarps * kWarpSize, kRows = kWarps * kTileRows;

  // The tables come last, because they may be left out.
  struct Shared {
    Tile<kWidth> tiles[kWarps];
    int64_t places[kRows];
    uint4 mixing[Job::kMixingVectors], feedback[Job::kFeedbackVectors];
  };

  __device__ PrefillShaper(const ShapePlan& plan, ShapedRows rows, Shared& shared)
      : Job(plan, rows), shared_(shared) {}

  __device__ void run(uint32_t index) const {
    // The tables travel while the first rows do.
    const uint4* mixing = stage(shared_.mixing, Job::mixing());
    const uint4* feedback = stage(shared_.feedback, Job::feedback(), Job::is_rounded());
    __pipeline_commit();
    const float scale = Job::scale();

    const uint32_t start = index * plan_.rows_per_block;
    const uint32_t end = min(start + plan_.rows_per_block, Job::row_count());
    const int warp = threadIdx.x / kWarpSize, placed_row = kThreads - 1 - threadIdx.x;
    for (uint32_t first = start; first < end; first += kRows) {
      const int count = min(end - first, kRows);
      fill(first, count, scale);
      __pipeline_wait_prior(0);
      __syncthreads();

      // The last warps find the places, since they are the first to have no tile.
      if (const uint32_t row = first + placed_row; placed_row < count) {
        shared_.places[placed_row] = Job::place_of(row, Job::entry_of(row));
      }
      if (first + kRows < end) prefetch(first + kRows, end);
      if (warp * kTileRows < count) {
        shape_tile<kWidth, Codec>(shared_.tiles[warp], mixing, feedback, Job::is_rounded(),
                                  kv_.sides[0].head_size);
      }
      const HeadStats stats = Job::stats();
      __syncthreads();

      const Destination to = Job::destination(scale, kv_.float_type, plan_.is_packed);
#pragma unroll 1
      for (int row = row_of(0); row < count; row += kRowsAtOnce) {
        Job::emit(packs(row), first + row, shared_.places[row], to, stats);
      }
    }
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / Job::kPacksPerRow;

  __device__ static int row_of(int pass) {
    return pass * kRowsAtOnce + threadIdx.x / Job::kPacksPerRow;
  }

  __device__ Half8* packs(int row) const { return shared_.tiles[row / kTileRows][row % kTileRows]; }
  __device__ Half8& pack(int row) const { return packs(row)[threadIdx.x % Job::kPacksPerRow]; }

  template <int kCount>
  __device__ const uint4* stage(uint4 (&to)[kCount], const uint4* from, bool is_used = true) const {
    if (kWidth > 128 && !plan_.stages_tables) return from;
    if (!is_used) return to;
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
    Centring centre = Job::centring();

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
        pack(row_of(pass)) = centre(rows[pass]);
      }
    };
    if (__builtin_expect(Codec::kHasVectorScales || plan_.is_packed, true)) {
      return kv_.float_type == FloatType::kBFloat16 ? fill_packed(__nv_bfloat16{})
                                                    : fill_packed(__half{});
    }
    centre.divide_by(scale);
#pragma unroll 1
    for (int row = row_of(0); row < count; row += kRowsAtOnce) {
      const int64_t element = start_of(first + row, input) + column() * input.column_stride;
      pack(row) =
          centre(gather(input.data, kv_.float_type, element, input.column_stride, channels()));
    }
  }

  __device__ void prefetch(uint32_t first, uint32_t end) const {
    constexpr int kLine = kCacheLineBytes / sizeof(__half);
    const uint32_t row = first + threadIdx.x % kRows;
    if (!plan_.is_packed || row >= end) return;
    const auto* data = static_cast<const __half*>(side_.input.data) + start_of(row, side_.input);
    for (int at = threadIdx.x / kRows * kLine; at < kv_.sides[0].head_size; at += 2 * kLine) {
      prefetch_line(data + at);
    }
  }

  Shared& shared_;
};

}  // namespace kvq
