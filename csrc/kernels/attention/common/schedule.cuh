// Lists the batch's stages, and finds a block's range of them. Lengths are read on the device, so a
// captured graph follows them.
#pragma once

#include "common/warp.cuh"
#include "kernels/attention/heuristics.h"

namespace kvq {

// blockIdx.x is the column in both kernels.
struct Column {
  int head, first_row;

  __device__ explicit Column(const AttentionPlan& plan)
      : head(plan.passes == 1 ? blockIdx.x : blockIdx.x / plan.passes),
        first_row((blockIdx.x - head * plan.passes) * plan.block_rows) {}

  __device__ float scale_of(const CachedSide& side) const {
    return __ldg(side.scale + head * side.scale_stride);
  }
};

// How many keys a query at this position sees, its own included, unless the sequence has fewer.
__device__ inline int reach_of(const AttentionParams& work, int position) {
  if (work.local_chunk == 0) return work.sliding_window;
  return min(int(uint32_t(position) % work.local_chunk) + 1, work.sliding_window);
}

// Positions [first, recent_start) are read from the cache, and [recent_start, length) from the
// window. Numbers out of range are clamped, so that no access leaves its tensor.
struct Sequence {
  int first, recent_start, length, recent_row;
  int first_query, query_tokens;
  int rows;  // that this column serves

  Sequence() = default;

  __device__ Sequence(const AttentionPlan& plan, const Column& column, int index) {
    const AttentionParams& work = plan.work;
    index += plan.first_sequence;
    length = __ldg(work.lengths + index);
    const int2 span = work.recent.data
                          ? __ldg(reinterpret_cast<const int2*>(work.recent_spans + index))
                          : int2{-1, 0};
    first_query = index * work.query_tokens;
    query_tokens = work.query_tokens;
    if (work.query_starts) {
      const int end = min(max(__ldg(work.query_starts + index + 1), 0), work.total_query_tokens);
      first_query = max(__ldg(work.query_starts + index), 0);
      query_tokens = min(max(end - first_query, 0), query_tokens);
    }
    rows = min(query_tokens * work.group - column.first_row, plan.block_rows);

    length = min(max(length, 0), work.kv.max_length);
    const int position = max(length - query_tokens, 0);
    first = max(position + 1 - reach_of(work, position), 0);
    recent_row = span.x;
    const bool has_window = uint32_t(recent_row) < uint32_t(work.recent.rows);
    recent_start =
        has_window ? min(max(max(span.y, first), length - work.recent.tokens), length) : length;
  }

  __device__ FirstQuery first_of_queries() const { return {first_query, length - query_tokens}; }

  __device__ static int stages_of(uint32_t tokens, int bits) {
    return (tokens + (1 << bits) - 1) >> bits;
  }

  __device__ int cached_stages(int stage_bits) const {
    return stages_of(recent_start - first, stage_bits);
  }

  // An empty sequence still has one, which writes its zeros.
  __device__ int stages(const AttentionPlan& plan) const {
    const int recent = stages_of(length - recent_start, plan.stage_bits - 1);
    return rows > 0 ? max(cached_stages(plan.stage_bits) + recent, 1) + plan.turn_stages : 0;
  }
};

class Schedule {
 public:
  // The whole block builds the list, in `starts`: shared memory for one more than the sequences.
  __device__ Schedule(const AttentionPlan& plan, const Column& column, int* starts)
      : plan_(plan), column_(column), starts_(starts) {
    __shared__ int warp_totals[kAttentionWarps];
    const int lane = lane_index(), warp = warp_index();
    const int share = uint32_t(plan.sequences + kAttentionThreads - 1) / kAttentionThreads;
    const int first = threadIdx.x * share, end = min(first + share, plan.sequences);
    int own = 0;
#pragma unroll 2
    for (int index = first; index < end; ++index) {
      starts[index + 1] = own += Sequence(plan, column, index).stages(plan);
    }
    int through = own;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, through, distance);
      if (lane >= distance) through += earlier;
    }
    if (lane == kWarpSize - 1) warp_totals[warp] = through;
    if (threadIdx.x == 0) starts[0] = 0;
    __syncthreads();

