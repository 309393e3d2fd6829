#include "common/launch.cuh"
#include "kernels/shape/decode.cuh"
#include "kernels/shape/prefill.cuh"
#include "kernels/shape/values.cuh"

namespace kvq {
namespace {

struct BlockJob {
  ShapedRows rows;
  uint32_t index;  // among the blocks that shape those rows
};

__device__ BlockJob job_of_block(const ShapePlan& plan) {
  if (blockIdx.y < plan.query_blocks) return {kQuery, blockIdx.y};
  const uint32_t index = blockIdx.y - plan.query_blocks;
  return index < plan.key_blocks ? BlockJob{kKey, index}
                                 : BlockJob{kKeyCopy, index - plan.key_blocks};
}

template <int kWidth>
__global__ void __launch_bounds__(PrefillShaper<kWidth>::kThreads, prefill_residency(kWidth))
    shape_prefill_kernel(const __grid_constant__ ShapePlan plan) {
  extern __shared__ uint4 shared_memory[];
  if (blockIdx.y >= plan.shaping_blocks)
    return write_values(plan, blockIdx.y - plan.shaping_blocks);
  const auto [rows, index] = job_of_block(plan);
  auto& shared = *reinterpret_cast<typename PrefillShaper<kWidth>::Shared*>(shared_memory);
  PrefillShaper<kWidth>(plan, rows, shared).run(index);
}

template <int kWidth, typename T>
__global__ void __launch_bounds__(DecodeShaper<kWidth, T>::kThreads)
    shape_decode_kernel(const __grid_constant__ ShapePlan plan) {
  if (blockIdx.y < plan.shaping_blocks) {
    const auto [rows, index] = job_of_block(plan);
    DecodeShaper<kWidth, T>(plan, rows).run(index);
  } else {
    write_values<T, kKvPackWidth>(plan, blockIdx.y - plan.shaping_blocks);
  }
}

template <int kWidth>
cudaError_t launch_shape(const ShapeParams& params, DeviceStream stream) {
  using Shared = typename PrefillShaper<kWidth>::Shared;
  const auto [plan, config, is_decode] =
      plan_shaping(params, device_traits(stream.device), sizeof(Shared), offsetof(Shared, mixing));
  const auto decode_kernel = params.kv.float_type == FloatType::kFloat16
                                 ? shape_decode_kernel<kWidth, __half>
                                 : shape_decode_kernel<kWidth, __nv_bfloat16>;
  return launch(is_decode ? decode_kernel : shape_prefill_kernel<kWidth>, config, plan, stream);
}

}  // namespace

cudaError_t shape_qk(const ShapeParams& params, DeviceStream stream) {
  if (params.kv.tokens == 0) return cudaSuccess;
  const int width = shape_width(params.kv.sides[0].head_size);
  if (width == 64) return launch_shape<64>(params, stream);
  return width == 128 ? launch_shape<128>(params, stream) : launch_shape<256>(params, stream);
}

}  // namespace kvq
