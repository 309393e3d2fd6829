#include "kernels/write/write_recent.h"

#include "cache/addressing.cuh"
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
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

// A block serves one of a sequence's new tokens, counted from the last.
template <typename T>
__global__ void write_recent_kernel(const __grid_constant__ RecentWriteParams params) {
  const RecentRing& ring = params.ring;
  const int sequence = blockIdx.x, back = blockIdx.y;
  const int first = __ldg(params.query_starts + sequence),
            end = __ldg(params.query_starts + sequence + 1);
  const int length = __ldg(params.lengths + sequence);
  const RecentLease lease = params.leases[sequence];
  const bool is_valid = uint32_t(lease.row) < uint32_t(ring.rows) && 0 <= first && first < end &&
                        end <= params.tokens && end - first <= min(length, params.query_tokens);
  const int64_t slot = is_valid ? __ldg(params.slots + end - 1) : -1;
  const bool is_written = slot >= 0 && slot != params.skip_slot;
  const bool keeps_books = (back | blockIdx.z | threadIdx.x | threadIdx.y | threadIdx.z) == 0;
  const RecentContents old =
      is_valid && keeps_books ? params.contents[lease.row] : RecentContents{};

  const KvSide& side = params.sides[threadIdx.z];
  const int head = blockIdx.z * blockDim.y + threadIdx.y, column = threadIdx.x * kKvPackWidth;
  if (is_valid && back < end - first && head < ring.heads && column < side.head_size) {
    const auto x = load_pack<kKvPackWidth>(row_address<T>(side, end - 1 - back, head) + column);
    const float scale = load_scale(side, head);
    uint32_t pairs[kKvPackWidth / 2];
#pragma unroll
    for (int i = 0; i < kKvPackWidth / 2; ++i) {
      pairs[i] = bits_of(saturated_pair(__fdiv_rn(x.as_float(2 * i), scale),
                                        __fdiv_rn(x.as_float(2 * i + 1), scale)));
    }
#pragma unroll
    for (int byte = 0; byte < 2; ++byte) {
      const uint32_t pick = byte ? 0x7531 : 0x6420;
      const uint2 bytes{__byte_perm(pairs[0], pairs[1], pick),
                        __byte_perm(pairs[2], pairs[3], pick)};
      char* plane = ring.plane(lease.row, head, length - 1 - back, byte, threadIdx.z);
      if (is_written) *reinterpret_cast<uint2*>(plane + column) = bytes;
    }
  }

  if (!keeps_books) return;
  RecentSpan span{-1, 0};
  if (is_written) {
    const RecentContents now =
        extended(old, lease.ticket, length - (end - first), length, ring.tokens);
    params.contents[lease.row] = now;
    span = {lease.row, now.start};
  }
  params.spans[sequence] = span;
}

}  // namespace

cudaError_t write_recent(const RecentWriteParams& params, DeviceStream stream) {
  if (params.sequences == 0) return cudaSuccess;
  const LaunchConfig config =
      recent_launch_config(params.sequences, params.query_tokens, params.ring);
  return dispatch(params.float_type, [&](auto real) {
    return launch(write_recent_kernel<decltype(real)>, config, params, stream);
  });
}

}  // namespace kvq
