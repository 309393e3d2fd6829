// Each request's last tokens, unrounded. kvq_plugin/ops/attention/window.py describes the layout.
#pragma once

#include "cache/fast_divisor.h"

namespace kvq {

// Positions from `start` on are in this row of the ring. A row of -1 has no window.
struct alignas(8) RecentSpan {
  int32_t row, start;
};

// [rows, heads, tokens, low or high byte, K or V, width], of fp16 values over the cache's scale.
// With its bytes in two planes, a token reaches the tensor cores by the same moves as FP8 codes.
struct RecentRing {
  char* data;  // null for no window
  int rows, heads, tokens, width;
  FastDivisor<> by_tokens;

  __host__ __device__ char* plane(int row, int head, uint32_t position, int byte, int side) const {
    const uint32_t entry = by_tokens.remainder(position);
    return data + (((int64_t{row} * heads + head) * tokens + entry) * 4 + byte * 2 + side) * width;
  }
};

}  // namespace kvq
