// One warp's online softmax, for a set of eight query rows.
//
// The keys are the tall operand of each product and the query rows the narrow one, so up to eight
// rows cost the same as one. Lane 4r + t holds the results of rows 2t and 2t + 1.
#pragma once

#include "common/reduce.cuh"
#include "common/tensor_core.cuh"
#include "kernels/attention/common/partial.cuh"
#include "kernels/attention/mma/loader.cuh"

namespace kvq {

// Where the warps of a block leave their results for each other. It takes the place of a stage.
template <int kWidth>
struct WarpResults {
  float values[kAttentionWarps][kSetRows][kWidth];

  // Rows are shifted against each other, to spread a warp's stores over the banks.
  __device__ float* at(int warp, int row, int channel) {
    return &values[warp][row][channel ^ row / 2 * 8];
  }
};

template <typename Tiles>
class RowSet {
  using VectorScales = typename Tiles::VectorScales;
  static constexpr int kWidth = Tiles::kWidth, kChunks = kWidth / kVectorBytes;

 public:
  // `first_row` counts from the column's first. Exactly one warp of a row `takes_sink`.
  __device__ void start(const AttentionPlan& plan, const Column& column, const Sequence& sequence,
                        int first_row, bool takes_sink) {
    const AttentionParams& work = plan.work;
    const float scale =
        column.scale_of(work.kv.sides[0]) * work.softmax_scale * (kLog2E * Tiles::kKeyFactor);
    first_position_ = sequence.length - sequence.query_tokens;
    const float query_scale = load_query(plan, column, sequence, first_row + lane() / 4);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = lane() % 4 * 2 + i;
      const QueryRow row(plan, column, first_row + own);
      logit_scale_[i] = scale * __shfl_sync(~0u, query_scale, 4 * own);
      const bool is_in_tree = work.ancestors && first_row + own < sequence.rows;
      ancestors_[i] = is_in_tree ? __ldg(work.ancestors + sequence.first_query + row.token) : 0;
      position_[i] = first_position_ + (is_in_tree ? __popc(ancestors_[i]) - 1 : row.token);
      reach_[i] = reach_of(work, position_[i]);
      max_[i] = kNoLogit;
      sum_[i] = 0.0f;
      if (work.sinks.data && takes_sink) {
        const float sink = load_scale(work.sinks, row.head) * kLog2E;
        max_[i] = fmaxf(sink, kNoLogit);
        sum_[i] = lane() < 4 ? weight_of(sink, i) : 0.0f;
      }
    }
  }

  __device__ void add_logits(Accumulator (&logits)[2], const OperandPair& keys, int chunk) const {
    add_product(logits[0], keys.operands[0], query_[chunk]);
    add_product(logits[1], keys.operands[1], query_[chunk + 1]);
  }

  // [tokens r and r + 8, rows 2t and 2t + 1]
  __device__ Accumulator logits_of(const Accumulator (&products)[2],
                                   const VectorScales& scales) const {
    const auto& [even, odd] = products;
    Accumulator logits;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      logits.values[j / 2][j % 2] = (even.values[j / 2][j % 2] + odd.values[j / 2][j % 2]) *
                                    scales.of_key(j / 2) * logit_scale_[j % 2];
    }
    return logits;
  }

  // Caps and masks the logits, and raises the rows' maxima to them. The first tile holds positions
  // from `start` on, and those from `end` on do not exist.
  template <int kTiles>
  __device__ void mask_and_update_max(const AttentionParams& work, Accumulator (&logits)[kTiles],
                                      int start, int end) {
    const auto at = [&](int j) -> float& { return logits[j / 4].values[j / 2 % 2][j % 2]; };
    if (work.softcap != 0.0f) {
#pragma unroll
      for (int j = 0; j < 4 * kTiles; ++j) at(j) = capped(at(j), work.softcap * kLog2E);
    }
    const auto mask = [&](auto is_hidden) {
#pragma unroll
      for (int j = 0; j < 4 * kTiles; ++j) {
        const int position = start + j / 4 * kTileGap + j / 2 % 2 * 8 + lane() / 4;
        if ((position >= end) | is_hidden(position, j % 2)) at(j) = -INFINITY;
      }
    };
    const auto is_out_of_reach = [&](int position, int i) {
      return uint32_t(position_[i] - position) >= uint32_t(reach_[i]);
    };
    const int last = start + (kTiles - 1) * kTileGap + kTileTokens - 1;
    if (work.ancestors && last >= first_position_) {
      mask([&](int position, int i) {
        const int node = position - first_position_;
        return node < 0 ? is_out_of_reach(position, i) : (ancestors_[i] >> node % 32 & 1) == 0;
      });
    } else if (kTiles == 1 ||  // For a single tile, asking costs as much as masking.
               last >= end || last > first_position_ || is_out_of_reach(start, 0) ||
               is_out_of_reach(start, 1)) {
      mask(is_out_of_reach);
    }
    float top[2] = {at(0), at(1)};
#pragma unroll
    for (int j = 2; j < 4 * kTiles; ++j) top[j % 2] = fmaxf(top[j % 2], at(j));
    raise_maxima(top);
  }

  // The weights of a tile's tokens, as the operand that multiplies V.
  __device__ uint2 softmax_weights(const Accumulator& logits, const VectorScales& scales) {
    const auto weights = [&](const float (&pair)[2], float scale) {
      const float first = weight_of(pair[0], 0), second = weight_of(pair[1], 1);
      sum_[0] += first;
      sum_[1] += second;
      return transposed(bits_of(__floats2half2_rn(first * scale, second * scale)));
    };
    return {weights(logits.values[0], scales.of_value(0)),
            weights(logits.values[1], scales.of_value(1))};
  }

  __device__ void add_values(const OperandPair& values, int chunk, uint2 weights) {
    add_product(output_[chunk], values.operands[0], weights);
    add_product(output_[chunk + 1], values.operands[1], weights);
  }

  // The channels of one tile's width, from `part` times that on.
  __device__ void store(WarpResults<tile_width(kWidth)>& results, float2 (&totals)[kSetRows],
                        int part) {
    constexpr int kPartChunks = tile_width(kWidth) / kVectorBytes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane() % 4 * 2 + i;
      float sum = sum_[i];
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2)
        sum += __shfl_xor_sync(~0u, sum, distance);
      if (lane() < 4) totals[row] = {max_[i] - Tiles::kWeightExponent, sum};
