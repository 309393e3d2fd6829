// How decode attention divides its work.
//
// A stage is 64 cached tokens of one sequence (128 in kvq4, 32 with heads of 512), or half as many
// of its recent window. The stages of the whole batch form one list, which is cut into equal
// ranges, so a ragged batch keeps every block equally busy. A block streams one range for one KV
// head. The blocks of a range run side by side, and between them read whole tokens, wherever the
// layout puts the heads.
//
// A sequence that lies in one range gets its output at once. One that is split leaves a partial
// result in each range, and a second kernel combines those.
#pragma once

#include "common/launch_config.h"
#include "kernels/attention/decode_attention.h"

namespace kvq {

constexpr int kAttentionWarps = 4, kAttentionThreads = kAttentionWarps * kWarpSize;
constexpr int kTileTokens = 16;  // that a warp attends to at once

// A wider head takes two tiles, or its stages would not fit in shared memory.
constexpr __host__ __device__ int tile_width(int width) { return width < 256 ? width : 256; }

// A stage has two to this power of cached tokens, and so the same bytes in every format.
constexpr __host__ __device__ int stage_bits(int width, int values_per_byte) {
  return 5 + values_per_byte - (width > tile_width(width));
}

// A query row is one query head of one token. A warp serves one or two sets of rows, and rows
// beyond what a block serves take further passes over the cache.
constexpr int kSetRows = 8;
constexpr int row_sets(int width, int rows) { return rows > kSetRows && width <= 128 ? 2 : 1; }

constexpr int kCombineThreads = 128;

// Heads are padded to one of four widths.
constexpr int attention_width(int64_t head_size) {
  return head_size <= 64 ? 64 : head_size <= 128 ? 128 : head_size <= 256 ? 256 : 512;
}

constexpr __host__ __device__ int tile_bytes(int width) {
  return kTileTokens * 2 * tile_width(width);
}

constexpr __host__ __device__ int stage_bytes(int width, bool has_vector_scales) {
  return kAttentionWarps * tile_bytes(width) +
         (has_vector_scales * kVectorScalePairBytes << stage_bits(width, 2));
}

constexpr int kPipelineDepth = 3;  // in stages

// The blocks on an SM that registers and shared memory allow.
constexpr int attention_residency(int width, int sets) {
  return width * sets <= 64 ? 4 : width * sets <= 128 ? 3 : 2;
}

// A sequence's first query: its token in the batch, and its position in the sequence.
struct FirstQuery {
  int token, position;
};

// A sequence whose partial results are to be combined.
struct alignas(16) Split {
  int first_range, ranges;  // nothing to do unless there are several
  FirstQuery first_query;
  int rows;
};

struct AttentionPlan {
  AttentionParams work;
  int first_sequence, sequences;  // of this launch
  int width, stage_bits, sets, passes, ranges;
  int block_rows;  // the most that a block serves
  FastDivisor<> by_group;
  bool splits_sequences;   // if not, ranges end where sequences do
  bool has_whole_vectors;  // every row of the caches is made of aligned 16-byte pieces

