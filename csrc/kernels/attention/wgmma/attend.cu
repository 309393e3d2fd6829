// Decode attention on Hopper's warpgroup instructions, for up to 64 query rows at once.
//
// K and V are the tall operands, and each of their bytes is decoded once, in registers. A warp
// takes a quarter of the tokens for the logits, and a quarter of the channels for the output. Q and
// the weights lie in shared memory, so the whole block has one softmax. With few rows, each warp's
// own products are faster, and take the place of some or all.
#include "kernels/attention/common/stream.cuh"
#include "kernels/attention/kernels.h"
#include "kernels/attention/wgmma/product.cuh"

namespace kvq {
namespace {

template <typename TileFormat, int kSets>
class BlockRows {
 public:
  using Tiles = TileFormat;

 private:
  static constexpr int kWidth = Tiles::kWidth, kKeyChunks = Tiles::kStage.key_width / kVectorBytes;
  static constexpr int kRows = kSets * kSetRows, kStageTokens = 1 << Tiles::kStage.bits;
  static constexpr int kTiles = Tiles::Cached::kTiles;  // of a stage, for each warp
  static constexpr int kOwnChunks = kWidth / kVectorBytes / kAttentionWarps;  // of the output
  // A weight is two to the power of its logit less its row's base. Moving the bases takes the whole
  // block, so they move with room to spare.
  static constexpr float kLargestExponent = Tiles::kWeightExponent + 1.0f, kHeadroom = 4.0f;

  // Two blocks fit on an SM only if the weights take the place of a latent's spent rotary parts.
  static constexpr bool kOwnWeights = !Tiles::kStage.is_latent;

  static constexpr int kGroupsAhead = kOwnChunks * kSets > 16 ? 1 : 2;  // as registers allow

  static constexpr bool kWarpsMultiplyValues = kSets <= 2;
  using KeyProducts = std::conditional_t<kSets == 1 && !Tiles::kStage.is_latent,
                                         WarpProducts<kSets, kKeyChunks>, BlockProducts<kSets>>;
  using ValueProducts =
      std::conditional_t<kWarpsMultiplyValues, WarpProducts<kSets, kTiles * kAttentionWarps>,
                         BlockProducts<kSets>>;
  using Scores = Accumulator[kTiles][kSets];

 public:
  static constexpr bool kIsHoppers = true;
  static constexpr int kSharedBytes = wgmma_shared_bytes(Tiles::kStage, kSets);

  struct Shared {
    NarrowOperand query[kKeyChunks + kOwnWeights * kTiles * kAttentionWarps]
                       [kSets];  // then weights
    float4 by_warp[kRows];       // largest logits, and at last the sums of weights
    float logit_scales[kRows], bases[kRows];
    RowMask masks[kRows];
  };

  __device__ BlockRows(const AttentionPlan& plan, const Column& column, const Sequence& sequence,
                       Shared& shared)
      : shared_(shared), common_(plan.work, sequence), rows_(sequence.rows) {
    // As many parts of a row as keep all warps busy, while each has a pair of chunks.
    constexpr int kParts = kSets > 2 ? 1 : kSets == 2 || kKeyChunks == 4 ? 2 : 4;
#pragma unroll 1
    for (int row = threadIdx.x / (4 * kParts); row < kRows; row += kAttentionThreads / 4) {
      const int first = threadIdx.x / 4 % kParts * (kKeyChunks / kParts);
      uint2 query[kKeyChunks / kParts];
      const float scale = load_query<Tiles, kParts>(query, plan, column, sequence, row, first);
#pragma unroll
      for (int chunk = 0; chunk < kKeyChunks / kParts; ++chunk) {
        shared.query[first + chunk][row / kSetRows].store(row % kSetRows * 4 + threadIdx.x % 4,
                                                          query[chunk]);
      }
      if (threadIdx.x % (4 * kParts) == 0) {
        shared.logit_scales[row] = scale;
        shared.masks[row] = {plan, column, sequence, row};
      }
    }
    publish_operands();
    for_own_rows([&](int set, int i, int) { bases_[set][i] = kNoLogit; });
  }

