// Each request's last tokens. kvq_plugin/ops/attention/window.py describes the layout.
#pragma once

#include "cache/fast_divisor.h"

namespace kvq {

// Positions from `start` on are in this row of the ring. A row of -1 has no window.
struct alignas(8) RecentSpan {
  int32_t row, start;
};

// [rows, heads, tokens, low or high part, K or V, width], of values over the cache's scale, at
// twice the cache's bits. In two planes, a token reaches the tensor cores by the same moves as its
// codes. A latent's row has no V, and fills the places of both sides.
struct RecentRing {
  char* data;           // null for no window
  char* vector_scales;  // if the format has them: fp16 [rows, heads, tokens, K or V]
  int rows, heads, tokens, width;
  FastDivisor<> by_tokens;

  __host__ __device__ int64_t entry(int row, int head, uint32_t position) const {
    return (int64_t{row} * heads + head) * tokens + by_tokens.remainder(position);
  }

  __host__ __device__ char* plane(int row, int head, uint32_t position, int part, int side) const {
    return data + (entry(row, head, position) * 4 + part * 2 + side) * width;
  }
};

}  // namespace kvq
