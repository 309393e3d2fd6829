// How a kvq4 cache's bytes reach a stage, and from there the tensor cores. fp8_tiles.cuh says what
// each member is for.
//
// A row is one token's K and V, so a stage has eight tiles of 16 tokens: four in the pairs' first
// rows, and four in their second. In the window, a pair is one token's low and high codes. The
// vector scales follow the stage's codes. They scale a logit or a weight, and never an operand.
#pragma once

#include "common/tensor_core.cuh"
#include "formats/kvq4.cuh"
#include "kernels/attention/common/loader.cuh"
#include "kernels/attention/common/partial.cuh"

namespace kvq {

template <int kTileWidth>
struct Kvq4Tiles {
  using Codec = Kvq4Codec;
  using Layout = TileLayout<kTileWidth>;
  static constexpr int kWidth = kTileWidth;
  static constexpr StageShape kStage{kWidth, Codec::kValuesPerByte, false};
  static constexpr float kKeyFactor = Codec::kLevelsPerOperand;
  // A weight carries V's vector scale, which is under 2^9.
  static constexpr float kWeightExponent = 6.0f;

 private:
  static constexpr int kSideChunks = Layout::kChunks / 2;

  __device__ static uint32_t vector_scales_address(uint32_t stage, uint32_t tile, uint32_t token) {
    return stage + kAttentionWarps * Layout::kBytes +
           (tile * kTileTokens + token) * kVectorScalePairBytes;
  }

 public:
  struct Source {
    using Lane = LoaderLane<kWidth>;
    const AttentionParams& work;
    const int head;
    const PagedRows rows, vector_scales;
    const int bytes_left;

    __device__ Source(const AttentionPlan& plan, int head)
        : work(plan.work),
          head(head),
          rows(work.kv, work.kv.sides[0].cache, head),
          vector_scales(work.kv, work.kv.vector_scales, head),
          bytes_left(work.kv.sides[0].head_size / Codec::kValuesPerByte - start_in_side()) {}

    __device__ static uint32_t tile(bool is_recent) {
      return (is_recent ? 0 : Lane::row_of_pair() * kAttentionWarps) + uint32_t(warp_index());
    }

    __device__ const char* recent_row(TokenPlace place) const {
      return work.recent.plane(place.page, head, place.within, Lane::row_of_pair(), 0);
    }

    __device__ int64_t chunk_start(bool is_recent) const {
      const auto& [keys, values] = work.kv.sides;
      const int64_t to_value = is_recent ? work.recent.width : values.cache.data - keys.cache.data;
      return start_in_side() + (Lane::chunk() < kSideChunks ? 0 : to_value);
    }

    __device__ void fetch_extras(uint32_t stage, TokenPlace place, bool is_recent, bool exists,
                                 bool /* has_whole_vectors */) const {
      const char* pair =
          is_recent ? work.recent.vector_scales +
                          work.recent.entry(place.page, head, place.within) * kVectorScalePairBytes
                    : vector_scales[place];
      copy_async<kVectorScalePairBytes>(vector_scales_address(stage, tile(false), Lane::token()),
                                        pair, exists);
    }

   private:
    __device__ static int start_in_side() { return Lane::chunk() % kSideChunks * kVectorBytes; }
  };

  struct VectorScales {
    __half2 pairs[2];

    __device__ VectorScales(uint32_t stage, int tile) {
      const uint32_t address = vector_scales_address(stage, tile, lane_index() / 4);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        pairs[i] = *static_cast<const __half2*>(
            __cvta_shared_to_generic(address + i * 8 * kVectorScalePairBytes));
      }
    }

    __device__ float of_key(int i) const { return __low2float(pairs[i]); }
    __device__ float of_value(int i) const { return __high2float(pairs[i]); }
  };

  // Both tiles of 16 pairs, so that they share their loads and the softmax's bookkeeping.
  struct Cached {
    static constexpr int kTiles = 2;
    uint32_t stage;
    int tile;