  __device__ void attend(const AttentionParams& work, const Stage& stage, uint32_t address) {
    constexpr int kRecentTiles = kStageTokens / 2 / kTileTokens;
    const typename Tiles::Cached own(address, warp_index());
    Scores scores;
    if (stage.is_recent) {
      multiply_keys(scores, typename Tiles::Recent(address, warp_index() % kRecentTiles));
    } else {
      multiply_keys(scores, own);
    }
    const typename Tiles::VectorScales scales[] = {own.vector_scales(0),
                                                   own.vector_scales(kTiles - 1)};
    for_own_scores([&](int token, int set, int i, int) {
      at(scores, token, set, i) *= scales[token / 2].of_key(token % 2);
    });
    Scores exponents;
    find_exponents(exponents, work, scores, stage);
    NarrowOperand* weights = weights_beside(address);
    share_weights(weights, exponents, scales);
    if (stage.is_recent) {
      multiply_values<typename Tiles::Recent, kRecentTiles>(address, weights);
    } else {
      multiply_values<typename Tiles::Cached, kAttentionWarps>(address, weights);
    }
  }

  template <int kPartWidth, typename Emit>
  __device__ void finish(StagedResults<kPartWidth>& results, Emit emit) {
    constexpr int kRoundSets = kSets < kAttentionWarps ? kSets : kAttentionWarps;
    constexpr int kParts = kWidth / kPartWidth, kPartChunks = kOwnChunks / kParts;
    __syncthreads();
    for_own_rows([&](int set, int i, int row) {
      share(row, sum_across_tokens(sums_[set][i]));
      if (threadIdx.x < 4) shared_.bases[row] = bases_[set][i];
    });
#pragma unroll
    for (int round = 0; round < kSets / kRoundSets * kParts; ++round) {
      const int first = round / kParts * kRoundSets, part = round % kParts;
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kPartChunks * kRoundSets; ++j) {
        const int own = j / kRoundSets, set = j % kRoundSets;
        results.store(set, Tiles::output_channel(chunk_of(own), lane_index() / 4),
                      output_[part * kPartChunks + own][first + set]);
      }
      __syncthreads();
      const int channel = threadIdx.x % kRowLanes * kLaneChannels;
      const int end = min(rows_, (first + kRoundSets) * kSetRows);
#pragma unroll 1
      for (int row = first * kSetRows + threadIdx.x / kRowLanes; row < end;
           row += kAttentionThreads / kRowLanes) {
        const float4 sums = shared_.by_warp[row];
        Partial<kPartWidth / kRunChannels> result{shared_.bases[row],
                                                  sums.x + sums.y + sums.z + sums.w};
        result.for_each_run(channel, [&](float4& values, int own) {
          values = results.load(row - first * kSetRows, own);
        });
        emit(result, row, part * kPartWidth + channel);
      }
    }
  }

 private:
  // A lane has rows 2t and 2t + 1 of each set.
  template <typename Body>
  __device__ static void for_own_rows(Body body) {
#pragma unroll
    for (int j = 0; j < 2 * kSets; ++j)
      body(j / 2, j % 2, j / 2 * kSetRows + threadIdx.x % 4 * 2 + j % 2);
  }

  template <typename Body>
  __device__ static void for_own_scores(Body body) {
    for_own_rows([&](int set, int i, int row) {
#pragma unroll
      for (int token = 0; token < 2 * kTiles; ++token) body(token, set, i, row);
    });
  }

  // Its tokens are r and r + 8 of each of its warp's tiles.
  __device__ static float& at(Scores& scores, int token, int set, int i) {
    return scores[token / 2][set].values[token % 2][i];
  }

  // Chunks are decoded in pairs. Where there are only two, a warp keeps half of one.
  __device__ static int chunk_of(int own) {
    return kOwnChunks == 1 ? warp_index()
                           : (own / 2 * kAttentionWarps + warp_index()) * 2 + own % 2;
  }

  __device__ NarrowOperand* weights_beside(uint32_t stage) const {
    if constexpr (kOwnWeights) return shared_.query[kKeyChunks];
    constexpr int kRopeStart = Tiles::kStage.bytes() - Tiles::kStage.extra_bytes;
    return static_cast<NarrowOperand*>(__cvta_shared_to_generic(stage + kRopeStart));
  }

  __device__ void share(int row, float x) {
    if (lane_index() < 4) reinterpret_cast<float*>(&shared_.by_warp[row])[warp_index()] = x;
  }

