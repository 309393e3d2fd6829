// Hopper's products, which the four warps of a block run together and in the background.
//
// Each warp gives 16 rows of the tall operand from its registers, and gets those rows of the sums.
// Both lie in its lanes as in common/tensor_core.cuh. The narrow operand is in shared memory.
#pragma once

#include "common/tensor_core.cuh"

namespace kvq {

// 16 x 8 of a narrow operand: two matrices, whose rows are its columns. A lane's words are those
// that it would give to a warp's product.
struct alignas(128) NarrowOperand {
  uint32_t words[2][kWarpSize];

  __device__ void store(int lane, uint2 operand) {
    words[0][lane] = operand.x;
    words[1][lane] = operand.y;
  }

  // From the upper and the lower matrix of a result.
  __device__ void store_transposed(uint32_t upper, uint32_t lower) {
    const uint32_t row = shared_address(this) + threadIdx.x % 16 * kVectorBytes;
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row),
                 "r"(upper), "r"(lower)
                 : "memory");
  }
};

// After a thread's stores to an operand, and before the barrier that precedes its products.
__device__ inline void publish_operands() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The compiler does not know when a product uses its registers. These keep its own use in place.
__device__ inline void pin(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w));
}

#define KVQ_SUMS(i) \
  "+f"(d[i].values[0][0]), "+f"(d[i].values[0][1]), "+f"(d[i].values[1][0]), "+f"(d[i].values[1][1])

__device__ inline void pin(Accumulator& sums) {
  Accumulator* d = &sums;
  asm volatile("" : KVQ_SUMS(0));
}

template <typename T, int kCount>
__device__ void pin(T (&array)[kCount]) {
#pragma unroll
  for (T& one : array) pin(one);
}

#define KVQ_WGMMA(adds_index, text, ...)                                \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %" #adds_index      \
               ", 0;"                                                   \
               "wgmma.mma_async.sync.aligned." text ", adds, 1, 1, 0;}" \
               : __VA_ARGS__                                            \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int(adds)))

// Starts d += a[64 x 16] * b[16 x 8 kSets]. Unless it `adds`, it overwrites.
template <int kSets>
__device__ void start_product(Accumulator (&d)[kSets], uint4 a, uint64_t b, bool adds = true) {
  if constexpr (kSets == 1) {
    KVQ_WGMMA(9, "m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8", KVQ_SUMS(0));
  } else if constexpr (kSets == 2) {
    KVQ_WGMMA(13,
              "m64n16k16.f32.f16.f16 "
              "{%0, %1, %2, %3, %4, %5, %6, %7}, "
              "{%8, %9, %10, %11}, %12",
              KVQ_SUMS(0), KVQ_SUMS(1));
  } else if constexpr (kSets == 4) {
    KVQ_WGMMA(21,
              "m64n32k16.f32.f16.f16 "
              "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
              "{%16, %17, %18, %19}, %20",
              KVQ_SUMS(0), KVQ_SUMS(1), KVQ_SUMS(2), KVQ_SUMS(3));
  } else {
    KVQ_WGMMA(37,
              "m64n64k16.f32.f16.f16 "
              "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
              "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
              "{%32, %33, %34, %35}, %36",
              KVQ_SUMS(0), KVQ_SUMS(1), KVQ_SUMS(2), KVQ_SUMS(3), KVQ_SUMS(4), KVQ_SUMS(5),
              KVQ_SUMS(6), KVQ_SUMS(7));
  }
}

#undef KVQ_WGMMA
#undef KVQ_SUMS

// The products of tall operands with rows of kSets narrow ones.
template <int kSets>
class BlockProducts {
 public:
  __device__ explicit BlockProducts(const NarrowOperand* first)
      : address_((shared_address(first) & 0x3ffff) >> 4) {}

  // Starts the products of `body` as one group, and waits for the group before it.
  template <typename Tall, typename Body>
  __device__ void start_group(Tall& tall, Body body) const {
    pin(tall);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    body();
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
  }

  __device__ void add(Accumulator (&sums)[kSets], uint4 tall, int row, bool adds = true) const {
    // The operands' address, the step to their second matrix, and that to the next.
    const uint32_t low = address_ + row * kSets * kStep + (kStep / 2 << 16);
    start_product(sums, tall, uint64_t{kStep} << 32 | low, adds);
  }

  template <typename Sums>
  __device__ void wait(Sums& sums) const {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
  }

 private:
  static constexpr uint32_t kStep = sizeof(NarrowOperand) >> 4;
  uint32_t address_;
};

// The same by each warp alone, from kRows rows in its registers. That is the faster way for one or
// two sets: a wgmma takes at least 13 cycles, and a warp's own product 7.
template <int kSets, int kRows>
class WarpProducts {
 public:
  __device__ explicit WarpProducts(const NarrowOperand* first) {
#pragma unroll
    for (int at = 0; at < kRows * kSets; at += 2) {
      const uint4 two =
          load_matrices<false>(shared_address(first + at) + lane_index() * kVectorBytes);
      narrow_[at] = {two.x, two.y};
      narrow_[at + 1] = {two.z, two.w};
    }
  }

  template <typename Tall, typename Body>
  __device__ void start_group(Tall&, Body body) const {
    body();
  }

  __device__ void add(Accumulator (&sums)[kSets], uint4 tall, int row, bool adds = true) const {
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      if (!adds) sums[set] = {};
      add_product(sums[set], tall, narrow_[row * kSets + set]);
    }
  }

  template <typename Sums>
  __device__ void wait(Sums&) const {}

 private:
  uint2 narrow_[kRows * kSets];
};

// Calls `multiply` with each group of codes, which are loaded kAhead groups sooner. The compiler
// moves no load past a product, so each would otherwise be waited for.
template <int kLoads, int kGroup, int kAhead, typename Load, typename Multiply>
__device__ void for_each_group(Load load, Multiply multiply) {
  decltype(load(0)) codes[kLoads];
#pragma unroll
  for (int at = 0; at < kLoads + kAhead * kGroup; ++at) {
    if (at < kLoads) codes[at] = load(at);
    const int first = at + 1 - (kAhead + 1) * kGroup;
    if (first >= 0 && first % kGroup == 0) multiply(first, codes + first);
  }
}

}  // namespace kvq
