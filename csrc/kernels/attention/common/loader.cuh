// Copies a range's stages into shared memory, ahead of their use and across the ends of sequences.
//
// A stage is four tiles, and each warp fetches one. A tile is 16 pairs of rows, whose meaning the
// format's `Source` gives. What lies past a sequence's end or a head's last channel is filled with
// zeros, and never read from the cache.
#pragma once

#include "common/prefetch.cuh"
#include "kernels/attention/common/schedule.cuh"

namespace kvq {

template <int kWidth>
struct TileLayout {
  static constexpr int kChunks = kWidth / kVectorBytes;  // in a row
  static constexpr int kBytes = kTileTokens * 2 * kWidth;

  // A pair's second row follows its first. Permuting the chunks by token spreads a matrix's rows
  // over all banks.
  __device__ static uint32_t offset(uint32_t token, uint32_t chunk) {
    return token * 2 * kWidth + (chunk ^ token % 8) * kVectorBytes;
  }

  // From an address in a tile, so many tokens and chunks on. Neither count may have a bit in common
  // with the one that the address has already.
  __device__ static uint32_t moved(uint32_t address, uint32_t tokens, uint32_t chunks) {
    return (address ^ (tokens ^ chunks) % 8 * kVectorBytes) + tokens * 2 * kWidth +
           chunks / 8 * 8 * kVectorBytes;
  }
};

// Two 16 x 16 operands: of K, tokens by channels; of V, channels by tokens.
struct OperandPair {
  uint4 operands[2];
};

// A warp can attend to several tiles at once. They lie kTileGap positions apart.
constexpr int kTileGap = kAttentionWarps * kTileTokens;

template <int kTiles>
struct Operands {
  OperandPair of_tile[kTiles];
};

// Copies kBytes, or writes as many zeros. The cache is read once a step, so it should leave L2
// first.
template <int kBytes>
__device__ void copy_async(uint32_t shared, const char* global, bool exists) {
  const int count = exists ? kBytes : 0;
  if constexpr (kBytes == kVectorBytes) {
    constexpr uint64_t kEvictFirst = 0x12f0000000000000;  // what createpolicy makes, at some cost
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared),
                 "l"(global), "r"(count), "l"(kEvictFirst)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared), "l"(global),
                 "r"(count), "n"(kBytes)
                 : "memory");
  }
}

// For this thread's share of the oldest stage, in a pipeline of two or three.
__device__ inline void wait_for_stage(int depth) {
  if (depth == 2) asm volatile("cp.async.wait_group 0;" ::: "memory");
  asm volatile("cp.async.wait_group 1;" ::: "memory");
}

// A group of neighbouring lanes copies one row in each round. The group's lane i finds the row of
// round i, and hands it to the others.
template <int kWidth>
struct LoaderLane {
  static constexpr int kRounds = TileLayout<kWidth>::kChunks;
  static constexpr int kTokensPerRound = kTileTokens / kRounds;

  __device__ static uint32_t warp() { return threadIdx.x / kWarpSize; }
  __device__ static uint32_t chunk() { return threadIdx.x % kRounds; }
  __device__ static uint32_t row_of_pair() { return threadIdx.x / kRounds % 2; }
  __device__ static uint32_t token_in_round() {
    return threadIdx.x / (2 * kRounds) % kTokensPerRound;
  }
  // In its tile, of the row that this lane finds.
  __device__ static uint32_t token() { return chunk() * kTokensPerRound + token_in_round(); }
};

// Keeps a lane's constant in a register. The compiler would work it out again for every stage.
__device__ inline uint32_t held(uint32_t x) { return __shfl_sync(~0u, x, threadIdx.x % kWarpSize); }

// One head's rows in a paged cache.
class PagedRows {
 public:
  __device__ PagedRows(const PagedSequences& kv, const PagedCache<int64_t>& cache, uint32_t head)
      : first_(cache.data + head * cache.head_stride),
        slot_stride_(cache.slot_stride),
        page_stride_(cache.page_gap + cache.slot_stride * kv.page_size.divisor()) {}

  __device__ const char* operator[](TokenPlace place) const {
    return first_ + place.page * page_stride_ + place.within * slot_stride_;
  }
  __device__ int64_t slot_stride() const { return slot_stride_; }

 private:
  const char* first_;
  int64_t slot_stride_, page_stride_;
};

template <typename Tiles>
class StageLoader : LoaderLane<Tiles::kStage.tile_width> {
  using Tile = TileLayout<Tiles::kStage.tile_width>;
  using Lane = LoaderLane<Tiles::kStage.tile_width>;
  using Lane::kRounds, Lane::kTokensPerRound, Lane::chunk;

