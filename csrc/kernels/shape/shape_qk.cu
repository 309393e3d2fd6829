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

template <bool kRoundsAll>
__device__ BlockJob job_of_block(const ShapePlan& plan) {
  if (blockIdx.y < plan.query_blocks) return {kQuery, blockIdx.y};
  const uint32_t index = blockIdx.y - plan.query_blocks;
  return kRoundsAll || index < plan.key_blocks ? BlockJob{kKey, index}
                                               : BlockJob{kKeyCopy, index - plan.key_blocks};
}

template <int kWidth, bool kRoundsAll>
__global__ void __launch_bounds__(PrefillShaper<kWidth, kRoundsAll>::kThreads,
                                  prefill_residency(kWidth))
    shape_prefill_kernel(const __grid_constant__ ShapePlan plan) {
  extern __shared__ uint4 shared_memory[];
  if (blockIdx.y >= plan.shaping_blocks)
    return write_values(plan, blockIdx.y - plan.shaping_blocks);
  const auto [rows, index] = job_of_block<kRoundsAll>(plan);
  auto& shared =
      *reinterpret_cast<typename PrefillShaper<kWidth, kRoundsAll>::Shared*>(shared_memory);
  PrefillShaper<kWidth, kRoundsAll>(plan, rows, shared).run(index);
}

template <int kWidth, typename T, bool kRoundsAll>
__global__ void __launch_bounds__(DecodeShaper<kWidth, T, kRoundsAll>::kThreads)
    shape_decode_kernel(const __grid_constant__ ShapePlan plan) {
  if (blockIdx.y < plan.shaping_blocks) {
    const auto [rows, index] = job_of_block<kRoundsAll>(plan);
    DecodeShaper<kWidth, T, kRoundsAll>(plan, rows).run(index);
  } else {
    write_values<T, kKvPackWidth>(plan, blockIdx.y - plan.shaping_blocks);
  }
}

template <int kWidth, bool kRoundsAll>
cudaError_t launch_shape(const ShapeParams& params, DeviceStream stream) {
  using Shared = typename PrefillShaper<kWidth, kRoundsAll>::Shared;
  const auto [plan, config, is_decode] =
      plan_shaping(params, device_traits(stream.device), sizeof(Shared), offsetof(Shared, mixing));
  const auto decode_kernel = params.kv.float_type == FloatType::kFloat16
                                 ? shape_decode_kernel<kWidth, __half, kRoundsAll>
                                 : shape_decode_kernel<kWidth, __nv_bfloat16, kRoundsAll>;
  return launch(is_decode ? decode_kernel : shape_prefill_kernel<kWidth, kRoundsAll>, config, plan,
                stream);
}

}  // namespace

cudaError_t shape_qk(const ShapeParams& params, DeviceStream stream) {
  if (params.kv.tokens == 0) return cudaSuccess;
  const int width = shape_width(params.kv.sides[0].head_size);
  const bool rounds_all =
      params.sides[kQuery].form != ShapedForm::kUnrounded && key_passes(params) == 1;
  return dispatch(rounds_all, [&](auto all) {
    if (width == 64) return launch_shape<64, all>(params, stream);
    return width == 128 ? launch_shape<128, all>(params, stream)
                        : launch_shape<256, all>(params, stream);
  });
}

}  // namespace kvq