    __device__ Cached(uint32_t stage, int tile) : stage(stage), tile(tile) {}
    __device__ VectorScales vector_scales(int row) const {
      return {stage, tile + row * kAttentionWarps};
    }

    template <bool kIsValue>
    __device__ uint4 load(int chunk) const {
      return load_pairs<kIsValue>(stage, tile, chunk);
    }

    template <bool kIsValue>
    __device__ static Operands<kTiles> decode(uint4 codes) {
      return {arrange<kIsValue>(Codec::widen(codes.x), Codec::widen(codes.y)),
              arrange<kIsValue>(Codec::widen(codes.z), Codec::widen(codes.w))};
    }
  };

  struct Recent {
    static constexpr int kTiles = 1;
    uint32_t stage;
    int tile;

    __device__ Recent(uint32_t stage, int tile) : stage(stage), tile(tile) {}
    __device__ VectorScales vector_scales(int) const { return {stage, tile}; }

    template <bool kIsValue>
    __device__ uint4 load(int chunk) const {
      return load_pairs<kIsValue>(stage, tile, chunk);
    }

    template <bool kIsValue>
    __device__ static Operands<kTiles> decode(uint4 codes) {
      return {arrange<kIsValue>(join(codes.x, codes.z), join(codes.y, codes.w))};
    }

    // 16 * high + low still has an exact fp16.
    __device__ static uint4 join(uint32_t low_codes, uint32_t high_codes) {
      const uint4 low = Codec::widen(low_codes), high = Codec::widen(high_codes);
      const auto sum = [](uint32_t lows, uint32_t highs) {
        return bits_of(__hfma2(pair_of(highs), __float2half2_rn(16.0f), pair_of(lows)));
      };
      return {sum(low.x, high.x), sum(low.y, high.y), sum(low.z, high.z), sum(low.w, high.w)};
    }
  };

  // A lane's word of K is eight channels, which make its share of two operands.
  __device__ static int query_channel(int chunk, int t) {
    return chunk / 2 * 32 + t * 8 + chunk % 2 * 4;
  }

  __device__ static constexpr int query_element(int chunk, int i) {
    return chunk / 2 * 8 + chunk % 2 * 2 + i / 2 + i % 2 * 4;
  }

  // Its word of V is four channels of two tokens.
  __device__ static int output_channel(int chunk, int r) {
    return chunk / 2 * 32 + r * 4 + chunk % 2 * 2;
  }

  // V's rotation is linear, so each partial result can undo it. Half a warp shares a row.
  __device__ static float4 restored(float4 sums, int head_size) {
    Pack<float, kLaneChannels> x;
    x.set(0, sums);
    x = Codec::rotated(x, head_size, 0xffffu << (threadIdx.x & 16));
    return Codec::times(x, Codec::kLevelsPerOperand).template get<float4>(0);
  }

 private:
  // Two matrices of the pairs' first rows, and two of their second.
  template <bool kIsValue>
  __device__ static uint4 load_pairs(uint32_t stage, int tile, int chunk) {
    const uint32_t first =
        stage + tile * Layout::kBytes +
        Layout::offset(threadIdx.x % kTileTokens, threadIdx.x / kTileTokens % 2 * Layout::kChunks);
    return load_matrices<kIsValue>(Layout::moved(first, 0, kIsValue * kSideChunks + chunk / 2));
  }

  // From the pairs of tokens 0 to 7, and of tokens 8 to 15.
  template <bool kIsValue>
  __device__ static OperandPair arrange(uint4 a, uint4 b) {
    if constexpr (kIsValue) return {{{a.x, a.y, b.x, b.y}, {a.z, a.w, b.z, b.w}}};
    return {{{a.x, b.x, a.y, b.y}, {a.z, b.z, a.w, b.w}}};
  }
};

}  // namespace kvq
