// The loop that every attention kernel runs: a block streams its range through shared memory.
//
// `Rows` is what a kernel adds. It is built for a sequence, attends to each of its stages, and then
// gives each row's result to `emit`, a `Partial` at a time.
#pragma once

#include "common/launch.cuh"
#include "formats/codec.cuh"
#include "kernels/attention/common/fp8_tiles.cuh"
#include "kernels/attention/common/kvq4_tiles.cuh"

namespace kvq {

template <typename Codec, int kWidth, bool kIsLatent>
using TilesOf = std::conditional_t<std::is_same_v<Codec, Kvq4Codec>, Kvq4Tiles<kWidth>,
                                   Fp8Tiles<kWidth, Codec, kIsLatent>>;

// Where the warps leave results for each other. It takes the place of a stage.
template <int kWidth>
struct StagedResults {
  static constexpr int kRows = kAttentionWarps * kSetRows;
  float values[kRows][kWidth];

  // Rows are shifted against each other, to spread a warp's stores over the banks.
  __device__ float* at(int row, int channel) { return &values[row][channel ^ (row & 6) * 4]; }

  // A lane's two rows of two channels.
  __device__ void store(int set, int channel, const Accumulator& sums) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      *reinterpret_cast<float2*>(at(set * kSetRows + threadIdx.x % 4 * 2 + i, channel)) = {
          sums.values[0][i], sums.values[1][i]};
    }
  }

  __device__ float4 load(int row, int channel) {
    return *reinterpret_cast<float4*>(at(row, channel));
  }
};

template <typename Rows>
__device__ void attend_to_range(const AttentionPlan& plan) {
  using Tiles = typename Rows::Tiles;
  constexpr int kStageBytes = Tiles::kStage.bytes();
  using Results = StagedResults<Tiles::kStage.tile_width>;
  static_assert(sizeof(Results) <= kStageBytes);
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<typename Rows::Shared*>(memory);
  char* stages = memory + Rows::kSharedBytes;
  static_assert(sizeof shared <= Rows::kSharedBytes && Rows::kSharedBytes % 128 == 0);

  const int depth = Rows::kIsHoppers ? pipeline_depth(Tiles::kStage, true) : plan.depth;
  const Column column(plan);
  const Schedule schedule(plan, column, reinterpret_cast<int*>(stages + depth * kStageBytes));
  // Up to here, a chained launch overlaps with the writes before it.
  const auto wait_for_writes = [&] {
    wait_for_previous_kernel();
    // The last range is the shortest.
    if (plan.splits_sequences && blockIdx.y == gridDim.y - 1) schedule.list_splits();
  };
  if (schedule.begin() >= schedule.end()) return wait_for_writes();

  const float value_scale = column.scale_of(plan.work.kv.sides[1]);
  Cursor<Tiles::kStage.bits> cursor(schedule, schedule.find(schedule.begin()));
  StageLoader<Tiles> loader(plan, schedule, cursor, column.head);
  loader.prefetch();
  wait_for_writes();
  const uint32_t first_buffer = shared_address(stages);
  const uint32_t last_buffer = first_buffer + (depth - 1) * kStageBytes;
#pragma unroll 1
  for (uint32_t ahead = first_buffer; ahead < last_buffer; ahead += kStageBytes)
    loader.fetch(ahead);

  // The next fetch goes into the buffer that was read last.
  uint32_t spent = last_buffer;
  while (true) {
    const int index = cursor.index;
    const FirstQuery first_query = cursor.sequence.first_of_queries();
    Rows rows(plan, column, cursor.sequence, shared);
    for (; cursor.has_stage(); cursor.advance()) {
      wait_for_stage(depth);
      __syncthreads();
      loader.fetch(spent);
      spent = spent == last_buffer ? first_buffer : spent + kStageBytes;
      rows.attend(plan.work, cursor.stage, spent);
    }

    // Any sooner, and the waiting blocks would take room from these.
    const bool is_last = !schedule.goes_past(index);
    if (is_last) let_next_kernel_start();
    const bool has_start = schedule.start_of(index) >= schedule.begin();
    const bool has_end = schedule.start_of(index + 1) <= schedule.end();
    auto& results = *reinterpret_cast<Results*>(stages + (spent - first_buffer));
    rows.finish(results, [&](auto result, int row, int channel) {
      result.for_each_run(channel, [&](float4& sums, int) {
        sums = Tiles::restored(sums, plan.work.kv.sides[1].head_size);
      });
      if (has_start && has_end)
        return result.write_output(plan, column, value_scale, first_query, row, channel);
      result.save(plan, partial_index(plan, blockIdx.y, has_start, row), channel);
    });
    if (is_last) return;
    cursor = {schedule, schedule.after(index)};
  }
}

}  // namespace kvq