    int before = through - own;
    int total = 0;
#pragma unroll
    for (int other = 0; other < kAttentionWarps; ++other) {
      total += warp_totals[other];
      before += other < warp ? warp_totals[other] : 0;
    }
#pragma unroll 1
    for (int index = first; index < end; ++index) starts[index + 1] += before;
    const uint32_t before_last_turn = max(total - plan.turn_stages, 0);
    constexpr uint32_t kFewRanges = 96;
    const int least = min(before_last_turn / kFewRanges + 1, plan.least_stages);
    per_range_ = max((before_last_turn + plan.ranges - 1) / plan.ranges, least);
    __syncthreads();

    const auto boundary = [&](int stage) {
      if (stage >= total) return total;
      const int index = find(stage), start = starts[index], turn = turn_of(index);
      return stage >= turn ? starts[index + 1] : turn - start > plan.whole_stages ? stage : start;
    };
    begin_ = boundary(blockIdx.y * per_range_);
    end_ = boundary((blockIdx.y + 1) * per_range_);
  }

  // This block's range.
  __device__ int begin() const { return begin_; }
  __device__ int end() const { return end_; }

  __device__ int start_of(int sequence) const { return starts_[sequence]; }
  __device__ Sequence sequence(int index) const { return {plan_, column_, index}; }

  // Whether the range has a sequence after this one, and the next that has a stage.
  __device__ bool goes_past(int sequence) const { return start_of(sequence + 1) < end_; }

  __device__ int after(int sequence) const {
    do ++sequence;
    while (start_of(sequence + 1) == start_of(sequence));
    return sequence;
  }

  // The sequence that holds a stage.
  __device__ int find(int stage) const {
    int low = 0, high = plan_.sequences;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (starts_[middle] <= stage ? low : high) = middle;
    }
    return low;
  }

  // For the combining kernel: an entry for each sequence, or for each range if those are fewer.
  __device__ void list_splits() const {
    const bool is_by_sequence = plan_.splits_per_column == plan_.sequences;
#pragma unroll 1
    for (int entry = threadIdx.x; entry < plan_.splits_per_column; entry += kAttentionThreads) {
      const int index = is_by_sequence ? entry : find((entry + 1) * per_range_ - 1);
      const int start = starts_[index], end = turn_of(index);
      const int first = uint32_t(start) / per_range_;
      const bool is_listed = end - start > plan_.whole_stages && (is_by_sequence || first == entry);
      const int ranges = is_listed ? uint32_t(end - 1) / per_range_ - first + 1 : 0;
      const Sequence found = sequence(index);
      plan_.splits[blockIdx.x * plan_.splits_per_column + entry] = {
          first, ranges, found.first_of_queries(), found.rows};
    }
  }

 private:
  __device__ int turn_of(int sequence) const { return starts_[sequence + 1] - plan_.turn_stages; }

  const AttentionPlan& plan_;
  const Column column_;
  const int* starts_;
  int per_range_, begin_, end_;
};

// A stage holds the first of `left` positions from `start` on.
struct Stage {
  uint32_t start;
  int left;
  int is_recent;
};

// Walks through the stages that a sequence has in this block's range.
template <int kStageBits>
class Cursor {
 public:
  int index;
  Sequence sequence;
  Stage stage;

  __device__ Cursor(const Schedule& schedule, int index)
      : index(index), sequence(schedule.sequence(index)) {
    const auto own = [&](int start, int end, int first_stage, int is_recent) {
      const int bits = kStageBits - is_recent, stages = Sequence::stages_of(end - start, bits);
      const auto tokens_before = [&](int boundary) {
        return min(uint32_t(min(max(boundary - first_stage, 0), stages)) << bits,
                   uint32_t(end - start));
      };
      const uint32_t skipped = tokens_before(schedule.begin());
      return Stage{start + skipped, int(tokens_before(schedule.end()) - skipped), is_recent};
    };
    const int first = schedule.start_of(index);
    stage = own(sequence.first, sequence.recent_start, first, false);
    recent_ = own(sequence.recent_start, sequence.length,
                  first + sequence.cached_stages(kStageBits), true);
    if (!has_stage()) stage = recent_;
  }

  __device__ bool has_stage() const { return stage.left > 0; }

  __device__ void advance() {
    const int tokens = 1 << kStageBits >> stage.is_recent;
    stage.start += tokens;
    stage.left -= tokens;
    if (!has_stage() && !stage.is_recent) stage = recent_;
  }

 private:
  Stage recent_;
};

}  // namespace kvq
