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

// Copies kBytes, or writes as many zeros. The cache is read once a step, so it should leave L2
// first.
template <int kBytes>
__device__ void copy_async(uint32_t shared, const char* global, bool exists) {
  const int count = exists ? kBytes : 0;
  if constexpr (kBytes == kVectorBytes) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared),
                 "l"(global), "r"(count), "l"(policy)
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

// A group of neighbouring lanes copies one row, K or V of a token, in each round. The group's lane
// i finds the row of round i, and hands it to the others.
template <int kWidth>
class StageLoader {
  using Tile = TileLayout<kWidth>;
  static constexpr int kRounds = Tile::kChunks, kTokensPerRound = kTileTokens / kRounds;

 public:
  __device__ StageLoader(const AttentionPlan& plan, const Schedule& schedule, const Cursor& start,
                         int head)
      : plan_(plan),
        schedule_(schedule),
        cursor_(start),
        head_(head),
        cache_(plan.work.kv.sides[side()].cache),
        chunk_bytes_(plan.work.kv.sides[side()].head_size - chunk() * kVectorBytes) {
    look_up();
  }

  // Starts on the next stage. Past the last, it only counts one.
  __device__ void fetch(uint32_t stage_address) {
    if (has_next_) {
      const char* row = recent_ ? recent_ : codes_at(plan_.work.kv, cache_, place_, head_);
      const uint32_t tile = stage_address + warp() * Tile::kBytes;
      plan_.has_whole_vectors ? copy<kVectorBytes>(tile, row) : copy<kVectorBytes / 2>(tile, row);
      if ((has_next_ = cursor_.advance(schedule_))) look_up();
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

 private:
  __device__ static uint32_t warp() { return threadIdx.x / kWarpSize; }
  __device__ static uint32_t chunk() { return threadIdx.x % Tile::kChunks; }
  __device__ static uint32_t side() { return threadIdx.x / Tile::kChunks % 2; }
  __device__ static uint32_t token_in_round() {
    return threadIdx.x / (2 * Tile::kChunks) % kTokensPerRound;
  }

  // One stage ahead, so that no copy waits for the block table.
  __device__ void look_up() {
    const Stage stage = cursor_.positions();
    const int token = chunk() * kTokensPerRound + token_in_round();
    const int position =
        stage.start + (stage.is_recent ? warp() / 2 : warp()) * kTileTokens + token;
    place_ = {UINT32_MAX, 0};
    recent_ = nullptr;
    if (position >= stage.end) return;
    if (stage.is_recent) {
      recent_ =
          plan_.work.recent.plane(cursor_.sequence.recent_row, head_, position, warp() % 2, side());
    } else {
      place_ = place_of(plan_.work.kv, plan_.first_sequence + cursor_.index, position);
    }
  }

  template <int kPiece>
  __device__ void copy(uint32_t tile, const char* found_row) const {
    constexpr int kUnroll = kPiece == kVectorBytes ? kRounds : 1;
    const uint32_t rounds_with_rows =
        __ballot_sync(~0u, found_row != nullptr) >> (threadIdx.x % kWarpSize - chunk());
    const uint32_t first = Tile::offset(token_in_round(), side() * Tile::kChunks + chunk());
#pragma unroll kUnroll
    for (int round = 0; round < kRounds; ++round) {
      const auto* row = reinterpret_cast<const char*>(
          __shfl_sync(~0u, uint64_t(found_row), round, Tile::kChunks));
      // The round's share of the token's number has no bit in common with this lane's.
      const uint32_t to = tile + (first ^ Tile::offset(round * kTokensPerRound % 8, 0)) +
                          round * kTokensPerRound / 8 * Tile::offset(8, 0);
#pragma unroll
      for (int at = 0; at < kVectorBytes; at += kPiece) {
        const bool exists = (at < chunk_bytes_ ? rounds_with_rows : 0) >> round & 1;
        copy_async<kPiece>(to + at, row + chunk() * kVectorBytes + at, exists);
      }
    }
  }

  const AttentionPlan& plan_;
  const Schedule& schedule_;
  Cursor cursor_;
  const int head_;
  const PagedCache<int64_t> cache_;  // of this lane's side
  const int chunk_bytes_;            // from this lane's chunk to the end of the head
  bool has_next_ = true;
  TokenPlace place_;
  const char* recent_;
};

}  // namespace kvq
