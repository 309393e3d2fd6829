// A block serves one KV head, in one of three jobs: shaping its Q, shaping its K, or writing its V.
#include <cuda_pipeline_primitives.h>

#include "kernels/shape_rows.cuh"

namespace kvq {
namespace {

constexpr int kQuery = 0, kKey = 1;
constexpr int kValuePacksInFlight = 4;

struct Plan {
  ShapeParams work;
  uint32_t rows_per_block, query_blocks, key_blocks;  // V has as many blocks as K
  bool is_packed;      // every row is 16-bit, and splits into whole aligned packs
  bool stages_tables;  // shared memory has room for them
};

// A block's shared memory. The tables come last, because they may be left out.
template <int kWidth>
struct Block {
  static constexpr int kWarps = kWidth <= 128 ? 8 : 4, kResident = kWidth <= 128 ? 2 : 1;
  static constexpr int kThreads = kWarps * kWarpSize, kRows = kWarps * kTileRows;
  static constexpr int kMixingVectors = kWidth * kWidth / kVectorWidth<__half>;
  static constexpr int kFeedbackVectors = feedback_tiles(kWidth) * kShapeStep;

  Tile<kWidth> tiles[kWarps];
  uint4 mixing[kMixingVectors], feedback[kFeedbackVectors];
};

template <int kThreads, int kCount>
__device__ void start_copy(uint4 (&to)[kCount], const uint4* from) {
#pragma unroll 8
  for (int first = 0; first < kCount; first += kThreads) {
    const int index = first + threadIdx.x;
    if (index < kCount) __pipeline_memcpy_async(to + index, from + index, sizeof(uint4));
  }
}

// A block's rows count its group of heads, token by token.
struct Row {
  uint32_t token, head;

  __device__ Row(uint32_t row, uint32_t group)
      : token(row / group), head(blockIdx.x * group + row % group) {}

  __device__ int64_t start_in(const HeadRows& rows) const {
    return token * rows.token_stride + head * rows.head_stride;
  }
};

// Fills a tile's first `count` rows. Lane r knows `start`, where row r lies in the input.
template <int kWidth>
__device__ void fill_tile(Tile<kWidth>& tile, const Plan& plan, int side, int64_t start, int count,
                          float scale) {
  const auto& [kv, sides, tables] = plan.work;
  const HeadRows& input = sides[side].input;
  const LaneShare<kWidth> lane(kv.sides[0].head_size);
  constexpr int kPasses = kTileRows / lane.kRowsAtOnce;
  const auto row_of = [&](int pass) -> int { return pass * lane.kRowsAtOnce + lane.first_row; };
  const auto first_of = [&](int row) {
    return __shfl_sync(~0u, start, row) + 8 * lane.octet * input.column_stride;
  };

  uint4 words[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (pass * lane.kRowsAtOnce >= count) break;
    const auto* address = static_cast<const __half*>(input.data) + first_of(row_of(pass));
    if (plan.is_packed & (row_of(pass) < count) & (lane.channels > 0)) {
      words[pass] = load_pack<8>(address).words[0];
    }
  }
  const uint32_t column = 8 * lane.octet;
  Centring centre{{}, load_pack<8>(tables.gain + (2 * blockIdx.x + side) * kWidth + column)};
  if (side == kKey) centre.offset = load_pack<8>(tables.offset + blockIdx.x * kWidth + column);
  const float reciprocal = __frcp_rn(scale);
#pragma unroll
  for (int i = 0; i < 8; ++i) centre.gain.set(i, __fmul_rn(centre.gain.get(i), reciprocal));

  const auto fill_packed = [&](auto real) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * lane.kRowsAtOnce >= count) break;
      tile[row_of(pass)][lane.octet] = centre(Pack<decltype(real), 8>{words[pass]});
    }
  };
  if (__builtin_expect(plan.is_packed, true)) {
    return kv.float_type == FloatType::kBFloat16 ? fill_packed(__nv_bfloat16{})
                                                 : fill_packed(__half{});
  }
#pragma unroll 1
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = row_of(pass), channels = row < count ? lane.channels : 0;
    tile[row][lane.octet] =
        centre(gather(input.data, kv.float_type, first_of(row), input.column_stride, channels));
  }
}

// Stores a tile's first `count` rows. Lane r knows `place`, where row r goes, or -1.
template <int kWidth>
__device__ void drain_tile(const Tile<kWidth>& tile, const Destination& to, int64_t place,
                           int count, int head_size, bool has_stats, const HeadStats& stats) {
  const LaneShare<kWidth> lane(head_size);
#pragma unroll 1
  for (int done = 0; done < count; done += lane.kRowsAtOnce) {
    const int row = done + lane.first_row;
    const int64_t first = __shfl_sync(~0u, place, row);
    if (first < 0 || lane.channels <= 0) continue;
    const Octet x = tile[row][lane.octet];
    to.store(first + 8 * lane.octet * to.stride, lane.channels, x);
    if (has_stats && !stats.is_ordinary<__nv_fp8_e4m3>(peak_magnitude(x) * to.scale, to.scale)) {
      stats.observe<__nv_fp8_e4m3>(Dequantizer<float>(to.scale)(x), to.scale);
    }
  }
}

