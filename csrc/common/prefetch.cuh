// Brings global memory as far as L2, ahead of its use.
#pragma once

namespace kvq {

constexpr int kCacheLineBytes = 128;

__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace kvq