  // The workspace. A column is one pass of one KV head. A range leaves at most two partial results:
  // of a sequence that began before it, and of one that goes on after it.
  Split* splits;   // [columns, splits_per_column]
  float* values;   // [columns, ranges, 2, block_rows, width]
  float2* totals;  // [columns, ranges, 2, block_rows]: the largest logit, and the sum of weights
  int splits_per_column;
};

struct AttentionLaunch {
  AttentionPlan plan;
  LaunchConfig attend, combine;
  int64_t workspace_bytes;
};

inline bool has_whole_vectors(const AttentionParams& params) {
  int64_t counts = reinterpret_cast<intptr_t>(params.recent.data);
  for (const auto& [cache, scale, scale_stride, head_size] : params.kv.sides) {
    counts |= reinterpret_cast<intptr_t>(cache.data) | cache.head_stride | cache.slot_stride |
              cache.page_gap | head_size / traits_of(params.kv.format).values_per_byte;
  }
  return counts % kVectorBytes == 0;
}

// For as many sequences from `first_sequence` on as one launch can take.
inline AttentionLaunch plan_attention(const AttentionParams& params, int first_sequence,
                                      const DeviceTraits& device) {
  constexpr int kOtherSharedBytes = 1024;  // static arrays, and the same again for the driver
  constexpr int kMaxSequences = 2048;
  const PagedSequences& kv = params.kv;
  AttentionPlan plan{params, first_sequence};
  plan.width = attention_width(std::max(kv.sides[0].head_size, kv.sides[1].head_size));
  const FormatTraits format = traits_of(kv.format);
  plan.stage_bits = stage_bits(plan.width, format.values_per_byte);
  plan.by_group = FastDivisor<>(params.group);
  plan.has_whole_vectors = has_whole_vectors(params);
  const int rows = params.query_tokens * params.group;
  plan.sets = row_sets(plan.width, rows);
  plan.block_rows = std::min(rows, kAttentionWarps * plan.sets * kSetRows);
  plan.passes = ceil_div(rows, plan.block_rows);

  // Each block lists where the sequences start, in shared memory and in 32 bits.
  const int pipeline_bytes = kPipelineDepth * stage_bytes(plan.width, format.has_vector_scales);
  const int room = device.shared_bytes_per_block - kOtherSharedBytes;
  const int most_stages = (kv.max_length >> (plan.stage_bits - 1)) + 2;
  plan.sequences =
      std::min({kv.sequences - first_sequence, kMaxSequences,
                (room - pipeline_bytes) / int(sizeof(int)) - 1, INT32_MAX / 2 / most_stages});
  const int shared_bytes = pipeline_bytes + (plan.sequences + 1) * sizeof(int);

  // One wave of blocks. Two stages of 16 KiB in flight on an SM reach the bandwidth, and each
  // further block means more partial results. It pays where it hides the turn from one sequence to
  // the next, or the work of kvq4, which has twice the values in a stage, or where a stage has too
  // few tiles for all warps.
  const int columns = kv.heads * plan.passes;
  const bool has_many_turns = int64_t{columns} * plan.sequences >= 4 * device.multiprocessors;
  const int wanted = std::min(
      256 / tile_width(plan.width) + (has_many_turns || plan.stage_bits != stage_bits(64, 1)),
      attention_residency(plan.width, plan.sets));
  const int residency = std::clamp(room / (shared_bytes + 2 * kOtherSharedBytes), 1, wanted);

  // A few stages are read sooner than their parts are combined.
  const bool is_short = params.sliding_window <= 2 << plan.stage_bits;
  plan.ranges = std::clamp(device.multiprocessors * residency / columns, 1,
                           plan.sequences * (is_short ? 1 : most_stages));
  plan.splits_sequences = plan.ranges > 1 && !is_short;

  plan.splits_per_column = std::min(plan.sequences, plan.ranges);
  const int64_t splits = int64_t{columns} * plan.splits_per_column;
  const int64_t partials = int64_t{columns} * plan.ranges * 2 * plan.block_rows;
  plan.splits = static_cast<Split*>(params.workspace);
  plan.values = reinterpret_cast<float*>(plan.splits + splits);
  plan.totals = reinterpret_cast<float2*>(plan.values + partials * plan.width);
  const int64_t workspace_bytes =
      splits * sizeof(Split) + partials * (plan.width + 2) * sizeof(float);

  // Few splits have many partial results each, so they get more blocks.
  const int64_t most_threads = plan.block_rows * plan.width / 4 * kWarpSize;
  const int blocks_per_split =
      std::clamp<int64_t>(4 * device.multiprocessors / splits, 1, most_threads / kCombineThreads);
  LaunchConfig combine{dim3(columns, plan.splits_per_column, blocks_per_split),
                       dim3(kCombineThreads)};
  combine.starts_early = device.has_clusters;
  const LaunchConfig attend{dim3(columns, plan.ranges), dim3(kAttentionThreads), Residency::kBlock,
                            size_t(shared_bytes), room};
  return {plan, attend, combine, workspace_bytes};
}

}  // namespace kvq
