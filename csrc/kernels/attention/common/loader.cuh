// Copies a range's stages into shared memory, ahead of their use and across the ends of sequences.
//
// A stage is four tiles, and each warp fetches one. A tile is 16 pairs of rows, whose meaning the
// format's `Source` gives. What lies past a sequence's end or a head's last channel is filled with
// zeros, and never read from the cache.
#pragma once

#include "common/prefetch.cuh"
#include "common/warp.cuh"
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

  __device__ static uint32_t chunk() { return threadIdx.x % kRounds; }
  __device__ static uint32_t row_of_pair() { return threadIdx.x / kRounds % 2; }
  __device__ static uint32_t token_in_round() {
    return threadIdx.x / (2 * kRounds) % kTokensPerRound;
  }
  // In its tile, of the row that this lane finds.
  __device__ static uint32_t token() { return chunk() * kTokensPerRound + token_in_round(); }
};

// Keeps a lane's constant in a register. The compiler would work it out again for every stage.
__device__ inline uint32_t held(uint32_t x) { return __shfl_sync(~0u, x, lane_index()); }

__device__ inline const char* held(const char* address) {
  return reinterpret_cast<const char*>(__shfl_sync(~0u, uint64_t(address), lane_index()));
}

// One head's rows in a paged cache.
class PagedRows {
 public:
  __device__ PagedRows(const PagedSequences& kv, const PagedCache<int64_t>& cache, uint32_t head)
      : first_(cache.data + head * cache.head_stride),
        slot_stride_(cache.slot_stride),
        page_stride_(cache.page_gap + cache.slot_stride * kv.page_size.divisor()) {}

  __device__ int64_t offset(TokenPlace place) const {
    return place.page * page_stride_ + place.within * slot_stride_;
  }
  __device__ const char* operator[](TokenPlace place) const { return first_ + offset(place); }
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
  static constexpr int kStageTokens = 1 << Tiles::kStage.bits;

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
    const Stage& stage = cursor_.stage;
    // ptxas 13.0 garbles a copy that has both a cache hint and an address in a uniform register.
    const uint32_t target = held(stage_address + target_);
    stage_address = target - target_;
    if (__all_sync(~0u, (stage.left > kStageTokens) & !stage.is_recent &
                            (place_.within >= least_within_))) {
      fetch_plain(stage_address, target);
    } else if (cursor_.has_stage()) {
      constexpr int kPackBytes = 8 / Tiles::Codec::kValuesPerByte;
      const char* found = row();
      plan_.has_whole_vectors ? copy<kVectorBytes>(target, found) : copy<kPackBytes>(target, found);
      source_.fetch_extras(stage_address, place_, stage.is_recent, exists(),
                           plan_.has_whole_vectors);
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
    pages_ = pages_of(plan_.work.kv, plan_.first_sequence + cursor_.index);
    if (!stage.is_recent) return look_up_cached();
    const int token = source_.tile(true) * kTileTokens + token_ % kTileTokens;
    place_ = {token < stage.left ? cursor_.sequence.recent_row : UINT32_MAX, stage.start + token};
  }

  __device__ void look_up_cached() {
    const auto& page_size = plan_.work.kv.page_size;
    const uint32_t position = cursor_.stage.start + token_, index = page_size.divide(position);
    place_ = {UINT32_MAX, position - index * page_size.divisor()};
    if (int(token_) < cursor_.stage.left) place_.page = __ldg(pages_ + index);
  }

  __device__ bool exists() const {
    return place_.page < (cursor_.stage.is_recent ? UINT32_MAX : plan_.work.kv.page_count);
  }

  __device__ const char* row() const {
    if (!exists()) return nullptr;
    return cursor_.stage.is_recent ? source_.recent_row(place_) : source_.rows[place_];
  }

  // Nearly every stage: a full one, with another after it, whose tile lies in one page. A lane's
  // rows then follow from the one that it found. Branches would take longer than the copies.
  __device__ void fetch_plain(uint32_t stage_address, uint32_t target) {
    const bool exists = place_.page < plan_.work.kv.page_count;
    const char* from = first_chunk_ + source_.rows.offset(place_);
    const int64_t step = kTokensPerRound * source_.rows.slot_stride();
#pragma unroll
    for (int round = 0; round < kRounds; ++round, from += step)
      copy_async<kVectorBytes>(Tile::moved(target, round * kTokensPerRound, 0), from, exists);
    source_.fetch_extras(stage_address, place_, false, exists, true);
    cursor_.stage.start += kStageTokens;
    cursor_.stage.left -= kStageTokens;
    look_up_cached();
  }

  template <int kPiece>
  __device__ void copy(uint32_t target, const char* found_row) const {
    constexpr int kUnroll = kPiece == kVectorBytes ? kRounds : 1;
    const uint32_t rounds_with_rows =
        __ballot_sync(~0u, found_row != nullptr) >> (lane_index() - chunk());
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
      held(warp_index() * Tile::kBytes +
           Tile::offset(Lane::token_in_round(), Lane::row_of_pair() * Tile::kChunks + chunk()));
  const uint32_t token_ = held(Tiles::Source::tile(false) * kTileTokens + Lane::token());
  const uint32_t least_within_ = held(plan_.fills_tiles ? token_ % kTileTokens : UINT32_MAX);
  const char* const first_chunk_ = held(source_.rows[{0, 0}] + source_.chunk_start(false) -
                                        chunk() * kTokensPerRound * source_.rows.slot_stride());
  const int32_t* pages_;
  TokenPlace place_;  // of the row that this lane finds; in the window, its row and the position
};

}  // namespace kvq
