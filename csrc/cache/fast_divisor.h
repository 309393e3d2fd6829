// Division by a number that the host knows, as a multiplication.
#pragma once

#include <type_traits>

#include "common/types.h"

namespace kvq {

// Exact for any dividend that is not negative. Index is int32_t or int64_t.
//
// With b bits in a word and 2^s >= d, n / d is n * ceil(2^(b - 1 + s) / d) >> (b - 1 + s).
template <typename Index = int32_t>
class FastDivisor {
  using Word = std::make_unsigned_t<Index>;
  static constexpr int kBits = 8 * sizeof(Word);

 public:
  FastDivisor() = default;

  explicit FastDivisor(Index divisor) : divisor_(divisor) {
    shift_ = divisor > 1 ? 64 - __builtin_clzll(divisor - 1) : 0;
    multiplier_ = ((__uint128_t{1} << (kBits - 1 + shift_)) - 1) / divisor + 1;
  }

  __host__ __device__ Index divisor() const { return divisor_; }

  __host__ __device__ Index divide(Index n) const {
#ifdef __CUDA_ARCH__
    if constexpr (kBits == 32) {
      return __umulhi(2 * Word(n), multiplier_) >> shift_;
    } else {
      return __umul64hi(2 * Word(n), multiplier_) >> shift_;
    }
#else
    return __uint128_t{2 * Word(n)} * multiplier_ >> kBits >> shift_;
#endif
  }

  __host__ __device__ Index remainder(Index n) const { return n - divide(n) * divisor_; }

 private:
  Word multiplier_;
  int shift_;
  Index divisor_;
};

}  // namespace kvq
