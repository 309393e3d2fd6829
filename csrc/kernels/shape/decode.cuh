// For decoding: one block shapes one tile of packed rows, and its warps hand the errors along.
//
// Between two launches, a model's weights push both the tables and this code out of every cache. So
// the code is short and straight, each warp runs it once for its own two panels, and all weights go
// from memory to registers in one trip. Every sum adds up in PrefillShaper's order.
#pragma once

#include "kernels/shape/job.cuh"

namespace kvq {

template <int kWidth, typename Codec, typename T, bool kRoundsAll>
class DecodeShaper : ShapeJob<kWidth, Codec, kRoundsAll> {
  using Job = ShapeJob<kWidth, Codec, kRoundsAll>;

 public:
  static constexpr int kWarps = decode_warps(kWidth), kThreads = kWarps * kWarpSize;

  using Job::Job;

  __device__ void run(uint32_t tile_index) const {
    __shared__ Tile<kWidth> centred, settled;
    const uint32_t tile_row = threadIdx.x / Job::kPacksPerRow,
                   pack = threadIdx.x % Job::kPacksPerRow;
    const uint32_t row = tile_index * kTileRows + tile_row;
    const bool exists = (row < this->row_count()) & (this->channels() > 0);

    Weights weights;
    load_mixing(weights);
    if (this->is_rounded()) kHoldsAllWeights ? load_feedback(weights) : prefetch_feedback();
    const HeadRows& input = this->side_.input;
    const T* address = static_cast<const T*>(input.data) + this->start_of(row, input);
    const Pack<T, 8> x = exists ? load_pack<8>(address + Job::column()) : Pack<T, 8>{};
    Centring centre = this->centring();
    const float scale = this->scale();
    const HeadStats stats = this->stats();
    const int64_t entry = exists ? this->entry_of(row) : -1;

    centre.divide_by(scale);
    centred[tile_row][pack] = centre(x);
    const int64_t place = exists ? this->place_of(row, entry) : -1;
    __syncthreads();
    shape(centred, weights, settled);

    constexpr auto kType = std::is_same_v<T, __half> ? FloatType::kFloat16 : FloatType::kBFloat16;
    this->emit(settled[tile_row], row, place, this->destination(scale, kType, true), stats);
  }

 private:
  static constexpr int kChunks = kWidth / kShapeChunk;
  // The widest head's would spill, so its feedback waits in L2 until the mixing is done.
  static constexpr bool kHoldsAllWeights = kWidth <= 128;

  // For this warp's two panels.
  struct Weights {
    uint4 mixing[kChunks][2];
    uint32_t near;
    uint2 far[kWarps - 1][2];  // from each earlier warp
  };

  __device__ static uint32_t warp() { return threadIdx.x / kWarpSize; }
  __device__ static uint32_t lane() { return threadIdx.x % kWarpSize; }

  __device__ void load_mixing(Weights& weights) const {
    const uint4* mixing = this->mixing() + 2 * warp() * kWarpSize + lane();
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      weights.mixing[i / 2][i % 2] = __ldg(mixing + (i / 2 * Job::kPanels + i % 2) * kWarpSize);
    }
  }

  __device__ void prefetch_feedback() const {
    const uint32_t first = threadIdx.x * kCacheLineBytes / sizeof(uint4);
    if (first < Job::kFeedbackVectors) prefetch_line(this->feedback() + first);
  }

  __device__ void load_feedback(Weights& weights) const {
    const auto* near = reinterpret_cast<const uint32_t*>(this->feedback());
    weights.near = __ldg(near + threadIdx.x);
    const uint2* far =
        reinterpret_cast<const uint2*>(near + kThreads) + 2 * warp() * kWarpSize + lane();
#pragma unroll
    for (int i = 0; i < 2 * (kWarps - 1); ++i) {
      const int source = i / 2,
                tile = source * (Job::kPanels - source - 1) - 2 * (source + 1) + i % 2;
      weights.far[source][i % 2] = source < warp() ? __ldg(far + tile * kWarpSize) : uint2{};
    }
  }

  __device__ void shape(const Tile<kWidth>& centred, Weights& weights,
                        Tile<kWidth>& settled) const {
    __shared__ uint4 errors[kWarps][kWarpSize];
    Accumulator sums[2] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const ChunkOperands operands = load_chunk<kWidth>(centred, chunk);
      operands.add_to(sums[0], weights.mixing[chunk][0]);
      operands.add_to(sums[1], weights.mixing[chunk][1]);
    }
    if (!this->is_rounded()) {
      RoundedPanels<Codec>::unrounded(sums[0], sums[1]).template store<kWidth>(settled, 2 * warp());
      return __syncthreads();
    }
    if (!kHoldsAllWeights) load_feedback(weights);
    if constexpr (Codec::kHasVectorScales) divide_by_vector_scales(sums, settled);

    // Every warp passes kWarps barriers. Warp w's errors are ready once w + 1 have been passed.
#pragma unroll
    for (int source = 0; source < kWarps - 1; ++source) {
      if (source >= warp()) break;
      pass_barrier();
      const uint4 earlier = errors[source][lane()];
      add_product(sums[0], earlier, weights.far[source][0]);
      add_product(sums[1], earlier, weights.far[source][1]);
    }
    const RoundedPanels<Codec> panels(sums[0], sums[1], weights.near);
    errors[warp()][lane()] = panels.errors;
    panels.template store<kWidth>(settled, 2 * warp());
#pragma unroll 1
    for (int passed = warp(); passed < kWarps; ++passed) pass_barrier();
  }

  __device__ void divide_by_vector_scales(Accumulator (&sums)[2], Tile<kWidth>& settled) const {
    __shared__ float4 parts[kWarps][kWarpSize];
    const RowSizes own = RowSizes::of(sums[0], sums[1]);
    parts[warp()][lane()] = {own.rows[0].squares, own.rows[0].peak, own.rows[1].squares,
                             own.rows[1].peak};
    __syncthreads();
    RowSizes sizes;
#pragma unroll
    for (const auto& by_lane : parts) {
      const float4 part = by_lane[lane()];
      sizes += {{{part.x, part.y}, {part.z, part.w}}};
    }
    sizes.divide<kWidth>(sums, this->kv_.sides[0].head_size, settled, warp() == 0);
  }

  // Unlike __syncthreads, this lets warps arrive from different places.
  __device__ static void pass_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }
};

}  // namespace kvq
