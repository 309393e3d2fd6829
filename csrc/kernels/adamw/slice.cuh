// One thread's share of a group of 128 elements.
//
// kFast: groups are complete and aligned, and a warp takes four at once. Sixteen elements a thread
// make a group's reductions and scale arithmetic cheap. Otherwise a warp takes one group of any
// length and alignment.
#pragma once

#include "common/reduce.cuh"
#include "kernels/adamw/adamw.h"
#include "kernels/adamw/moments.cuh"

namespace kvq {

template <bool kFast>
constexpr int kLanesPerGroup = kFast ? 8 : kWarpSize;

// The lanes take packs of kWidth in turn, so that each access of a group fills whole sectors.
template <typename T, int kWidth, bool kFast>
struct Slice {
  using Word = typename Pack<T, kWidth>::Word;
  static constexpr int kSize = kAdamWGroupSize / kLanesPerGroup<kFast>;
  Pack<T, kWidth> packs[kSize / kWidth];

  // How far element `i` of the slice lies from its first.
  __device__ static constexpr int offset_of(int i) {
    return i / kWidth * kWidth * kLanesPerGroup<kFast> + i % kWidth;
  }

  // `left` elements of the tensor follow `first`. Those past them read as 0.
  __device__ Slice(const T* first, int64_t left) {
#pragma unroll
    for (int i = 0; i < kSize; i += kFast ? kWidth : 1) {
      if constexpr (kFast) {
        // Not load_pack: this memory is also written, and a streaming hint costs up to 7%.
        packs[i / kWidth].words[0] = *reinterpret_cast<const Word*>(first + offset_of(i));
      } else {
        set(i, offset_of(i) < left ? first[offset_of(i)] : T{});
      }
    }
  }

  __device__ void store(T* first, int64_t left) const {
#pragma unroll
    for (int i = 0; i < kSize; i += kFast ? kWidth : 1) {
      if constexpr (kFast) {
        store_pack(first + offset_of(i), packs[i / kWidth]);
      } else if (offset_of(i) < left) {
        first[offset_of(i)] = packs[i / kWidth].get(i % kWidth);
      }
    }
  }

  __device__ float as_float(int i) const { return packs[i / kWidth].as_float(i % kWidth); }
  __device__ void set(int i, T value) { packs[i / kWidth].set(i % kWidth, value); }

  // Elements `i` to `i + 3` of a slice of bytes.
  __device__ uint32_t word(int i) const {
    return packs[i / kWidth].template get<uint32_t>(i % kWidth / 4);
  }
  __device__ void set_word(int i, uint32_t word) { packs[i / kWidth].set(i % kWidth / 4, word); }
};

// The range of one slice. NaN is passed over.
template <int kSize>
__device__ Range range_of(const float (&x)[kSize]) {
  float high = 0.0f;
  uint32_t below = ~0u;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    high = fmaxf(high, fabsf(x[i]));
    // Doubling drops the sign, and the subtraction wraps 0 round to the top.
    below = min(below, __float_as_uint(x[i]) * 2 - 1);
  }
  return {__float_as_uint(high), (below + 1) / 2};
}

// The range of a group, from those of its slices.
template <bool kFast>
__device__ Range across_group(Range range) {
  uint32_t high = range.high, below = range.low - 1;
#pragma unroll
  for (int distance = 1; distance < kLanesPerGroup<kFast>; distance *= 2) {
    high = max(high, __shfl_xor_sync(~0u, high, distance));
    below = min(below, __shfl_xor_sync(~0u, below, distance));
  }
  return {high, below + 1};
}

}  // namespace kvq
