// The dimensions of a launch. Each kernel family chooses them in a heuristics header, which has no
// device code, so that tests/launch can run it without a GPU.
#pragma once

#include <algorithm>

#include "common/device.h"
#include "common/types.h"

namespace kvq {

constexpr int kMaxGridY = 65535, kMaxBlockZ = 64;

// The least power of two that is at least `count`.
constexpr int power_of_two_above(int count) {
  return count <= 1 ? 1 : 2 * power_of_two_above((count + 1) / 2);
}

// Which blocks must be resident together, so that they can wait for each other.
enum class Residency { kBlock, kCluster, kGrid };

struct LaunchConfig {
  dim3 grid;
  dim3 block;
  Residency residency = Residency::kBlock;
  size_t shared_bytes = 0;
  // The most that any launch of this kernel takes. All host threads share that limit.
  int most_shared_bytes = 0;
  // Programmatic dependent launch: it may start before the previous kernel ends, and waits for that
  // itself. It pays only after a kernel that expects it; between ordinary ones it adds 0.2 µs.
  bool starts_early = false;
};

// Covers a matrix with blocks of at most `max_lanes` packs by as many rows as `threads` allows.
// blockIdx.x is the tile of columns, so blocks run in memory order and no kernel divides.
inline LaunchConfig cover(int64_t rows, int64_t packs, int threads, int max_lanes,
                          int rows_per_thread) {
  const int64_t tiles = ceil_div(packs, max_lanes);
  const int lanes = tiles == 1 ? packs : ceil_div(packs, tiles * 32) * 32;
  const int height = std::min<int64_t>(threads / lanes, ceil_div(rows, rows_per_thread));
  const int64_t bands = ceil_div(rows, height * rows_per_thread);
  const int64_t layers = ceil_div(bands, kMaxGridY);
  return {dim3(tiles, ceil_div(bands, layers), layers), dim3(lanes, height)};
}

}  // namespace kvq
