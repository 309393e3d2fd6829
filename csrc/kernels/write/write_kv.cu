#include "cache/addressing.cuh"
#include "cache/stats.cuh"
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "formats/codec.cuh"
#include "kernels/write/compact_params.h"
#include "kernels/write/thread_place.cuh"

namespace kvq {
namespace {

enum class Mode { kPlain, kWithStats, kByPageTable };

// The low and high words of a token's entry.
template <Mode kMode>
__device__ uint2 load_entry_words(const CompactWriteParams& params, uint32_t token) {
  if constexpr (kMode == Mode::kByPageTable) {
    const uint64_t entry = look_up(params.table, token);
    return {uint32_t(entry), uint32_t(entry >> 32)};
  } else {
    const char* address = params.entries + uint64_t{token} * params.entry_stride;
    const auto* words = reinterpret_cast<const uint32_t*>(address);
    return {__ldg(words), params.is_int64 ? __ldg(words + 1) : 0};
  }
}

template <typename T, typename Codec, Mode kMode, int kSide>
__device__ void write_pack(const CompactWriteParams& params) {
  constexpr bool kStats = kMode == Mode::kWithStats;
  const CompactSide& side = params.sides[kSide];
  const uint32_t token = thread_token(), head = thread_head(), pack = threadIdx.x;
  if (token >= params.tokens || head >= params.heads || pack >= side.packs) return;

  // Load. Nothing waits for the slot, so a small launch pays for one trip to memory.
  const float scale =
      __ldg(reinterpret_cast<const float*>(side.scale + uint64_t{head} * side.scale_stride));
  const char* row =
      side.rows + uint64_t{token} * side.token_stride + uint64_t{head} * side.head_stride;
  const auto x = load_pack<kKvPackWidth>(reinterpret_cast<const T*>(row) + pack * kKvPackWidth);
  const auto [entry, entry_high] = load_entry_words<kMode>(params, token);
  const auto stats = [&] {
    if constexpr (kStats)
      return HeadStats(params.stats, params.heads, head, kSide);
    else
      return nullptr;
  }();
  const bool counts_token = kStats && kSide == 0 && (head | pack) == 0;
  if (counts_token && token == 0) count_tokens(params.stats, params.tokens);

  // Place. As an unsigned number, a negative entry is past the cache too.
  const bool stored =
      (entry_high == 0) & (entry - params.first < params.count) & (entry != params.skipped);
  const int32_t slot = entry * params.multiplier + params.offset;
  const int64_t offset =
      side.cache.offset(slot, params.page_size.divide(slot), head) + pack * kKvPackWidth;

  // Convert before the branch, or the compiler would move the loads behind it.
  const auto q = typename Codec::Encoder(scale)(x);
  if (stored) {
    store_pack(reinterpret_cast<typename Codec::Code*>(side.cache.data + offset), q);
    if constexpr (kStats) stats.template observe<Codec>(x, scale);
  } else if (counts_token) {
    const int64_t whole =
        params.is_int64 ? int64_t(uint64_t{entry_high} << 32 | entry) : int32_t(entry);
    uncount_token(params.stats, whole < 0 || whole == int32_t(params.skipped));
  }
}

// One copy of the code a side, so that each reads its parameters as immediate operands.
template <typename T, typename Codec, Mode kMode>
__global__ void write_packs_kernel(const __grid_constant__ CompactWriteParams params) {
  if (thread_side() == 0) {
    write_pack<T, Codec, kMode, 0>(params);
  } else {
    write_pack<T, Codec, kMode, 1>(params);
  }
}

// Any sizes, strides and alignment, one element at a time.
template <typename T, typename Codec, bool kStats>
__global__ void write_elements_kernel(const __grid_constant__ KvCacheParams params) {
  const uint32_t token = thread_token(), head = thread_head();
  if (token >= params.tokens || head >= params.heads) return;

  const int64_t entry = load_entry(params.slots, token);
  const bool stored = is_stored(params.slots, entry);
  if (kStats && (thread_side() | head | threadIdx.x) == 0) {
    if (token == 0) count_tokens(params.stats, params.tokens);
    if (!stored) uncount_token(params.stats, is_padding(params.slots, entry));
  }
  if (!stored) return;

  const KvSide& side = params.sides[thread_side()];
  const float scale = load_scale(side, head);
  const T* row = row_address<T>(side, token, head);
  auto* codes = cache_address<typename Codec::Code>(side, params.slots, entry, head);
#pragma unroll 1
  for (uint32_t column = threadIdx.x; column < side.head_size; column += blockDim.x) {
    const auto x = load_pack<1>(row + column * side.column_stride);
    store_pack(codes + column * side.cache_column_stride, typename Codec::Encoder(scale)(x));
    if constexpr (kStats)
      HeadStats(params.stats, params.heads, head, thread_side()).template observe<Codec>(x, scale);
  }
}

std::optional<CompactWriteParams> vector_params(const KvCacheParams& params) {
  const int64_t head_size = std::max(params.sides[0].head_size, params.sides[1].head_size);
  if (!splits_into_packs(params) || head_size > kKvThreads * kKvPackWidth) return std::nullopt;
  return compact(params, kKvPackWidth);
}

template <typename T, typename Codec, bool kStats>
cudaError_t launch_write(const KvCacheParams& params, DeviceStream stream) {
  if (const auto vector = vector_params(params)) {
    constexpr Mode kBySlots = kStats ? Mode::kWithStats : Mode::kPlain;
    const auto kernel = params.slots.table.sequences
                            ? write_packs_kernel<T, Codec, Mode::kByPageTable>
                            : write_packs_kernel<T, Codec, kBySlots>;
    return launch(kernel, kv_launch_config(params, kKvPackWidth), *vector, stream);
  }
  return launch(write_elements_kernel<T, Codec, kStats>, kv_launch_config(params, 1), params,
                stream);
}

}  // namespace

cudaError_t write_kv(const KvCacheParams& params, DeviceStream stream) {
  if (params.tokens == 0) return cudaSuccess;
  return dispatch_fp8_codec(params.format, [&](auto codec) {
    return dispatch(params.float_type, params.stats != nullptr, [&](auto real, auto stats) {
      return launch_write<decltype(real), decltype(codec), stats>(params, stream);
    });
  });
}

}  // namespace kvq
