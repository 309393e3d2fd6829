#include "cache/addressing.cuh"
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "formats/codec.cuh"
#include "kernels/write/thread_place.cuh"

namespace kvq {
namespace {

template <typename T, typename Codec, int kWidth>
__global__ void read_kv_kernel(const __grid_constant__ KvCacheParams params) {
  const uint32_t token = thread_token(), head = thread_head();
  if (token >= params.tokens || head >= params.heads) return;

  const KvSide& side = params.sides[thread_side()];
  const int64_t entry = load_entry(params.slots, token);
  const typename Codec::template Decoder<T> decode(load_scale(side, head));
  const auto* codes = is_stored(params.slots, entry)
                          ? cache_address<typename Codec::Code>(side, params.slots, entry, head)
                          : nullptr;
  T* row = row_address<T>(side, token, head);
#pragma unroll 1
  for (uint32_t column = threadIdx.x * kWidth; column < side.head_size;
       column += blockDim.x * kWidth) {
    Pack<T, kWidth> x{};
    if (codes) x = decode(load_pack<kWidth>(codes + column * side.cache_column_stride));
    store_pack(row + column * side.column_stride, x);
  }
}

}  // namespace

cudaError_t read_kv(const KvCacheParams& params, DeviceStream stream) {
  if (params.tokens == 0) return cudaSuccess;
  return dispatch_fp8_codec(params.format, [&](auto codec) {
    return dispatch(params.float_type, splits_into_packs(params), [&](auto real, auto packed) {
      constexpr int kWidth = packed ? kKvPackWidth : 1;
      return launch(read_kv_kernel<decltype(real), decltype(codec), kWidth>,
                    kv_launch_config(params, kWidth), params, stream);
    });
  });
}

}  // namespace kvq