  // Four operands are decoded while the four before them are multiplied.
  template <typename Tile>
  __device__ void multiply_keys(Scores& scores, const Tile& tile) const {
    constexpr int kGroup = 2 / Tile::kTiles;  // of loads
    const KeyProducts query(shared_.query[0]);
    const auto load = [&](int at) { return tile.template load<false>(2 * at); };
    for_each_group<kKeyChunks / 2, kGroup, kGroupsAhead>(load, [&](int first, const auto* codes) {
      uint4 keys[2 * kGroup][Tile::kTiles];
#pragma unroll
      for (int at = 0; at < kGroup; ++at) {
        const auto decoded = Tile::template decode<false>(codes[at]);
#pragma unroll
        for (int j = 0; j < 2 * Tile::kTiles; ++j)
          keys[2 * at + j % 2][j / 2] = decoded.of_tile[j / 2].operands[j % 2];
      }
      query.start_group(keys, [&] {
#pragma unroll
        for (int j = 0; j < 2 * kGroup * Tile::kTiles; ++j) {
          const int at = j / Tile::kTiles, i = j % Tile::kTiles, chunk = 2 * first + at;
          query.add(scores[i], keys[at][i], chunk, chunk > 0);
        }
      });
    });
    query.wait(scores);
    if constexpr (Tile::kTiles < kTiles) {
#pragma unroll
      for (Accumulator& unused : scores[1]) unused = {};
    }
  }

  // Most stages take one instruction for each score, and one vote.
  __device__ void find_exponents(Scores& exponents, const AttentionParams& work, Scores& scores,
                                 const Stage& stage) {
    float scales[kSets][2];  // that turn the scores into logits
    for_own_rows([&](int set, int i, int row) { scales[set][i] = shared_.logit_scales[row]; });
    const auto make_logits = [&] {
      for_own_scores(
          [&](int token, int set, int i, int) { at(scores, token, set, i) *= scales[set][i]; });
      for_own_rows([&](int set, int i, int) { scales[set][i] = 1.0f; });
    };
    const auto subtract_bases = [&] {
      for_own_scores([&](int token, int set, int i, int) {
        at(exponents, token, set, i) =
            fmaf(at(scores, token, set, i), scales[set][i], -bases_[set][i]);
      });
    };
    const int tokens = min(stage.left, kStageTokens >> stage.is_recent);
    if (work.softcap != 0.0f || tokens < kStageTokens ||
        !common_.holds(stage.start, kStageTokens)) {
      make_logits();
      cap_and_mask(work, scores, stage.start, tokens);
    }
    subtract_bases();
    int top = 0;  // Positive floats order as their bits do, and one instruction compares three.
    for_own_rows([&](int set, int i, int) {
#pragma unroll
      for (const auto& tile : exponents) {
        const auto& [upper, lower] = tile[set].values;
        top = __vimax3_s32(top, __float_as_int(upper[i]), __float_as_int(lower[i]));
      }
    });
    if (__syncthreads_or(top > __float_as_int(kLargestExponent))) {
      make_logits();
      raise_bases(scores);
      subtract_bases();
    }
  }

  __device__ void cap_and_mask(const AttentionParams& work, Scores& logits, int start,
                               int tokens) const {
    if (work.softcap != 0.0f) {
      for_own_scores([&](int token, int set, int i, int) {
        at(logits, token, set, i) = capped(at(logits, token, set, i), work.softcap);
      });
    }
    for_own_scores([&](int token, int set, int i, int row) {
      const int index =
          token / 2 * kTileGap + warp_index() * kTileTokens + token % 2 * 8 + lane_index() / 4;
      if (shared_.masks[row].hides(common_.key(start + index, index < tokens)))
        at(logits, token, set, i) = -INFINITY;
    });
  }