template <int kWidth>
__device__ void shape_rows(const Plan& plan, int side_index, uint32_t index) {
  extern __shared__ uint4 shared_memory[];
  auto& block = *reinterpret_cast<Block<kWidth>*>(shared_memory);
  const auto& [kv, sides, tables] = plan.work;
  const ShapeSide& side = sides[side_index];
  const KvSide& keys = kv.sides[0];
  const uint32_t head = blockIdx.x, table = 2 * head + side_index, warp = threadIdx.x / kWarpSize;

  // The tables travel while the first rows do, so a small launch pays for one trip to memory.
  const auto* mixing = static_cast<const uint4*>(tables.mixing) + table * block.kMixingVectors;
  const auto* feedback =
      static_cast<const uint4*>(tables.feedback) + table * block.kFeedbackVectors;
  if (kWidth <= 128 || plan.stages_tables) {
    start_copy<block.kThreads>(block.mixing, mixing);
    start_copy<block.kThreads>(block.feedback, feedback);
    mixing = block.mixing, feedback = block.feedback;
  }
  __pipeline_commit();

  const bool is_key = side_index == kKey, is_cached = side.form == ShapedForm::kCache;
  const bool has_stats = is_cached && kv.stats;
  const HeadStats stats = has_stats ? HeadStats(kv.stats, kv.heads, head, 0) : HeadStats();
  const Destination to{is_cached ? keys.cache : side.output.data,
                       is_cached ? keys.cache_column_stride : side.output.column_stride,
                       side.form,
                       kv.float_type,
                       is_key ? load_scale(keys, head) : 1.0f,
                       is_key,
                       plan.is_packed};

  const int32_t start = index * plan.rows_per_block;
  const int32_t rows = min(plan.rows_per_block, uint32_t(kv.tokens) * side.group - start);
  for (int32_t done = 0; done < rows; done += block.kRows) {
    const int32_t first = done + warp * kTileRows, count = min(rows - first, kTileRows);
    const int lane_row = threadIdx.x % kTileRows;
    const Row row(start + first + lane_row, side.group);
    const int64_t entry = is_cached && lane_row < count ? load_entry(kv.slots, row.token) : -1;
    if (count > 0) {
      fill_tile<kWidth>(block.tiles[warp], plan, side_index, row.start_in(side.input), count,
                        to.scale);
    }
    if (done == 0) {
      __pipeline_wait_prior(0);
      __syncthreads();
    }
    if (count <= 0) return;
#if KVQ_PREFETCH
    if (plan.is_packed && first + block.kRows + lane_row < rows) {
      const Row next(start + first + block.kRows + lane_row, side.group);
      const auto* address = static_cast<const __half*>(side.input.data) + next.start_in(side.input);
      for (int column = threadIdx.x / kTileRows % 2 * 64; column < keys.head_size; column += 128) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address + column));
      }
    }
#endif

    __syncwarp();
    shape_tile<kWidth>(block.tiles[warp], mixing, reinterpret_cast<const uint32_t*>(feedback),
                       side.form != ShapedForm::kUnrounded);
    __syncwarp();

    int64_t place = !is_cached && lane_row < count ? row.start_in(side.output) : -1;
    if (is_cached && is_stored(kv.slots, entry)) {
      place = cache_address<char>(keys, kv.slots, entry, head) - static_cast<char*>(keys.cache);
    }
    drain_tile<kWidth>(block.tiles[warp], to, place, count, keys.head_size, has_stats, stats);
    __syncwarp();
  }
}

