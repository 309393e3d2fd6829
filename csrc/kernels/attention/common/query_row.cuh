// What a query row is: where it lies, which keys it sees, and its values as an operand.
#pragma once

#include "common/dispatch.cuh"
#include "common/matrix.cuh"
#include "common/reduce.cuh"
#include "kernels/attention/common/schedule.cuh"

namespace kvq {

// Logits are in units of log 2. A row's maximum starts finite, so that no difference is NaN.
constexpr float kNoLogit = -1e30f, kLog2E = 1.44269504f;

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The hardware's tanh is good to 2^-11, which a cap of 50 would turn into 2% of a weight.
__device__ inline float capped(float logit, float softcap) {
  const float cap = softcap * kLog2E, growth = fast_exp2(__fdividef(2.0f * logit, softcap));
  return cap - __fdividef(2.0f * cap, growth + 1.0f);
}

// A query row's token among its sequence's, and its head. `row` counts from the column's first.
struct QueryRow {
  int token, head;

  __device__ QueryRow(const AttentionPlan& plan, const Column& column, int row)
      : token(plan.by_group.divide(column.first_row + row)),
        head((column.head - token) * plan.work.group + column.first_row + row) {}

  // Where it starts, in Q or in the output.
  __device__ int64_t element_in(const HeadRows& rows, int first_token) const {
    return (first_token + token) * rows.token_stride + head * rows.head_stride;
  }
};

// A key, as masks take it.
struct Key {
  int position;
  uint32_t node;  // its bit among the sequence's queries, or 0 before them
};

// The positions that all of a sequence's queries see, and so need no mask.
struct CommonKeys {
  int start, end;

  __device__ CommonKeys(const AttentionParams& work, const Sequence& sequence)
      : start(sequence.length - reach_of(work, sequence.length - 1)),
        end(sequence.length - sequence.query_tokens) {}

  __device__ bool holds(int first, int count) const {
    return first >= start && first + count <= end;
  }

  __device__ Key key(int position, bool exists) const {
    return {exists ? position : INT32_MAX,
            position < end ? 0 : 1u << uint32_t(position - end) % 32};
  }
};

// One form for the causal mask, sliding windows, local chunks and trees.
struct RowMask {
  int last;
  uint32_t count;         // of the positions up to `last`
  uint32_t hidden_nodes;  // of a tree: all but the row's ancestors

  RowMask() = default;

  __device__ RowMask(const AttentionPlan& plan, const Column& column, const Sequence& sequence,
                     int row) {
    const AttentionParams& work = plan.work;
    const int token = QueryRow(plan, column, row).token;
    const bool is_in_tree = work.ancestors && row < sequence.rows;
    hidden_nodes = is_in_tree ? ~__ldg(work.ancestors + sequence.first_query + token) : 0;
    const int depth = is_in_tree ? __popc(~hidden_nodes) - 1 : token;
    const int position = sequence.length - sequence.query_tokens + depth;
    last = is_in_tree ? sequence.length - 1 : position;
    count = max(last - max(position - reach_of(work, position), -1), 0);
  }

  __device__ bool hides(Key key) const {
    return (uint32_t(last) - key.position >= count) | ((hidden_nodes & key.node) != 0);
  }
};

// Four lanes load each of a row's kParts, as the narrow operand of a product. It is scaled by a
// power of two into fp16's range, which bf16 can leave. Returns what turns its products into
// logits.
template <typename Tiles, int kParts = 1, int kChunks>
__device__ float load_query(uint2 (&operands)[kChunks], const AttentionPlan& plan,
                            const Column& column, const Sequence& sequence, int row,
                            int first_chunk = 0) {
  const AttentionParams& work = plan.work;
  const float scale =
      column.scale_of(work.kv.sides[0]) * work.softmax_scale * (kLog2E * Tiles::kKeyFactor);
  const int channels = row < sequence.rows ? work.kv.sides[0].head_size : 0;
  const int64_t element = QueryRow(plan, column, row).element_in(work.query, sequence.first_query);
  return dispatch(work.float_type, [&](auto real) {
    using T = decltype(real);
    Pack<T, 4> packs[kChunks] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int channel = first_chunk * kVectorBytes + Tiles::query_channel(chunk, threadIdx.x % 4);
      if (channel < channels)
        packs[chunk] = load_pack<4>(static_cast<const T*>(work.query.data) + element + channel);
    }
    FiniteMax<T> amax;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) amax.add(packs[chunk]);
    float peak = fmaxf(amax.value(), 0x1p-100f);
#pragma unroll
    for (int distance = 1; distance < 4 * kParts; distance *= 2)
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, distance));

    const uint32_t inverse = (__float_as_uint(peak) & 0x7f800000) - (13 << 23);
    const float factor = __uint_as_float((254 << 23) - inverse);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const auto at = [&](int i) {
        const int own = Tiles::query_element(chunk, i);
        return packs[own / 4].as_float(own % 4) * factor;
      };
      const auto pair = [&](int i) { return bits_of(__floats2half2_rn(at(i), at(i + 1))); };
      operands[chunk] = {pair(0), pair(2)};
    }
    return scale * __uint_as_float(inverse);
  });
}

// Over the eight lanes that hold the same rows of a product.
__device__ inline float max_across_tokens(float x) {
#pragma unroll
  for (int distance = 4; distance < kWarpSize; distance *= 2)
    x = fmaxf(x, __shfl_xor_sync(~0u, x, distance));
  return x;
}

__device__ inline float sum_across_tokens(float x) {
#pragma unroll
  for (int distance = 4; distance < kWarpSize; distance *= 2)
    x += __shfl_xor_sync(~0u, x, distance);
  return x;
}

}  // namespace kvq