  __device__ void raise_bases(Scores& logits) {
    for_own_rows([&](int set, int i, int row) {
      float top = -INFINITY;
#pragma unroll
      for (int token = 0; token < 2 * kTiles; ++token) top = fmaxf(top, at(logits, token, set, i));
      share(row, max_across_tokens(top));
    });
    __syncthreads();
    for_own_rows([&](int set, int i, int row) {
      const float4 tops = shared_.by_warp[row];
      const float top = fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w));
      // Rounded up, so that no weight overflows where logits are too large for the difference.
      const float base = fmaxf(bases_[set][i], __fadd_ru(top, kHeadroom - kLargestExponent));
      const float shrink = fast_exp2(bases_[set][i] - base);
      bases_[set][i] = base;
      sums_[set][i] *= shrink;
#pragma unroll
      for (int j = 0; j < 2 * kOwnChunks; ++j) output_[j / 2][set].values[j % 2][i] *= shrink;
    });
  }

  __device__ void share_weights(NarrowOperand* weights, const Scores& exponents,
                                const typename Tiles::VectorScales (&scales)[2]) {
#pragma unroll
    for (int j = 0; j < kTiles * kSets; ++j) {
      const int tile = j / kSets, set = j % kSets;
      const auto pair = [&](int half) {
        const auto weight = [&](int i) {
          const float plain = fast_exp2(exponents[tile][set].values[half][i]);
          sums_[set][i] += plain;
          return plain * scales[tile].of_value(half);
        };
        return bits_of(__floats2half2_rn(weight(0), weight(1)));
      };
      weights[(tile * kAttentionWarps + warp_index()) * kSets + set].store_transposed(pair(0),
                                                                                      pair(1));
    }
    if constexpr (!kWarpsMultiplyValues) publish_operands();
    __syncthreads();
  }

  template <typename Tile, int kCount>
  __device__ void multiply_values(uint32_t address, const NarrowOperand* first_weights) {
    constexpr int kKept = kOwnChunks == 1 ? 1 : 2;
    constexpr int kGroup = kCount / (kKept * Tile::kTiles);  // of loads
    const ValueProducts weights(first_weights);
    const auto load = [&](int at) {
      return Tile(address, at % kCount).template load<true>(chunk_of(at / kCount * kKept) & ~1);
    };
    pin(output_);
    constexpr int kLoads = kOwnChunks / kKept * kCount;
    for_each_group<kLoads, kGroup, kGroupsAhead>(load, [&](int step, const auto* codes) {
      const int own = step / kCount * kKept, first = step % kCount;
      uint4 values[kGroup][Tile::kTiles][kKept];
      const auto decode = [&](int first_kept) {
#pragma unroll
        for (int at = 0; at < kGroup; ++at) {
          const auto decoded = Tile::template decode<true>(codes[at]);
#pragma unroll
          for (int j = 0; j < Tile::kTiles * kKept; ++j)
            values[at][j / kKept][j % kKept] =
                decoded.of_tile[j / kKept].operands[first_kept + j % kKept];
        }
      };
      kKept == 1 && warp_index() % 2 ? decode(2 - kKept) : decode(0);
      weights.start_group(values, [&] {
#pragma unroll
        for (int j = 0; j < kGroup * Tile::kTiles * kKept; ++j) {
          const int at = j / kKept / Tile::kTiles, i = j / kKept % Tile::kTiles;
          weights.add(output_[own + j % kKept], values[at][i][j % kKept],
                      i * kAttentionWarps + first + at);
        }
      });
    });
    weights.wait(output_);
  }

  Shared& shared_;
  const CommonKeys common_;
  const int rows_;
  float bases_[kSets][2], sums_[kSets][2] = {};
  Accumulator output_[kOwnChunks][kSets] = {};  // [two channels of a chunk, rows]
};

template <typename Codec, int kWidth, bool kIsLatent, int kSets>
__global__ void __launch_bounds__(kAttentionThreads,
                                  wgmma_residency(kWidth, kSets, Codec::kValuesPerByte))
    attend_on_hopper_kernel(const __grid_constant__ AttentionPlan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  attend_to_range<BlockRows<TilesOf<Codec, kWidth, kIsLatent>, kSets>>(plan);
#else
  __trap();
#endif
}

template <typename Codec, int kWidth, bool kIsLatent = false>
auto kernel_for(int sets) {
  if constexpr (most_wgmma_sets(kWidth, Codec::kValuesPerByte) == 8) {
    if (sets == 8) return attend_on_hopper_kernel<Codec, kWidth, kIsLatent, 8>;
  }
  if (sets == 1) return attend_on_hopper_kernel<Codec, kWidth, kIsLatent, 1>;
  return sets == 2 ? attend_on_hopper_kernel<Codec, kWidth, kIsLatent, 2>
                   : attend_on_hopper_kernel<Codec, kWidth, kIsLatent, 4>;
}

template <typename Codec>
auto kernel_for(const AttentionPlan& plan) {
  if constexpr (!Codec::kHasVectorScales) {
    if (plan.work.kv.is_latent)
      return (plan.width == 512 ? kernel_for<Codec, 512, true>
                                : kernel_for<Codec, 256, true>)(plan.sets);
  }
  if (plan.width == 64) return kernel_for<Codec, 64>(plan.sets);
  return plan.width == 128 ? kernel_for<Codec, 128>(plan.sets) : kernel_for<Codec, 256>(plan.sets);
}

}  // namespace

cudaError_t attend_with_wgmma(const AttentionLaunch& chosen, DeviceStream stream) {
  const AttentionPlan& plan = chosen.plan;
  return dispatch_codec(plan.work.kv.format, [&](auto codec) {
    return launch(kernel_for<decltype(codec)>(plan), chosen.attend, plan, stream);
  });
}

}  // namespace kvq
