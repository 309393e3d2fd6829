// Copies a range's stages into shared memory, ahead of their use and across the ends of sequences.
//
// A stage is four tiles, and each warp fetches one. A tile is 16 tokens' codes, K and then V. In
// the window, two tiles hold the low and the high bytes of the same 16 tokens. What lies past a
// sequence's end or a head's last channel is filled with zeros, and never read from the cache.
#pragma once

#include "kernels/attention/schedule.cuh"

namespace kvq {

template <int kWidth>
struct TileLayout {
  static constexpr int kChunks = kWidth / kVectorBytes;  // in K or V of a token
  static constexpr int kBytes = kTileTokens * 2 * kWidth;

  // V's chunks follow K's. Permuting them by token spreads a matrix's rows over all banks.
  __device__ static uint32_t offset(uint32_t token, uint32_t chunk) {
    return token * 2 * kWidth + (chunk ^ token % 8) * kVectorBytes;
  }
};

// Copies `count` bytes, which is kBytes or 0, and zeroes the rest.
template <int kBytes>
__device__ void copy_async(uint32_t shared, const char* global, int count) {
  if constexpr (kBytes == kVectorBytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(count)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared), "l"(global),
                 "r"(count)
                 : "memory");
  }
}

// Until at most kPending of this thread's stages are still on their way.
template <int kPending>
__device__ void wait_for_stages() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Lane 2t + s finds the row of token t, in K or V, and hands it to the lanes that copy it.
template <int kWidth>
class StageLoader {
  using Tile = TileLayout<kWidth>;

 public:
  __device__ StageLoader(const AttentionPlan& plan, const Schedule& schedule, const Cursor& start,
                         int head)
      : plan_(plan), schedule_(schedule), cursor_(start), head_(head) {
    const int size = plan.work.kv.sides[lane() / Tile::kChunks % 2].head_size;
    chunk_bytes_ = size - lane() % Tile::kChunks * kVectorBytes;
    look_up();
  }

  // Starts on the next stage. Past the last, it only counts one.
  __device__ void fetch(uint32_t stage_address) {
    if (has_next_) {
      const PagedSequences& kv = plan_.work.kv;
      const char* row = recent_ ? recent_ : codes_at(kv, kv.sides[lane() % 2].cache, place_, head_);
      const uint32_t tile = stage_address + warp() * Tile::kBytes;
      plan_.has_whole_vectors ? copy<kVectorBytes>(tile, row) : copy<kVectorBytes / 2>(tile, row);
      if ((has_next_ = cursor_.advance(schedule_))) look_up();
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int warp() { return threadIdx.x / kWarpSize; }

  // One stage ahead, so that no copy waits for the block table.
  __device__ void look_up() {
    const Stage stage = cursor_.positions();
    const int position =
        stage.start + (stage.is_recent ? warp() / 2 : warp()) * kTileTokens + lane() / 2;
    place_ = {UINT32_MAX, 0};
    recent_ = nullptr;
    if (position >= stage.end) return;
    if (stage.is_recent) {
      recent_ = plan_.work.recent.plane(cursor_.sequence.recent_row, head_, position, warp() % 2,
                                        lane() % 2);
    } else {
      place_ = place_of(plan_.work.kv, plan_.first_sequence + cursor_.index, position);
    }
  }

  template <int kPiece>
  __device__ void copy(uint32_t tile, const char* own_row) const {
    constexpr int kUnroll = kPiece == kVectorBytes ? Tile::kChunks : 1;
#pragma unroll kUnroll
    for (int round = 0; round < Tile::kChunks; ++round) {
      const uint32_t chunk = round * kWarpSize + lane();
      const auto* row =
          reinterpret_cast<const char*>(__shfl_sync(~0u, uint64_t(own_row), chunk / Tile::kChunks));
      const uint32_t to =
          tile + Tile::offset(chunk / (2 * Tile::kChunks), chunk % (2 * Tile::kChunks));
      const char* from = row + lane() % Tile::kChunks * kVectorBytes;
#pragma unroll
      for (int at = 0; at < kVectorBytes; at += kPiece) {
        copy_async<kPiece>(to + at, from + at, row && at < chunk_bytes_ ? kPiece : 0);
      }
    }
  }

  const AttentionPlan& plan_;
  const Schedule& schedule_;
  Cursor cursor_;
  const int head_;
  int chunk_bytes_;  // from this lane's chunk to the end of the head
  bool has_next_ = true;
  TokenPlace place_;
  const char* recent_;
};

}  // namespace kvq
