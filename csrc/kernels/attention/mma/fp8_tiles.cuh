// How an FP8 cache's bytes reach a stage, and from there the tensor cores.
//
// A pair of rows is one token's K and V. Where a head is wider than a tile, a pair is its two
// halves, and V has a tile of its own after K's. In the window, the low bytes of 16 tokens are
// followed by their high bytes.
//
// A lane gets four neighbouring bytes at once, where the instruction expects two pairs that lie
// apart. That only permutes the channels, and Q and the output follow the same order.
#pragma once

#include "common/tensor_core.cuh"
#include "kernels/attention/common/partial.cuh"
#include "kernels/attention/mma/loader.cuh"

namespace kvq {

template <int kHeadWidth, typename Fp8Codec>
struct Fp8Tiles {
  using Codec = Fp8Codec;
  using Layout = TileLayout<tile_width(kHeadWidth)>;
  static constexpr int kWidth = kHeadWidth, kStageBits = stage_bits(kWidth, Codec::kValuesPerByte);
  static constexpr bool kIsWide = kWidth > tile_width(kWidth);
  static constexpr int kPlaneBytes = Layout::kBytes
                                     << kIsWide;  // a byte of each of 16 tokens' values
  static constexpr float kKeyFactor = 1.0f;       // what the products lack
  // Weights are scaled to the top of fp16's range, so that a long tail of small ones survives.
  static constexpr float kWeightExponent = 14.0f;

  // The rows that a lane of the loader copies.
  class Source {
    using Lane = LoaderLane<tile_width(kWidth)>;

   public:
    __device__ Source(const AttentionPlan& plan, int head)
        : plan_(plan),
          head_(head),
          cache_(plan.work.kv.sides[side()].cache),
          bytes_left_(plan.work.kv.sides[side()].head_size - chunk_start()) {}

    __device__ void look_up(const Cursor& cursor) {
      const Stage stage = cursor.positions(kStageBits);
      const uint32_t plane = Lane::warp() >> kIsWide;
      const int position =
          stage.start + (stage.is_recent ? plane / 2 : plane) * kTileTokens + Lane::token();
      place_ = {UINT32_MAX, 0};
      recent_ = nullptr;
      if (position >= stage.end) return;
      if (stage.is_recent) {
        recent_ =
            plan_.work.recent.plane(cursor.sequence.recent_row, head_, position, plane % 2, side());
      } else {
        place_ = place_of(plan_.work.kv, plan_.first_sequence + cursor.index, position);
      }
    }

    // Null where there is none.
    __device__ const char* row() const {
      return recent_ ? recent_ : codes_at(plan_.work.kv, cache_, place_, head_);
    }

    __device__ uint32_t chunk_start() const {
      return (kIsWide * Lane::row_of_pair() * Layout::kChunks + Lane::chunk()) * kVectorBytes;
    }
    __device__ int bytes_left() const { return bytes_left_; }  // to the end of the head

   private:
    __device__ static uint32_t side() { return kIsWide ? Lane::warp() % 2 : Lane::row_of_pair(); }

    const AttentionPlan& plan_;
    const int head_;
    const PagedCache<int64_t> cache_;  // of this lane's side
    const int bytes_left_;
    TokenPlace place_;
    const char* recent_;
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
    uint32_t address;

    __device__ Cached(uint32_t stage, int tile) : address(stage + tile * kPlaneBytes) {}
    __device__ VectorScales vector_scales(int) const { return {}; }

    // 32 channels, from 16 times `chunk` on.
    template <bool kIsValue>
    __device__ Operands<kTiles> load(int chunk) const {
      const uint4 codes = load_matrices<kIsValue>(matrix_row<kIsValue>(address, chunk));
      const auto widen = [](uint32_t word) {
        return Codec::widen(kIsValue ? __byte_perm(word, 0, 0x3120) : word);
      };
      return {arrange<kIsValue>(widen(codes.x), widen(codes.y), widen(codes.z), widen(codes.w))};
    }
  };

  struct Recent {
    static constexpr int kTiles = 1;
    uint32_t address;

    __device__ Recent(uint32_t stage, int tile) : address(stage + 2 * tile * kPlaneBytes) {}
    __device__ VectorScales vector_scales(int) const { return {}; }

    template <bool kIsValue>
    __device__ Operands<kTiles> load(int chunk) const {
      const uint32_t row = matrix_row<kIsValue>(address, chunk);
      const uint4 low = load_matrices<kIsValue>(row);
      const uint4 high = load_matrices<kIsValue>(row + kPlaneBytes);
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
  __device__ static void restore(Partial&, int /* head_size */) {}

 private:
  // Where this lane's row lies, of the four matrices that make up chunks `chunk` and `chunk + 1`.
  template <bool kIsValue>
  __device__ static uint32_t matrix_row(uint32_t tile, int chunk) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    const int first_chunk = kIsValue && !kIsWide ? Layout::kChunks : 0;
    return tile + (kIsValue && kIsWide ? Layout::kBytes : 0) +
           Layout::offset(lane % kTileTokens, first_chunk + chunk + lane / kTileTokens);
  }

  // From the pairs of tokens 0 to 7 and 8 to 15, in the first chunk and then in the second.
  template <bool kIsValue>
  __device__ static OperandPair arrange(uint2 a, uint2 b, uint2 c, uint2 d) {
    if constexpr (kIsValue) return {{{a.x, a.y, b.x, b.y}, {c.x, c.y, d.x, d.y}}};
    return {{{a.x, b.x, a.y, b.y}, {c.x, d.x, c.y, d.y}}};
  }
};

}  // namespace kvq
