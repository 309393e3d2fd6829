#include "kernels/write/gather_context.h"

#include <cuda/ptx>

#include "cache/addressing.cuh"
#include "cache/offset_channels.cuh"
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "formats/codec.cuh"
#include "kernels/write/heuristics.h"

namespace kvq {
namespace {

__device__ int piece_of(const GatherParams& params, int token) {
  int low = 0, high = params.piece_count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (__ldg(params.starts + middle) <= token ? low : high) = middle;
  }
  return low;
}

// Stores `convert(load(head))` for this thread's heads.
template <typename T, typename Load, typename Convert>
__device__ void copy_heads(T* output, int heads, int head_size, Load load, Convert convert) {
#pragma unroll 1
  for (int first = threadIdx.y; first < heads; first += kHeadsInFlight * blockDim.y) {
    decltype(load(0)) packs[kHeadsInFlight];
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i)
      packs[i] = load(min(first + i * blockDim.y, heads - 1));
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) {
      const int head = first + i * blockDim.y;
      if (head < heads) store_pack(output + head * head_size, convert(packs[i], head));
    }
  }
}

template <typename Codec, typename T>
__device__ void copy_cached(Codec, T* output, const PagedSequences& kv, TokenPlace place) {
  using Code = typename Codec::Code;
  const CachedSide& side = kv.sides[blockIdx.y];
  const char* codes = codes_at(kv, side.cache, place, 0);
  const auto load = [&](int head) {
    const auto* address = reinterpret_cast<const Code*>(codes + head * side.cache.head_stride) +
                          threadIdx.x * kKvPackWidth;
    return codes ? load_pack<kKvPackWidth, Reuse::kOnce>(address) : Pack<Code, kKvPackWidth>{};
  };
  copy_heads(output, kv.heads, side.head_size, load, [&](const auto& q, int head) {
    return typename Codec::template Decoder<T>(__ldg(side.scale + head * side.scale_stride))(q);
  });
}

template <typename T>
__device__ void copy_cached(Kvq4Codec, T* output, const PagedSequences& kv, TokenPlace place) {
  struct Encoded {
    uint32_t codes;
    __half vector_scale;
  };
  const CachedSide& side = kv.sides[blockIdx.y];
  const char *codes = codes_at(kv, side.cache, place, 0),
             *vector_scales = codes_at(kv, kv.vector_scales, place, 0);
  const auto load = [&](int head) {
    if (!codes) return Encoded{};
    const auto* words = reinterpret_cast<const uint32_t*>(codes + head * side.cache.head_stride);
    const auto* pair =
        reinterpret_cast<const __half*>(vector_scales + head * kv.vector_scales.head_stride);
    return Encoded{__ldcs(words + threadIdx.x), __ldg(pair + blockIdx.y)};
  };
  // Other tokens' lanes may be on another path, so only those of one rotation meet.
  const uint32_t lanes = Kvq4Codec::rotated_channels(side.head_size) / kKvPackWidth;
  const uint32_t peers = ((1 << lanes) - 1) << (cuda::ptx::get_sreg_laneid() & -lanes);
  copy_heads(output, kv.heads, side.head_size, load, [&](Encoded found, int head) {
    auto x = Kvq4Codec::decode(found.codes, found.vector_scale);
    if (blockIdx.y == 1) x = Kvq4Codec::rotated(x, side.head_size, peers);
    return Dequantizer<T>(__ldg(side.scale + head * side.scale_stride))(x);
  });
}

// The block is (pack, head, token), and blockIdx.y is K or V. What lies outside its tensor reads as
// 0.
template <typename T, typename Codec>
__global__ void gather_context_kernel(const __grid_constant__ GatherParams params) {
  const PagedSequences& kv = params.kv;
  const CachedSide& side = kv.sides[blockIdx.y];
  const int token = blockIdx.x * blockDim.z + threadIdx.z, column = threadIdx.x * kKvPackWidth;
  if (token >= params.tokens || column >= side.head_size) return;
  const int index = piece_of(params, token), offset = token - __ldg(params.starts + index);
  const ContextPiece piece = params.pieces[index];
  T* output = static_cast<T*>(params.outputs[blockIdx.y]) +
              int64_t{token} * kv.heads * side.head_size + column;

  if (offset >= piece.cached) {
    const uint32_t row = piece.first_new + offset - piece.cached;
    const auto load = [&](int head) {
      const T* address = row_address<T>(params.fresh[blockIdx.y], row, head) + column;
      return row < params.fresh_tokens ? load_pack<kKvPackWidth>(address) : Pack<T, kKvPackWidth>{};
    };
    if constexpr (!Codec::kHasVectorScales) {
      if (blockIdx.y == 0 && piece.first + piece.cached > 0) {
        const int length = piece.first + __ldg(params.starts + index + 1) - (token - offset);
#pragma unroll 1
        for (int head = threadIdx.y; head < kv.heads; head += blockDim.y) {
          const auto decode = [&](uint2 codes) {
            const float scale = __ldg(side.scale + head * side.scale_stride);
            return typename Codec::template Decoder<T>(scale)(
                Pack<typename Codec::Code, kKvPackWidth>{{codes}});
          };
          const auto key = load(head);
          store_pack(output + head * side.head_size,
                     is_exempt(params.has_feedback, head)
                         ? key
                         : keep_offsets_rounded(key, kv, piece.sequence, piece.first + offset,
                                                length, head, column, decode));
        }
        return;
      }
    }
    return copy_heads(output, kv.heads, side.head_size, load, [](const auto& x, int) { return x; });
  }
  const uint32_t position = piece.first + offset;
  const bool is_listed = uint32_t(piece.sequence) < kv.sequences && position < kv.max_length;
  const TokenPlace place =
      is_listed ? place_of(kv, piece.sequence, position) : TokenPlace{UINT32_MAX};
  copy_cached(Codec{}, output, kv, place);
}

}  // namespace

cudaError_t gather_context(const GatherParams& params, DeviceStream stream) {
  if (params.tokens == 0) return cudaSuccess;
  const PagedSequences& kv = params.kv;
  const int head_size = std::max(kv.sides[0].head_size, kv.sides[1].head_size);
  const LaunchConfig config = gather_launch_config(params.tokens, kv.heads, head_size);
  return dispatch_codec(kv.format, [&](auto codec) {
    return dispatch(params.float_type, [&](auto real) {
      return launch(gather_context_kernel<decltype(real), decltype(codec)>, config, params, stream);
    });
  });
}

}  // namespace kvq