// V is written as write_kv writes it. These blocks also count the tokens.
template <typename T, int kPack>
__device__ void write_values(const Plan& plan, uint32_t block) {
  using Fp8 = __nv_fp8_e4m3;
  const KvCacheParams& kv = plan.work.kv;
  const KvSide& side = kv.sides[1];
  const uint32_t head = blockIdx.x, start = block * plan.rows_per_block;
  const uint32_t packs = side.head_size / kPack;
  const uint32_t count = min(plan.rows_per_block, uint32_t(kv.tokens) - start) * packs;
  const float scale = load_scale(side, head);
  const HeadStats stats = kv.stats ? HeadStats(kv.stats, kv.heads, head, 1) : HeadStats();
  if (kv.stats && (head | block | threadIdx.x) == 0) count_tokens(kv.stats, kv.tokens);

  constexpr int kInFlight = kPack > 1 ? kValuePacksInFlight : 1;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
    Pack<T, kPack> x[kInFlight];
    int64_t entries[kInFlight];
    uint32_t columns[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t index = first + i * blockDim.x, token = start + index / packs;
      if (index >= count) break;
      columns[i] = index % packs * kPack;
      x[i] = load_pack<kPack>(row_address<T>(side, token, head) + columns[i] * side.column_stride);
      entries[i] = load_entry(kv.slots, token);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * blockDim.x >= count) break;
      if (is_stored(kv.slots, entries[i])) {
        Fp8* codes = cache_address<Fp8>(side, kv.slots, entries[i], head);
        store_pack(codes + columns[i] * side.cache_column_stride, Quantizer<Fp8>(scale)(x[i]));
        if (kv.stats) stats.observe<Fp8>(x[i], scale);
      } else if (kv.stats && (head | columns[i]) == 0) {
        uncount_token(kv.stats, is_padding(kv.slots, entries[i]));
      }
    }
  }
}

__device__ void write_values(const Plan& plan, uint32_t block) {
  with_type(plan.work.kv.float_type, [&](auto real) {
    using T = decltype(real);
    if constexpr (sizeof(T) == 2) {
      if (plan.is_packed) return write_values<T, kKvPackWidth>(plan, block);
    }
    write_values<T, 1>(plan, block);
  });
}

template <int kWidth>
__global__ void __launch_bounds__(Block<kWidth>::kThreads, Block<kWidth>::kResident)
    shape_kernel(const __grid_constant__ Plan plan) {
  const uint32_t shaping_blocks = plan.query_blocks + plan.key_blocks;
  if (blockIdx.y >= shaping_blocks) return write_values(plan, blockIdx.y - shaping_blocks);
  const bool is_key = blockIdx.y >= plan.query_blocks;
  shape_rows<kWidth>(plan, is_key ? kKey : kQuery, blockIdx.y - is_key * plan.query_blocks);
}

bool is_packed(const HeadRows& rows) {
  return rows.column_stride == 1 && (rows.token_stride | rows.head_stride) % kKvPackWidth == 0 &&
         reinterpret_cast<uintptr_t>(rows.data) % kVectorBytes == 0;
}

template <int kWidth>
cudaError_t launch_shape(const ShapeParams& params, Queue queue) {
  using Shared = Block<kWidth>;
  const auto& [query, key] = params.sides;
  const KvCacheParams& kv = params.kv;
  const DeviceTraits& device = device_traits(queue.device);
  const bool is_cached = key.form == ShapedForm::kCache;

  Plan plan{params};
  plan.is_packed = bytes_of(kv.float_type) == 2 && kv.sides[0].head_size % kKvPackWidth == 0 &&
                   is_packed(query.input) && is_packed(query.output) && is_packed(key.input) &&
                   (is_cached ? splits_into_packs(kv) : is_packed(key.output));
  plan.stages_tables = sizeof(Shared) <= device.shared_bytes_per_block;

  // One wave of blocks, so that each pays for its tables once.
  constexpr int kMaxGridY = 65535;
  const int wave = device.multiprocessors * Shared::kResident;
  const int64_t blocks = std::clamp(wave / kv.heads - 1, 1, kMaxGridY / 2);
  const int64_t query_rows = kv.tokens * query.group;
  plan.rows_per_block = ceil_div(query_rows + kv.tokens, blocks * Shared::kRows) * Shared::kRows;
  plan.query_blocks = ceil_div(query_rows, plan.rows_per_block);
  plan.key_blocks = ceil_div(kv.tokens, plan.rows_per_block);

  const LaunchShape shape{dim3(kv.heads, plan.query_blocks + plan.key_blocks * (1 + is_cached)),
                          dim3(Shared::kThreads), Residency::kBlock,
                          plan.stages_tables ? sizeof(Shared) : offsetof(Shared, mixing)};
  constexpr size_t kSharedBytesWithoutAsking = 48 * 1024;
  if (shape.shared_bytes > kSharedBytesWithoutAsking) {
    const cudaError_t status = cudaFuncSetAttribute(
        shape_kernel<kWidth>, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes);
    if (status != cudaSuccess) return status;
  }
  return launch(shape_kernel<kWidth>, shape, plan, queue);
}

}  // namespace

cudaError_t shape_qk(const ShapeParams& params, Queue queue) {
  if (params.kv.tokens == 0) return cudaSuccess;
  const int width = shape_width(params.kv.sides[0].head_size);
  if (width == 64) return launch_shape<64>(params, queue);
  return width == 128 ? launch_shape<128>(params, queue) : launch_shape<256>(params, queue);
}

}  // namespace kvq
