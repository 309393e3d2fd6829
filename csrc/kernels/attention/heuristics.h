// How decode attention divides its work.
//
// A stage is 64 cached tokens of one sequence (128 in kvq4, 32 with heads of 512), or half as many
// of its recent window. The stages of the whole batch form one list, which is cut into equal
// ranges, so a ragged batch keeps every block equally busy. A block streams one range for one KV
// head. The blocks of a range run side by side, and between them read whole tokens, wherever the
// layout puts the heads.
//
// A few empty stages follow each sequence, for the time that a block takes to turn to the next.
//
// A sequence that lies in one range gets its output at once. One that is split leaves a partial
// result in each range, and a second kernel combines those.
#pragma once

#include "common/launch_config.h"
#include "kernels/attention/decode_attention.h"

namespace kvq {

constexpr int kAttentionWarps = 4, kAttentionThreads = kAttentionWarps * kWarpSize;
constexpr int kTileTokens = 16;  // that a warp attends to at once

// What a stage holds. It has two to the power of `bits` cached tokens, in one tile for each warp. A
// tile is 16 pairs of rows of `tile_width` bytes.
struct StageShape {
  int key_width, tile_width, bits, extra_bytes;
  bool is_latent;

  constexpr __host__ __device__ StageShape(int width, int values_per_byte, bool is_latent)
      : key_width(width + is_latent * kRopeWidth),
        // A wider head takes two tiles, or its stages would not fit in shared memory.
        tile_width(is_latent     ? width / 2
                   : width < 256 ? width
                                 : 256),
        bits(5 + values_per_byte - (!is_latent && width > 256)),
        extra_bytes((is_latent ? kRopeWidth : (values_per_byte - 1) * kVectorScalePairBytes)
                    << bits),
        is_latent(is_latent) {}

