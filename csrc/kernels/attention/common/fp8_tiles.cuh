// How an FP8 cache's bytes reach a stage, and from there the tensor cores.
//
// A pair of rows is one token's K and V. Where a head is wider than a tile, a pair is its two
// halves, and V has a tile of its own after K's. In the window, the low bytes of 16 tokens are
// followed by their high bytes.
//
// In MLA, a pair is the two halves of a latent, which is both K and V. The rotary parts follow the
// stage's tiles.
//
// A lane gets four neighbouring bytes at once, where the instruction expects two pairs that lie
// apart. That only permutes the channels, and Q and the output follow the same order.
#pragma once

#include "common/tensor_core.cuh"
#include "kernels/attention/common/loader.cuh"
#include "kernels/attention/common/partial.cuh"

namespace kvq {

template <int kHeadWidth, typename Fp8Codec, bool kIsLatent = false>
struct Fp8Tiles {
  using Codec = Fp8Codec;
  static constexpr int kWidth = kHeadWidth;
  static constexpr StageShape kStage{kWidth, Codec::kValuesPerByte, kIsLatent};
  using Layout = TileLayout<kStage.tile_width>;
  static constexpr bool kIsHalved = kWidth > kStage.tile_width, kIsWide = kIsHalved && !kIsLatent;
  // A byte of each of 16 tokens' values.
  static constexpr int kPlaneBytes = Layout::kBytes << kIsWide;
  static constexpr int kRopePlaneBytes = kTileTokens * kRopeWidth;
  static constexpr float kKeyFactor = 1.0f;  // what the products lack
  // Weights are scaled to the top of fp16's range, so that a long tail of small ones survives.
  static constexpr float kWeightExponent = 14.0f;

  // The rows that a lane of the loader copies.
  struct Source {
    using Lane = LoaderLane<kStage.tile_width>;
    const AttentionParams& work;
    const int head;
    const PagedRows rows;
    const int bytes_left;  // to the end of the head

    __device__ Source(const AttentionPlan& plan, int head)
        : work(plan.work),
          head(head),
          rows(work.kv, work.kv.sides[side()].cache, head),
          bytes_left(work.kv.sides[side()].head_size - chunk_start(false)) {}

    __device__ static uint32_t tile(bool is_recent) { return plane() >> is_recent; }

    __device__ const char* recent_row(TokenPlace place) const {
      return work.recent.plane(place.page, head, place.within, plane() % 2, side());
    }

    __device__ static uint32_t chunk_start(bool /* is_recent */) {
      return (kIsHalved * Lane::row_of_pair() * Layout::kChunks + Lane::chunk()) * kVectorBytes;
    }

    // Two lanes have found each token, and share its rotary part.
    __device__ void fetch_extras(uint32_t stage, TokenPlace place, bool is_recent, bool exists,
                                 bool has_whole_vectors) const {
      if constexpr (!kIsLatent) return;
      const char* rope = (is_recent ? recent_row(place) : rows[place]) + kWidth;
      const int size = exists ? work.kv.sides[0].head_size - kWidth : 0;
      const auto copy = [&](auto bytes) {
        constexpr int kBytes = decltype(bytes)::value;
#pragma unroll
        for (int piece = 0; piece < kRopeWidth / (2 * kBytes); ++piece) {
          const int byte = (piece * 2 + Lane::row_of_pair()) * kBytes;
          const uint32_t to = rope_address(stage, plane(), Lane::token(), byte / kVectorBytes);
          copy_async<kBytes>(to + byte % kVectorBytes, rope + byte, byte < size);
        }
      };
      has_whole_vectors ? copy(std::integral_constant<int, kVectorBytes>{})
                        : copy(std::integral_constant<int, 8>{});
    }

   private:
    __device__ static uint32_t plane() { return uint32_t(warp_index()) >> kIsWide; }
    __device__ static uint32_t side() {
      return kIsWide ? uint32_t(warp_index()) % 2 : kIsLatent ? 0 : Lane::row_of_pair();
    }
  };

  // Of a lane's tokens, r and r + 8.
  struct VectorScales {
    __device__ float of_key(int) const { return 1.0f; }
    __device__ float of_value(int) const { return 1.0f; }
  };

  // Transposed, a word holds two channels of one token and then of the next. V needs them by
  // channel.
  struct Cached {
    static constexpr int kTiles = 1;
    uint32_t stage, plane;

