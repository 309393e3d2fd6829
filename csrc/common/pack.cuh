// A few neighbouring elements that one thread moves with the widest possible accesses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "common/types.h"

namespace kvq {

// How many elements fill one vector access.
template <typename T>
constexpr int kVectorWidth = kVectorBytes / sizeof(T);

template <int kBytes>
using WordOf = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<
        kBytes == 2, uint16_t,
        std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>>>;

// Held as machine words, so that the compiler never splits an access into elements.
template <typename T, int kWidth>
struct Pack {
  using Word = WordOf<sizeof(T) * kWidth>;
  static constexpr int kWords = sizeof(T) * kWidth / sizeof(Word);
  Word words[kWords];

  template <typename As = T>
  __device__ As get(int index) const {
    As value;
    memcpy(&value, reinterpret_cast<const char*>(words) + index * sizeof(As), sizeof(As));
    return value;
  }

  __device__ float as_float(int index) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16> && kWidth > 1) {
      // One instruction each; the library's conversion takes two for the upper half.
      const auto pair = get<uint32_t>(index / 2);
      return __uint_as_float(index % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      return static_cast<float>(get(index));
    }
  }

  template <typename As>
  __device__ void set(int index, As value) {
    memcpy(reinterpret_cast<char*>(words) + index * sizeof(As), &value, sizeof(As));
  }
};

__device__ inline uint32_t bits_of(__half2 pair) { return reinterpret_cast<uint32_t&>(pair); }

__device__ inline __half2 pair_of(uint32_t bits) { return reinterpret_cast<__half2&>(bits); }

__device__ inline __half2 saturated_pair(float first, float second) {
  uint32_t bits;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return pair_of(bits);
}

// Whether the kernel will read these bytes again. kOnce leaves L2 to the data that it will.
enum class Reuse { kOnce, kAgain };

template <int kWidth, Reuse kReuse = Reuse::kAgain, typename T>
__device__ Pack<T, kWidth> load_pack(const T* address) {
  Pack<T, kWidth> pack;
  const auto* words = reinterpret_cast<const typename Pack<T, kWidth>::Word*>(address);
#pragma unroll
  for (int i = 0; i < pack.kWords; ++i) {
    pack.words[i] = kReuse == Reuse::kOnce ? __ldcs(words + i) : __ldg(words + i);
  }
  return pack;
}

template <typename T, int kWidth>
__device__ void store_pack(T* address, const Pack<T, kWidth>& pack) {
  auto* words = reinterpret_cast<typename Pack<T, kWidth>::Word*>(address);
#pragma unroll
  for (int i = 0; i < pack.kWords; ++i) words[i] = pack.words[i];
}

template <int kWidth, typename T>
__host__ __device__ bool is_pack_aligned(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(Pack<T, kWidth>) == 0;
}

}  // namespace kvq