  constexpr __host__ __device__ int bytes() const {
    return kAttentionWarps * kTileTokens * 2 * tile_width + extra_bytes;
  }
};

// On Hopper, more blocks with less in flight are faster: other loads queue behind the stages.
constexpr __host__ __device__ int pipeline_depth(StageShape stage, bool is_on_hopper) {
  return stage.is_latent || (is_on_hopper && stage.key_width > 64) ? 2 : 3;
}

// A query row is one query head of one token. Rows come in sets, and those beyond what a block
// serves take further passes over the cache.
constexpr int kSetRows = 8;

constexpr int kCombineThreads = 128;

// Heads are padded to one of four widths.
constexpr int attention_width(int64_t head_size) {
  return head_size <= 64 ? 64 : head_size <= 128 ? 128 : head_size <= 256 ? 256 : 512;
}

// The blocks on an SM that registers allow. A warp of the MMA kernel has one or two sets of rows,
// and a block of the wgmma kernel one, two, four or eight.
constexpr int mma_residency(int width, int sets) {
  return width * sets <= 64 ? 4 : width * sets <= 128 ? 3 : 2;
}

constexpr int wgmma_residency(int width, int sets, int values_per_byte) {
  if (width >= 256 || width * sets > 512) return 2;
  return sets <= 2 || (sets == 4 && width * values_per_byte == 64) ? 4 : 3;
}

constexpr int most_wgmma_sets(int width, int values_per_byte) {
  return width <= 128 && values_per_byte == 1 ? 8 : 4;
}

// Beside the stages.
constexpr int kMmaSharedBytes = 256;
constexpr __host__ __device__ int wgmma_shared_bytes(StageShape stage, int sets) {
  const int weights = stage.is_latent ? 0 : 1 << stage.bits;
  return sets * kSetRows * (2 * (stage.key_width + weights) + 48);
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
  int depth;       // of the pipeline, in stages
  int block_rows;  // the most that a block serves
  FastDivisor<> by_group;
  int whole_stages;  // A sequence that has no more is never split.
  int turn_stages;
  int least_stages;  // of a range, unless the whole batch has few
  bool splits_sequences;
  bool has_whole_vectors;  // every row of the caches is made of aligned 16-byte pieces
  bool fills_tiles;        // and no head is padded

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
  bool uses_wgmma;
};

inline bool has_whole_vectors(const AttentionParams& params) {
  int64_t counts = reinterpret_cast<intptr_t>(params.recent.data);
  for (const auto& [cache, scale, scale_stride, head_size] : params.kv.sides) {
    counts |= reinterpret_cast<intptr_t>(cache.data) | cache.head_stride | cache.slot_stride |
              cache.page_gap | head_size / traits_of(params.kv.format).values_per_byte;
  }
  return counts % kVectorBytes == 0;
}

// Returns whether Hopper's kernel is used. It decodes a byte once for up to 64 rows.
inline bool divide_rows(AttentionPlan& plan, const DeviceTraits& device) {
  const PagedSequences& kv = plan.work.kv;
  const int rows = plan.work.query_tokens * plan.work.group;

  // Few sequences leave blocks to spare, and more passes leave less to combine.
  constexpr int kFewSequences = 8;  // counted once for each KV head and pass
  const int passes = std::max<int64_t>(kFewSequences / (int64_t{kv.sequences} * kv.heads), 1);
  const int sets = power_of_two_above(ceil_div(rows, passes * kSetRows));

  const bool uses_wgmma = device.has_wgmma && (kv.is_latent || plan.width <= 256);
  // Over a latent's window alone, loading Q and writing the output take longer than the products.
  const bool is_narrow = kv.is_latent && plan.work.older_lse;
  const int most = !uses_wgmma ? 1 + (plan.width <= 128)
                   : is_narrow ? 2
                               : most_wgmma_sets(plan.width, traits_of(kv.format).values_per_byte);
  plan.sets = std::min(sets, most);
  const int block_sets = uses_wgmma ? plan.sets : std::min(sets, kAttentionWarps * plan.sets);
  plan.block_rows = std::min(rows, block_sets * kSetRows);
  plan.passes = ceil_div(rows, plan.block_rows);
  return uses_wgmma;
}

// For as many sequences from `first_sequence` on as one launch can take.
inline AttentionLaunch plan_attention(const AttentionParams& params, int first_sequence,
                                      const DeviceTraits& device) {
  constexpr int kStaticSharedBytes = 256, kDriverSharedBytes = 1024;  // of a block
  constexpr int kMaxSequences = 2048;
  const PagedSequences& kv = params.kv;
  AttentionPlan plan{params, first_sequence};
  plan.width =
      attention_width(std::max(kv.is_latent ? 0 : kv.sides[0].head_size, kv.sides[1].head_size));
  const FormatTraits format = traits_of(kv.format);
  const StageShape stage(plan.width, format.values_per_byte, kv.is_latent);
  plan.stage_bits = stage.bits;
  plan.by_group = FastDivisor<>(params.group);
  plan.has_whole_vectors = has_whole_vectors(params);
  plan.fills_tiles = plan.has_whole_vectors &&
                     std::min(kv.sides[0].head_size, kv.sides[1].head_size) == plan.width;
  const bool uses_wgmma = divide_rows(plan, device);

  plan.depth = pipeline_depth(stage, device.has_wgmma);

  // Each block lists where the sequences start, in shared memory and in 32 bits.
  const int pipeline_bytes = plan.depth * stage.bytes() +
                             (uses_wgmma ? wgmma_shared_bytes(stage, plan.sets) : kMmaSharedBytes);
  const int room = device.shared_bytes_per_block - kStaticSharedBytes;
  const int most_stages = (kv.max_length >> (plan.stage_bits - 1)) + 2;
  plan.sequences =
      std::min({kv.sequences - first_sequence, kMaxSequences,
                (room - pipeline_bytes) / int(sizeof(int)) - 1, INT32_MAX / 2 / most_stages});
  const int shared_bytes = pipeline_bytes + (plan.sequences + 1) * sizeof(int);

  // One wave of blocks. From Hopper on they fill each SM, so that an early start cannot place them
  // unevenly. Before that, two should reach the bandwidth, and each further block means more
  // partial results. It pays where it hides the turn from one sequence to the next, or the work of
  // kvq4, which has twice the values in a stage, or where a stage has too few tiles for all warps.
  const int columns = kv.heads * plan.passes;
  const bool has_many_turns = int64_t{columns} * plan.sequences >= 4 * device.multiprocessors;
  const int enough = 256 / stage.tile_width + (has_many_turns || stage.bits != 6 || kv.is_latent);
  const int most = uses_wgmma ? wgmma_residency(plan.width, plan.sets, format.values_per_byte)
                              : mma_residency(plan.width, plan.sets);
  const int fitting = (device.shared_bytes_per_block + kDriverSharedBytes) /
                      (shared_bytes + kStaticSharedBytes + kDriverSharedBytes);
  const int residency = std::clamp(fitting, 1, device.has_clusters ? most : std::min(enough, most));

  // A few stages are read sooner than their parts are combined.
  const bool is_short = params.sliding_window <= 2 << plan.stage_bits;
  plan.ranges = std::clamp(device.multiprocessors * residency / columns, 1,
                           plan.sequences * (is_short ? 1 : most_stages));
  plan.splits_sequences = plan.ranges > 1 && !is_short;
  // Starting on a sequence and finishing it cost as much as this.
  const bool fills_card = int64_t{columns} * plan.sequences >= device.multiprocessors;
  plan.whole_stages = !plan.splits_sequences ? INT32_MAX : fills_card ? 2 + plan.sets : 0;

  plan.turn_stages = plan.sets > 2 ? 3 : 2;
  // A latent's partial result is about as large as a stage.
  plan.least_stages = kv.is_latent ? 3 : 1;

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
      std::clamp<int64_t>(16 * device.multiprocessors / splits, 1, most_threads / kCombineThreads);
  LaunchConfig combine{dim3(columns, plan.splits_per_column, blocks_per_split),
                       dim3(kCombineThreads)};
  combine.starts_early = device.has_clusters;
  const LaunchConfig attend{dim3(columns, plan.ranges),
                            dim3(kAttentionThreads),
                            Residency::kBlock,
                            size_t(shared_bytes),
                            room,
                            params.is_chained && device.has_clusters};
  return {plan, attend, combine, workspace_bytes, uses_wgmma};
}

}  // namespace kvq