    __device__ Cached(uint32_t stage, int tile) : stage(stage), plane(tile) {}
    __device__ VectorScales vector_scales(int) const { return {}; }

    // 32 channels, from 16 times `chunk` on.
    template <bool kIsValue>
    __device__ uint4 load(int chunk) const {
      return load_codes<kIsValue>(stage, plane, chunk);
    }

    template <bool kIsValue>
    __device__ static Operands<kTiles> decode(uint4 codes) {
      const auto widen = [](uint32_t word) {
        return Codec::widen(kIsValue ? __byte_perm(word, 0, 0x3120) : word);
      };
      return {arrange<kIsValue>(widen(codes.x), widen(codes.y), widen(codes.z), widen(codes.w))};
    }
  };

  struct Recent {
    static constexpr int kTiles = 1;
    uint32_t stage, plane;

    __device__ Recent(uint32_t stage, int tile) : stage(stage), plane(2 * tile) {}
    __device__ VectorScales vector_scales(int) const { return {}; }

    struct Bytes {
      uint4 low, high;
    };

    template <bool kIsValue>
    __device__ Bytes load(int chunk) const {
      return {load_codes<kIsValue>(stage, plane, chunk),
              load_codes<kIsValue>(stage, plane + 1, chunk)};
    }

    template <bool kIsValue>
    __device__ static Operands<kTiles> decode(Bytes bytes) {
      const auto& [low, high] = bytes;
      const auto join = [](uint32_t lows, uint32_t highs) {
        return uint2{__byte_perm(lows, highs, kIsValue ? 0x6240 : 0x5140),
                     __byte_perm(lows, highs, kIsValue ? 0x7351 : 0x7362)};
      };
      return {arrange<kIsValue>(join(low.x, high.x), join(low.y, high.y), join(low.z, high.z),
                                join(low.w, high.w))};
    }
  };

  // Where lane 4r + t's four channels of Q start, in a chunk's share.
  __device__ static int query_channel(int chunk, int t) { return chunk * 16 + t * 4; }

  // Which of the lane's channels of Q is element i of a chunk's operand.
  __device__ static constexpr int query_element(int chunk, int i) { return 4 * chunk + i; }

  // The first of the lane's two channels of the output.
  __device__ static int output_channel(int chunk, int r) { return chunk * 16 + r * 2; }

  // From what the warps have summed to the values over their scale.
  __device__ static float4 restored(float4 sums, int /* head_size */) { return sums; }

 private:
  // Permuted as a tile's chunks are, for rows of half the length.
  __device__ static uint32_t rope_address(uint32_t stage, uint32_t plane, uint32_t token,
                                          uint32_t chunk) {
    return stage + kAttentionWarps * Layout::kBytes + plane * kRopePlaneBytes + token * kRopeWidth +
           (chunk ^ token / 2 % 4) * kVectorBytes;
  }

  // The four matrices that make up chunks `chunk` and `chunk + 1`.
  template <bool kIsValue>
  __device__ static uint4 load_codes(uint32_t stage, uint32_t plane, int chunk) {
    const uint32_t token = lane_index() % kTileTokens, second = lane_index() / kTileTokens;
    const int rope_chunk = chunk - kWidth / kVectorBytes;
    if (kIsLatent && !kIsValue && rope_chunk >= 0)
      return load_matrices<false>(rope_address(stage, plane, token, rope_chunk + second));
    const uint32_t first = stage + plane * kPlaneBytes +
                           (kIsValue && kIsWide ? Layout::kBytes : 0) +
                           Layout::offset(token, second);
    const int first_chunk = kIsValue && !kIsHalved ? Layout::kChunks : 0;
    return load_matrices<kIsValue>(Layout::moved(first, 0, first_chunk + chunk));
  }

  // From the pairs of tokens 0 to 7 and 8 to 15, in the first chunk and then in the second.
  template <bool kIsValue>
  __device__ static OperandPair arrange(uint2 a, uint2 b, uint2 c, uint2 d) {
    if constexpr (kIsValue) return {{{a.x, a.y, b.x, b.y}, {c.x, c.y, d.x, d.y}}};
    return {{{a.x, b.x, a.y, b.y}, {c.x, d.x, c.y, d.y}}};
  }
};

}  // namespace kvq
