// Lists the batch's stages, and finds a block's range of them. Lengths are read on the device, so a
// captured graph follows them.
#pragma once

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
  __device__ int stages(int stage_bits) const {
    const int recent = stages_of(length - recent_start, stage_bits - 1);
    return rows > 0 ? max(cached_stages(stage_bits) + recent, 1) : 0;
  }
};

// The positions of one stage are [start, end), or as many of them as it holds.
struct Stage {
  int start, end;
  bool is_recent;

  __device__ Stage(const Sequence& sequence, int index, int bits) {
    const int recent_index = index - sequence.cached_stages(bits);
    is_recent = recent_index >= 0;
    start = is_recent ? sequence.recent_start + (recent_index << (bits - 1))
                      : sequence.first + (index << bits);
    end = is_recent ? sequence.length : sequence.recent_start;
  }
};

class Schedule {
 public:
  // The whole block builds the list, in `starts`: shared memory for one more than the sequences.
  __device__ Schedule(const AttentionPlan& plan, const Column& column, int* starts)
      : plan_(plan), column_(column), starts_(starts) {
    __shared__ int warp_totals[kAttentionWarps];
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    const int share = uint32_t(plan.sequences + kAttentionThreads - 1) / kAttentionThreads;
    const int first = threadIdx.x * share, end = min(first + share, plan.sequences);
    int own = 0;
#pragma unroll 2
    for (int index = first; index < end; ++index) {
      starts[index + 1] = own += Sequence(plan, column, index).stages(plan.stage_bits);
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
    per_range_ = max(uint32_t(total + plan.ranges - 1) / plan.ranges, 1u);
    __syncthreads();

    const auto boundary = [&](int stage) {
      return stage >= total ? total : plan.splits_sequences ? stage : starts[find(stage)];
    };
    begin_ = boundary(blockIdx.y * per_range_);
    end_ = boundary((blockIdx.y + 1) * per_range_);
  }

  // This block's range.
  __device__ int begin() const { return begin_; }
  __device__ int end() const { return end_; }

  __device__ int start_of(int sequence) const { return starts_[sequence]; }
  __device__ Sequence sequence(int index) const { return {plan_, column_, index}; }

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
      const int start = starts_[index], end = starts_[index + 1];
      const int first = uint32_t(start) / per_range_;
      const bool is_listed = start < end && (is_by_sequence || first == entry);
      const int ranges = is_listed ? uint32_t(end - 1) / per_range_ - first + 1 : 0;
      const Sequence found = sequence(index);
      plan_.splits[blockIdx.x * plan_.splits_per_column + entry] = {
          first, ranges, found.first_of_queries(), found.rows};
    }
  }

 private:
  const AttentionPlan& plan_;
  const Column column_;
  const int* starts_;
  int per_range_, begin_, end_;
};

// Walks through the stages.
struct Cursor {
  int stage, index;                  // of the batch's stages, and of its sequences
  int sequence_start, sequence_end;  // in stages
  Sequence sequence;

  __device__ Cursor(const Schedule& schedule, int first_stage)
      : stage(first_stage), index(schedule.find(stage)) {
    enter(schedule);
  }

  __device__ Stage positions(int bits) const { return {sequence, stage - sequence_start, bits}; }

  // Returns whether the range has another stage.
  __device__ bool advance(const Schedule& schedule) {
    if (++stage >= schedule.end()) return false;
    if (stage == sequence_end) {
      do ++index;
      while (schedule.start_of(index + 1) == stage);
      enter(schedule);
    }
    return true;
  }

 private:
  __device__ void enter(const Schedule& schedule) {
    sequence_start = schedule.start_of(index);
    sequence_end = schedule.start_of(index + 1);
    sequence = schedule.sequence(index);
  }
};

}  // namespace kvq