 public:
  __device__ StageLoader(const AttentionPlan& plan, const Schedule& schedule,
                         const Cursor<Tiles::kStage.bits>& first, int head)
      : plan_(plan), schedule_(schedule), cursor_(first), source_(plan, head) {
    look_up();
  }

  // Brings the first stage as far as L2, where it may still be written to.
  __device__ void prefetch() const {
    if (const char* found = row()) prefetch_line(found);
  }

  // Starts on the next stage. Past the last, it only counts one.
  __device__ void fetch(uint32_t stage_address) {
    if (cursor_.has_stage()) {
      constexpr int kPackBytes = 8 / Tiles::Codec::kValuesPerByte;
      const uint32_t target = stage_address + target_;
      const bool is_recent = cursor_.stage.is_recent;
      const bool is_in_first_page =
          (place_.page < plan_.work.kv.page_count) & (place_.within >= token_ % kTileTokens);
      if (__all_sync(~0u, plan_.fills_tiles & !is_recent & is_in_first_page)) {
        copy_from_one_page(target);
      } else {
        const char* found = row();
        plan_.has_whole_vectors ? copy<kVectorBytes>(target, found)
                                : copy<kPackBytes>(target, found);
      }
      if constexpr (Tiles::kStage.extra_bytes > 0)
        source_.fetch_extras(stage_address, place_, is_recent, exists());
      cursor_.advance();
      look_up();
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

 private:
  // One stage ahead, so that no copy waits for the block table.
  __device__ void look_up() {
    while (!cursor_.has_stage() && schedule_.goes_past(cursor_.index))
      cursor_ = {schedule_, schedule_.after(cursor_.index)};
    const Stage& stage = cursor_.stage;
    place_ = {UINT32_MAX, 0};
    if (stage.is_recent) {
      const int token = source_.tile(true) * kTileTokens + token_ % kTileTokens;
      if (token < stage.left) place_ = {uint32_t(cursor_.sequence.recent_row), stage.start + token};
    } else if (int(token_) < stage.left) {
      place_ = place_of(plan_.work.kv, plan_.first_sequence + cursor_.index, stage.start + token_);
    }
  }

  __device__ bool exists() const {
    return place_.page < (cursor_.stage.is_recent ? UINT32_MAX : plan_.work.kv.page_count);
  }

  __device__ const char* row() const {
    if (!exists()) return nullptr;
    return cursor_.stage.is_recent ? source_.recent_row(place_) : source_.rows[place_];
  }

  // A lane's rows then follow from the one that it found.
  __device__ void copy_from_one_page(uint32_t target) const {
    const TokenPlace first{place_.page, place_.within - chunk() * kTokensPerRound};
    const char* from = source_.rows[first] + source_.chunk_start(false);
    const int64_t step = kTokensPerRound * source_.rows.slot_stride();
#pragma unroll
    for (int round = 0; round < kRounds; ++round, from += step)
      copy_async<kVectorBytes>(Tile::moved(target, round * kTokensPerRound, 0), from, true);
  }

  template <int kPiece>
  __device__ void copy(uint32_t target, const char* found_row) const {
    constexpr int kUnroll = kPiece == kVectorBytes ? kRounds : 1;
    const uint32_t rounds_with_rows =
        __ballot_sync(~0u, found_row != nullptr) >> (threadIdx.x % kWarpSize - chunk());
    const auto chunk_start = source_.chunk_start(cursor_.stage.is_recent);
#pragma unroll kUnroll
    for (int round = 0; round < kRounds; ++round) {
      const auto* row = reinterpret_cast<const char*>(
          __shfl_sync(~0u, uint64_t(found_row), round, Tile::kChunks));
      const uint32_t to = Tile::moved(target, round * kTokensPerRound, 0);
#pragma unroll
      for (int at = 0; at < kVectorBytes; at += kPiece) {
        const bool exists = (at < source_.bytes_left ? rounds_with_rows : 0) >> round & 1;
        copy_async<kPiece>(to + at, row + chunk_start + at, exists);
      }
    }
  }

  const AttentionPlan& plan_;
  const Schedule& schedule_;
  Cursor<Tiles::kStage.bits> cursor_;
  const typename Tiles::Source source_;
  const uint32_t target_ =
      held(Lane::warp() * Tile::kBytes +
           Tile::offset(Lane::token_in_round(), Lane::row_of_pair() * Tile::kChunks + chunk()));
  const uint32_t token_ = held(Tiles::Source::tile(false) * kTileTokens + Lane::token());
  TokenPlace place_;  // of the row that this lane finds; in the window, its row and the position
};

}  // namespace kvq
