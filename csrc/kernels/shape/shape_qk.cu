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
  if (kRoundsAll || index < plan.key_blocks) return {kKey, index};
  if (index < 2 * plan.key_blocks) return {kKeyCopy, index - plan.key_blocks};
  return {kQueryCopy, index - 2 * plan.key_blocks};
}

template <int kWidth, typename Codec, bool kRoundsAll>
__global__ void __launch_bounds__(PrefillShaper<kWidth, Codec, kRoundsAll>::kThreads,
                                  prefill_residency(kWidth))
    shape_prefill_kernel(const __grid_constant__ ShapePlan plan) {
  using Shaper = PrefillShaper<kWidth, Codec, kRoundsAll>;
  extern __shared__ uint4 shared_memory[];
  if (blockIdx.y >= plan.shaping_blocks) {
    const uint32_t block = blockIdx.y - plan.shaping_blocks;
    if constexpr (!Codec::kHasVectorScales) {
      return write_values(plan, block);
    } else if (plan.work.kv.float_type == FloatType::kFloat16) {
      return write_kvq4_values<kWidth, __half>(plan, block);
    } else {
      return write_kvq4_values<kWidth, __nv_bfloat16>(plan, block);
    }
  }
  const auto [rows, index] = job_of_block<kRoundsAll>(plan);
  Shaper(plan, rows, *reinterpret_cast<typename Shaper::Shared*>(shared_memory)).run(index);
}

template <int kWidth, typename Codec, typename T, bool kRoundsAll>
__global__ void __launch_bounds__(DecodeShaper<kWidth, Codec, T, kRoundsAll>::kThreads)
    shape_decode_kernel(const __grid_constant__ ShapePlan plan) {
  let_next_kernel_start();
  if (blockIdx.y < plan.shaping_blocks) {
    const auto [rows, index] = job_of_block<kRoundsAll>(plan);
    DecodeShaper<kWidth, Codec, T, kRoundsAll>(plan, rows).run(index);
  } else if constexpr (Codec::kHasVectorScales) {
    write_kvq4_values<kWidth, T>(plan, blockIdx.y - plan.shaping_blocks);
  } else {
    write_values<T, kKvPackWidth>(plan, blockIdx.y - plan.shaping_blocks);
  }
}

template <int kWidth, typename Codec, bool kRoundsAll>
cudaError_t launch_shape(const ShapeParams& params, DeviceStream stream) {
  using Shared = typename PrefillShaper<kWidth, Codec, kRoundsAll>::Shared;
  const auto [plan, config, is_decode] =
      plan_shaping(params, device_traits(stream.device), sizeof(Shared), offsetof(Shared, mixing));
  const auto decode_kernel = params.kv.float_type == FloatType::kFloat16
                                 ? shape_decode_kernel<kWidth, Codec, __half, kRoundsAll>
                                 : shape_decode_kernel<kWidth, Codec, __nv_bfloat16, kRoundsAll>;
  return launch(is_decode ? decode_kernel : shape_prefill_kernel<kWidth, Codec, kRoundsAll>, config,
                plan, stream);
}

template <typename Codec, bool kRoundsAll>
cudaError_t launch_shape(const ShapeParams& params, DeviceStream stream) {
  const int width = shape_width(params.kv.sides[0].head_size);
  if (width == 64) return launch_shape<64, Codec, kRoundsAll>(params, stream);
  return width == 128 ? launch_shape<128, Codec, kRoundsAll>(params, stream)
                      : launch_shape<256, Codec, kRoundsAll>(params, stream);
}

}  // namespace

cudaError_t shape_qk(const ShapeParams& params, DeviceStream stream) {
  if (params.kv.tokens == 0) return cudaSuccess;
  if (params.kv.format == FormatId::kKvq4) return launch_shape<Kvq4Codec, false>(params, stream);
  const bool rounds_all =
      params.sides[kQuery].form != ShapedForm::kUnrounded && !has(params, kKeyCopy);
  return dispatch(rounds_all,
                  [&](auto all) { return launch_shape<ShapedCodec, all>(params, stream); });
}

}  // namespace kvq
