#include "kernels/shape/decode.cuh"
#include "kernels/shape/prefill.cuh"
#include "kernels/shape/values.cuh"

namespace kvq {
namespace {

template <int kWidth>
__global__ void __launch_bounds__(PrefillShaper<kWidth>::kThreads, PrefillShaper<kWidth>::kResident)
    shape_prefill_kernel(const __grid_constant__ ShapePlan plan) {
  extern __shared__ uint4 shared_memory[];
  const uint32_t shaping_blocks = plan.query_blocks + plan.key_blocks;
  if (blockIdx.y >= shaping_blocks) return write_values(plan, blockIdx.y - shaping_blocks);
  const bool is_key = blockIdx.y >= plan.query_blocks;
  auto& shared = *reinterpret_cast<typename PrefillShaper<kWidth>::Shared*>(shared_memory);
  PrefillShaper<kWidth>(plan, is_key, shared).run(blockIdx.y - is_key * plan.query_blocks);
}

template <int kWidth, typename T>
__global__ void __launch_bounds__(DecodeShaper<kWidth, T>::kThreads)
    shape_decode_kernel(const __grid_constant__ ShapePlan plan) {
  const uint32_t shaping_blocks = plan.query_blocks + plan.key_blocks;
  if (blockIdx.y < shaping_blocks) {
    const bool is_key = blockIdx.y >= plan.query_blocks;
    DecodeShaper<kWidth, T>(plan, is_key).run(blockIdx.y - is_key * plan.query_blocks);
  } else {
    write_values<T, kKvPackWidth>(plan, blockIdx.y - shaping_blocks);
  }
}

// As few tiles as give each block a multiprocessor to itself. Past that, as many whole rounds of
// tiles as make one wave of blocks, so that each pays for its tables once.
template <typename Block>
uint32_t rows_per_block(int64_t rows, int heads, int multiprocessors) {
  const auto share = [&](int blocks) { return ceil_div(rows, std::max(blocks / heads - 1, 1)); };
  const int64_t alone = share(multiprocessors);
  if (alone <= Block::kRows) return ceil_div(alone, kTileRows) * kTileRows;
  return ceil_div(share(multiprocessors * Block::kResident), Block::kRows) * Block::kRows;
}

bool is_packed(const HeadRows& rows) {
  return rows.column_stride == 1 && (rows.token_stride | rows.head_stride) % kKvPackWidth == 0 &&
         reinterpret_cast<uintptr_t>(rows.data) % kVectorBytes == 0;
}

// Shares out the rows, and returns the grid.
dim3 divide(ShapePlan& plan, uint32_t rows_per_block) {
  const auto& [kv, sides, tables] = plan.work;
  plan.rows_per_block = rows_per_block;
  plan.query_blocks = ceil_div(kv.tokens * sides[0].group, rows_per_block);
  plan.key_blocks = ceil_div(kv.tokens, rows_per_block);

  // V's blocks are short and come last, to fill the gaps that the others leave.
  constexpr uint32_t kValuesPerBlock = 128, kMaxValueBlocks = 1 << 15;
  plan.values_per_block = std::max<int64_t>(std::min(rows_per_block, kValuesPerBlock),
                                            ceil_div(kv.tokens, kMaxValueBlocks));
  const bool has_values = sides[1].form == ShapedForm::kCache;
  const uint32_t value_blocks = has_values ? ceil_div(kv.tokens, plan.values_per_block) : 0;
  return dim3(kv.heads, plan.query_blocks + plan.key_blocks + value_blocks);
}

template <int kWidth>
cudaError_t launch_shape(ShapePlan plan, DeviceStream stream) {
  using Block = PrefillShaper<kWidth>;
  using Shared = typename Block::Shared;
  const KvCacheParams& kv = plan.work.kv;
  const DeviceTraits device = device_traits(stream.device);
  const int64_t rows = kv.tokens * (plan.work.sides[0].group + 1);

  // The decode kernel fetches its tables for each tile, which pays only while the tiles are few.
  constexpr int kDecodeBlocksPerMultiprocessor = 2;
  if (plan.is_packed &&
      rows * kv.heads <= device.multiprocessors * kDecodeBlocksPerMultiprocessor * kTileRows) {
    const auto kernel = kv.float_type == FloatType::kFloat16
                            ? shape_decode_kernel<kWidth, __half>
                            : shape_decode_kernel<kWidth, __nv_bfloat16>;
    const dim3 grid = divide(plan, kTileRows);
    return launch(kernel, {grid, dim3(DecodeShaper<kWidth, __half>::kThreads)}, plan, stream);
  }

  plan.stages_tables = sizeof(Shared) <= device.shared_bytes_per_block;
  const int bytes = plan.stages_tables ? sizeof(Shared) : offsetof(Shared, mixing);
  const LaunchShape shape{
      divide(plan, rows_per_block<Block>(rows, kv.heads, device.multiprocessors)),
      dim3(Block::kThreads), Residency::kBlock, size_t(bytes), bytes};
  return launch(shape_prefill_kernel<kWidth>, shape, plan, stream);
}

}  // namespace

cudaError_t shape_qk(const ShapeParams& params, DeviceStream stream) {
  if (params.kv.tokens == 0) return cudaSuccess;
  const auto& [query, key] = params.sides;
  const KvCacheParams& kv = params.kv;
  ShapePlan plan{params};
  plan.group_reciprocal = UINT64_MAX / query.group + 1;
  plan.is_packed = bytes_of(kv.float_type) == 2 && kv.sides[0].head_size % kKvPackWidth == 0 &&
                   is_packed(query.input) && is_packed(query.output) && is_packed(key.input) &&
                   (key.form == ShapedForm::kCache ? splits_into_packs(kv) : is_packed(key.output));

  const int width = shape_width(kv.sides[0].head_size);
  if (width == 64) return launch_shape<64>(plan, stream);
  return width == 128 ? launch_shape<128>(plan, stream) : launch_shape<256>(plan, stream);
}

}  // namespace kvq
