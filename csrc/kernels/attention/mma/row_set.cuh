// One warp's online softmax, for a set of eight query rows.
//
// The keys are the tall operand of each product and the query rows the narrow one, so up to eight
// rows cost the same as one. Lane 4r + t holds the results of rows 2t and 2t + 1.
#pragma once

#include "kernels/attention/common/stream.cuh"

namespace kvq {

template <typename Tiles>
class RowSet {
  using VectorScales = typename Tiles::VectorScales;
  static constexpr int kWidth = Tiles::kWidth, kChunks = kWidth / kVectorBytes;
  static constexpr int kPartWidth = Tiles::kStage.tile_width;

 public:
  // `first_row` counts from the column's first.
  __device__ void start(const AttentionPlan& plan, const Column& column, const Sequence& sequence,
                        int first_row) {
    const float scale =
        load_query<Tiles>(query_, plan, column, sequence, first_row + lane_index() / 4);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = lane_index() % 4 * 2 + i;
      logit_scale_[i] = __shfl_sync(~0u, scale, 4 * own);
      masks_[i] = {plan, column, sequence, first_row + own};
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
  // from `start` on, of which `left` exist.
  template <int kTiles>
  __device__ void mask_and_update_max(const AttentionParams& work, Accumulator (&logits)[kTiles],
                                      const CommonKeys& common, int start, int left) {
    const auto at = [&](int j) -> float& { return logits[j / 4].values[j / 2 % 2][j % 2]; };
    if (work.softcap != 0.0f) {
#pragma unroll
      for (int j = 0; j < 4 * kTiles; ++j) at(j) = capped(at(j), work.softcap);
    }
    constexpr int kSpan = (kTiles - 1) * kTileGap + kTileTokens;
    if (left < kSpan || !common.holds(start, kSpan)) {
#pragma unroll
      for (int j = 0; j < 4 * kTiles; ++j) {
        const int token = j / 4 * kTileGap + j / 2 % 2 * 8 + lane_index() / 4;
        if (masks_[j % 2].hides(common.key(start + token, token < left))) at(j) = -INFINITY;
      }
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
  __device__ void store(StagedResults<kPartWidth>& results, float2 (&totals)[kSetRows], int part) {
    constexpr int kPartChunks = kPartWidth / kVectorBytes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sum = sum_across_tokens(sum_[i]);
      if (lane_index() < 4) totals[lane_index() * 2 + i] = {max_[i] - Tiles::kWeightExponent, sum};
    }
#pragma unroll
    for (int chunk = 0; chunk < kPartChunks; ++chunk) {
      results.store(warp_index(), Tiles::output_channel(chunk, lane_index() / 4),
                    output_[part * kPartChunks + chunk]);
    }
  }

 private:
  __device__ float weight_of(float logit, int i) const {
    return fast_exp2(logit - max_[i] + Tiles::kWeightExponent);
  }

  // After the first few tiles a maximum seldom moves, and one vote is all that this costs.
  __device__ void raise_maxima(float (&top)[2]) {
    if (!__any_sync(~0u, (top[0] > max_[0]) | (top[1] > max_[1]))) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      top[i] = fmaxf(max_across_tokens(top[i]), max_[i]);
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

  uint2 query_[Tiles::kStage.key_width / kVectorBytes];
  Accumulator output_[kChunks] = {};  // [two channels of a chunk, rows]
  float logit_scale_[2], max_[2] = {kNoLogit, kNoLogit}, sum_[2] = {};
  RowMask masks_[2];
};

// The sets share each operand, since decoding it costs more than the product.
template <typename Tiles, int kSets, typename Tile>
__device__ void attend_to_tiles(const AttentionParams& work, RowSet<Tiles> (&sets)[kSets],
                                const Tile& tile, const CommonKeys& common, int start, int left) {
  constexpr int kKeyChunks = Tiles::kStage.key_width / kVectorBytes;
  constexpr int kChunks = Tiles::kWidth / kVectorBytes, kTiles = Tile::kTiles;
  const typename Tiles::VectorScales scales[] = {tile.vector_scales(0),
                                                 tile.vector_scales(kTiles - 1)};
  Accumulator products[kSets][kTiles][2] = {};  // Two chains of products overlap.
#pragma unroll
  for (int chunk = 0; chunk < kKeyChunks; chunk += 2) {
    const auto keys = Tile::template decode<false>(tile.template load<false>(chunk));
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
    sets[set].mask_and_update_max(work, logits, common, start, left);
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      weights[set][i] = sets[set].softmax_weights(logits[i], scales[i]);
  }
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    const auto values = Tile::template decode<true>(tile.template load<true>(chunk));
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
#pragma unroll
      for (int i = 0; i < kTiles; ++i)
        sets[set].add_values(values.of_tile[i], chunk, weights[set][i]);
    }
  }
}

}  // namespace kvq
