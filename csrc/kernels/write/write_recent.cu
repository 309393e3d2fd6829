#include "kernels/write/write_recent.h"

#include "cache/addressing.cuh"
#include "cache/offset_channels.cuh"
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "formats/codec.cuh"
#include "kernels/write/heuristics.h"

namespace kvq {
namespace {

// Older entries stay valid only if the same request wrote them, and its new tokens follow without
// a gap. Rejected draft tokens have overwritten the oldest ones, so `start` never moves back.
__device__ RecentContents extended(RecentContents old, int ticket, int context, int length,
                                   int tokens) {
  const bool continues = old.ticket == ticket && old.start <= context && context <= old.end;
  return {ticket, max(continues ? old.start : context, length - tokens), length};
}

using HalfPack = Pack<__half, kKvPackWidth>;

template <typename T>
__device__ HalfPack over_scale(const Pack<T, kKvPackWidth>& x, float scale) {
  HalfPack halves;
#pragma unroll
  for (int i = 0; i < kKvPackWidth / 2; ++i) {
    halves.set(i, saturated_pair(__fdiv_rn(x.as_float(2 * i), scale),
                                 __fdiv_rn(x.as_float(2 * i + 1), scale)));
  }
  return halves;
}

template <typename Codec>
__device__ HalfPack widened(uint2 codes) {
  const uint2 first = Codec::widen(codes.x), second = Codec::widen(codes.y);
  return {{{first.x, first.y, second.x, second.y}}};
}

// One thread's pack of one token in the ring.
struct Entry {
  const RecentRing& ring;
  int row, head, position;
  bool is_stored;

  template <typename Word>
  __device__ void store(int part, Word word) const {
    auto* plane = reinterpret_cast<Word*>(ring.plane(row, head, position, part, threadIdx.z));
    if (is_stored) plane[threadIdx.x] = word;
  }

  // Beside FP8: fp16.
  __device__ void store_bytes(const HalfPack& halves) const {
    const uint4 pairs = halves.words[0];
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const uint32_t pick = part ? 0x7531 : 0x6420;
      store(part, uint2{__byte_perm(pairs.x, pairs.y, pick), __byte_perm(pairs.z, pairs.w, pick)});
    }
  }

  // Beside kvq4: 256 levels. K's lanes go through V's rotation too, since they may share its warp.
  template <typename T>
  __device__ void store_nibbles(const Pack<T, kKvPackWidth>& given, float scale) const {
    using Codec = Kvq4Codec;
    const auto plain = Codec::in_range(given, scale);
    const auto rotated = Codec::rotated(plain, ring.width * Codec::kValuesPerByte);
    const auto x = threadIdx.z ? rotated : plain;
    const __half vector_scale = Codec::size_of(x).over_lanes(blockDim.x).fine_vector_scale();
    Pack<float, kKvPackWidth> low = Codec::times(x, Codec::inverse(vector_scale)), high;
#pragma unroll
    for (int i = 0; i < kKvPackWidth; ++i) {
      high.set(i, Codec::nearest_level(low.get(i) / 16.0f));
      low.set(i, low.get(i) - 16.0f * high.get(i));
    }
    store(0, Codec::encode(low));
    store(1, Codec::encode(high));
    if (is_stored && threadIdx.x == 0)
      reinterpret_cast<__half*>(
          ring.vector_scales)[2 * ring.entry(row, head, position) + threadIdx.z] = vector_scale;
  }
};

// A block serves one of a sequence's new tokens, counted from the last.
template <typename T, typename Codec>
__global__ void write_recent_kernel(const __grid_constant__ RecentWriteParams params) {
  const RecentRing& ring = params.ring;
  const int sequence = blockIdx.x, back = blockIdx.y;
  const int first = __ldg(params.query_starts + sequence),
            end = __ldg(params.query_starts + sequence + 1);
  const int length = __ldg(params.lengths + sequence);
  const RecentLease lease = params.leases[sequence];
  const bool has_row = uint32_t(lease.row) < uint32_t(ring.rows);
  const bool is_valid = has_row && 0 <= first && first < end && end <= params.tokens &&
                        end - first <= min(length, params.query_tokens);
  const int64_t slot = is_valid ? __ldg(params.slots + end - 1) : -1;
  const bool is_written = slot >= 0 && slot != params.skip_slot;
  const bool keeps_books = (back | blockIdx.z | threadIdx.x | threadIdx.y | threadIdx.z) == 0;
  if (keeps_books) {
    // A skipped write may have left entries that the cache no longer has, so it empties the row.
    const RecentContents old = is_valid ? params.contents[lease.row] : RecentContents{};
    const RecentContents now =
        is_written ? extended(old, lease.ticket, length - (end - first), length, ring.tokens)
                   : RecentContents{};
    if (has_row) params.contents[lease.row] = now;
    params.spans[sequence] = {is_written ? lease.row : -1, now.start};
    if (params.older_lengths)
      params.older_lengths[sequence] = max(length - ring.tokens, int(length > 0));
    __threadfence();
  }
  // With the spans, attention can plan its work while the tokens are still on their way.
  __syncthreads();
  let_next_kernel_start();

  const KvSide& side = params.fresh[threadIdx.z];
  const CachedSide& cached = params.kv.sides[threadIdx.z];
  const int head = blockIdx.z * blockDim.y + threadIdx.y, column = threadIdx.x * kKvPackWidth;
  const bool exists = head < ring.heads && column < side.head_size;
  const float scale = exists ? __ldg(cached.scale + head * cached.scale_stride) : 1.0f;
  const bool keeps_offsets = exists && threadIdx.z == 0 && !is_exempt(params.has_feedback, head);
  wait_for_previous_kernel();
  if (is_valid && back < end - first) {
    const auto x =
        exists ? load_pack<kKvPackWidth>(row_address<T>(side, end - 1 - back, head) + column)
               : Pack<T, kKvPackWidth>{};
    const Entry entry{ring, lease.row, head, length - 1 - back, exists && is_written};
    if constexpr (Codec::kHasVectorScales) {
      entry.store_nibbles(x, scale);
    } else if (keeps_offsets) {
      entry.store_bytes(keep_offsets_rounded(over_scale(x, scale), params.kv, sequence,
                                             entry.position, length, head, column, widened<Codec>));
    } else {
      entry.store_bytes(over_scale(x, scale));
    }
  }
}

}  // namespace

cudaError_t write_recent(const RecentWriteParams& params, DeviceStream stream) {
  const PagedSequences& kv = params.kv;
  if (kv.sequences == 0) return cudaSuccess;
  LaunchConfig config = recent_launch_config(kv, params.query_tokens, params.ring);
  config.starts_early = params.is_chained && device_traits(stream.device).has_clusters;
  return dispatch_codec(kv.format, [&](auto codec) {
    return dispatch(params.float_type, [&](auto real) {
      return launch(write_recent_kernel<decltype(real), decltype(codec)>, config, params, stream);
    });
  });
}

}  // namespace kvq