#pragma unroll
      for (int chunk = 0; chunk < kPartChunks; ++chunk) {
        float* pair =
            results.at(threadIdx.x / kWarpSize, row, Tiles::output_channel(chunk, lane() / 4));
        const Accumulator& own = output_[part * kPartChunks + chunk];
        *reinterpret_cast<float2*>(pair) = {own.values[0][i], own.values[1][i]};
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ float weight_of(float logit, int i) const {
    return fast_exp2(logit - max_[i] + Tiles::kWeightExponent);
  }

  // Scales the row by a power of two into fp16's range, which bf16 can leave. Returns the inverse.
  __device__ float load_query(const AttentionPlan& plan, const Column& column,
                              const Sequence& sequence, int row) {
    const AttentionParams& work = plan.work;
    const int channels = row < sequence.rows ? work.kv.sides[0].head_size : 0;
    const int64_t element =
        QueryRow(plan, column, row).element_in(work.query, sequence.first_query);
    return dispatch(work.float_type, [&](auto real) {
      using T = decltype(real);
      Pack<T, 4> packs[kChunks] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int channel = Tiles::query_channel(chunk, lane() % 4);
        if (channel < channels)
          packs[chunk] = load_pack<4>(static_cast<const T*>(work.query.data) + element + channel);
      }
      FiniteMax<T> amax;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) amax.add(packs[chunk]);
      float peak = fmaxf(amax.value(), 0x1p-100f);
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));

      const uint32_t inverse = (__float_as_uint(peak) & 0x7f800000) - (13 << 23);
      const float factor = __uint_as_float((254 << 23) - inverse);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const auto at = [&](int i) {
          const int own = Tiles::query_element(chunk, i);
          return packs[own / 4].as_float(own % 4) * factor;
        };
        const auto pair = [&](int i) { return bits_of(__floats2half2_rn(at(i), at(i + 1))); };
        query_[chunk] = {pair(0), pair(2)};
      }
      return __uint_as_float(inverse);
    });
  }

  // The hardware's tanh is good to 2^-11, which a cap of 50 would turn into 2% of a weight.
  __device__ static float capped(float logit, float cap) {
    const float growth = fast_exp2(__fdividef(2.0f * kLog2E * logit, cap));
    return cap - __fdividef(2.0f * cap, growth + 1.0f);
  }

  // After the first few tiles a maximum seldom moves, and one vote is all that this costs.
  __device__ void raise_maxima(float (&top)[2]) {
    if (!__any_sync(~0u, (top[0] > max_[0]) | (top[1] > max_[1]))) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2)
        top[i] = fmaxf(top[i], __shfl_xor_sync(~0u, top[i], distance));
      top[i] = fmaxf(top[i], max_[i]);
      const float shrink = fast_exp2(max_[i] - top[i]);
      max_[i] = top[i];
      sum_[i] *= shrink;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        output_[chunk].values[0][i] *= shrink;
        output_[chunk].values[1][i] *= shrink;
      }
    }
  }

  uint2 query_[kChunks];
  Accumulator output_[kChunks] = {};  // [two channels of a chunk, rows]
  float logit_scale_[2], max_[2], sum_[2];
  int position_[2], first_position_;  // of this lane's rows, and of the sequence's first query
  int reach_[2];
  uint32_t ancestors_[2];
};

// The sets share each operand, since decoding it costs more than the product.
template <typename Tiles, int kSets, typename Tile>
__device__ void attend_to_tiles(const AttentionParams& work, RowSet<Tiles> (&sets)[kSets],
                                const Tile& tile, int start, int end) {
  constexpr int kChunks = Tiles::kWidth / kVectorBytes, kTiles = Tile::kTiles;
  const typename Tiles::VectorScales scales[] = {tile.vector_scales(0),
                                                 tile.vector_scales(kTiles - 1)};
  Accumulator products[kSets][kTiles][2] = {};  // Two chains of products overlap.
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    const auto keys = tile.template load<false>(chunk);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
#pragma unroll
      for (int i = 0; i < kTiles; ++i)
        sets[set].add_logits(products[set][i], keys.of_tile[i], chunk);
    }
  }
  uint2 weights[kSets][kTiles];
#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    Accumulator logits[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) logits[i] = sets[set].logits_of(products[set][i], scales[i]);
    sets[set].mask_and_update_max(work, logits, start, end);
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      weights[set][i] = sets[set].softmax_weights(logits[i], scales[i]);
  }
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    const auto values = tile.template load<true>(chunk);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
#pragma unroll
      for (int i = 0; i < kTiles; ++i)
        sets[set].add_values(values.of_tile[i], chunk, weights[set][i]);
    }
  }
}

}  // namespace kvq
