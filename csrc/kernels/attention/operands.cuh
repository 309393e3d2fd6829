// Turns a tile's bytes into the tensor cores' fp16 operands.
//
// A lane gets four neighbouring bytes at once, where the instruction expects two pairs that lie
// apart. That only permutes the channels, and Q and the output follow the same order.
#pragma once

#include "common/tensor_core.cuh"
#include "kernels/attention/loader.cuh"

namespace kvq {

// Two 16 x 16 operands: of K, tokens by channels; of V, channels by tokens.
struct OperandPair {
  uint4 operands[2];
};

// Where this lane's row lies, of the four matrices that make up chunks `chunk` and `chunk + 1`.
template <int kWidth>
__device__ uint32_t matrix_row(uint32_t tile, int chunk) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  return tile + TileLayout<kWidth>::offset(lane % kTileTokens, chunk + lane / kTileTokens);
}

// From the pairs of tokens 0 to 7 and 8 to 15, in the first chunk and then in the second.
template <bool kIsValue>
__device__ OperandPair arrange(uint2 a, uint2 b, uint2 c, uint2 d) {
  if constexpr (kIsValue) return {{{a.x, a.y, b.x, b.y}, {c.x, c.y, d.x, d.y}}};
  return {{{a.x, b.x, a.y, b.y}, {c.x, d.x, c.y, d.y}}};
}

// Transposed, a word holds two channels of one token and then of the next. V needs them by channel.
template <int kWidth, typename Codec>
struct CachedTile {
  uint32_t address;

  template <bool kIsValue>
  __device__ OperandPair load(int chunk) const {
    const uint4 codes = load_matrices<kIsValue>(matrix_row<kWidth>(address, chunk));
    const auto widen = [](uint32_t word) {
      return Codec::widen(kIsValue ? __byte_perm(word, 0, 0x3120) : word);
    };
    return arrange<kIsValue>(widen(codes.x), widen(codes.y), widen(codes.z), widen(codes.w));
  }
};

template <int kWidth>
struct RecentTile {
  uint32_t address;

  template <bool kIsValue>
  __device__ OperandPair load(int chunk) const {
    const uint32_t row = matrix_row<kWidth>(address, chunk);
    const uint4 low = load_matrices<kIsValue>(row);
    const uint4 high = load_matrices<kIsValue>(row + TileLayout<kWidth>::kBytes);
    const auto join = [](uint32_t lows, uint32_t highs) {
      return uint2{__byte_perm(lows, highs, kIsValue ? 0x6240 : 0x5140),
                   __byte_perm(lows, highs, kIsValue ? 0x7351 : 0x7362)};
    };
    return arrange<kIsValue>(join(low.x, high.x), join(low.y, high.y), join(low.z, high.z),
                             join(low.w, high.w));
  }
};

}  // namespace kvq
