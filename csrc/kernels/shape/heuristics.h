// How a shaping launch divides its work.
//
// A block serves one KV head, blockIdx.x, in one job: shaping some of its Q, its K or a copy of
// either, or writing some of its V. Q's rows count the head's group, token by token.
#pragma once

#include "common/launch_config.h"
#include "kernels/shape/shape_qk.h"

namespace kvq {

constexpr int kTileRows = 16;

constexpr int decode_warps(int width) { return width / kPanelWidth / 2; }
constexpr int prefill_warps(int width) { return width <= 128 ? 8 : 4; }
constexpr int prefill_residency(int width) { return width <= 128 ? 2 : 1; }  // blocks on an SM

struct ShapePlan {
  ShapeParams work;
  uint32_t rows_per_block, query_blocks, key_blocks, shaping_blocks, values_per_block;
  FastDivisor<> by_group;  // Q's
  bool is_packed;          // every row is 16-bit, and splits into whole aligned packs
  bool stages_tables;      // shared memory has room for them
};

struct ShapeLaunch {
  ShapePlan plan;
  LaunchConfig config;
  bool is_decode;  // which of the two kernels
};

inline bool is_packed(const ShapeParams& params) {
  const auto& [query, key, key_copy, query_copy] = params.sides;
  const KvCacheParams& kv = params.kv;
  return bytes_of(kv.float_type) == 2 && kv.sides[0].head_size % kKvPackWidth == 0 &&
         is_packed(query.input) && is_packed(query.output) && is_packed(key.input) &&
         (!key_copy.output.data || is_packed(key_copy.output)) &&
         (!query_copy.output.data || is_packed(query_copy.output)) &&
         (key.form == ShapedForm::kCache ? splits_into_packs(kv) : is_packed(key.output));
}

// As few tiles as give each block a multiprocessor to itself. Past that, as many whole rounds of
// tiles as make one wave of blocks, so that each loads its tables once.
inline uint32_t prefill_rows_per_block(int64_t rows, int heads, int width, int multiprocessors) {
  const int round = prefill_warps(width) * kTileRows;
  const auto share = [&](int blocks) { return ceil_div(rows, std::max(blocks / heads - 1, 1)); };
  const int64_t alone = share(multiprocessors);
  if (alone <= round) return ceil_div(alone, kTileRows) * kTileRows;
  return ceil_div(share(multiprocessors * prefill_residency(width)), round) * round;
}

inline bool has(const ShapeParams& params, ShapedRows copy) {
  return params.sides[copy].output.data;
}

// Shares out the rows, and returns the grid.
inline dim3 divide(ShapePlan& plan, uint32_t rows_per_block) {
  const auto& [kv, sides, tables, vector_scales] = plan.work;
  plan.rows_per_block = rows_per_block;
  plan.query_blocks = ceil_div(kv.tokens * sides[0].group, rows_per_block);
  plan.key_blocks = ceil_div(kv.tokens, rows_per_block);
  plan.shaping_blocks = (1 + has(plan.work, kQueryCopy)) * plan.query_blocks +
                        (1 + has(plan.work, kKeyCopy)) * plan.key_blocks;

  // V's blocks are short and come last, to fill the gaps that the others leave.
  constexpr uint32_t kValuesPerBlock = 128, kMaxValueBlocks = 1 << 15;
  plan.values_per_block = std::max<int64_t>(std::min(rows_per_block, kValuesPerBlock),
                                            ceil_div(kv.tokens, kMaxValueBlocks));
  const bool has_values = sides[1].form == ShapedForm::kCache;
  const uint32_t value_blocks = has_values ? ceil_div(kv.tokens, plan.values_per_block) : 0;
  return dim3(kv.heads, plan.shaping_blocks + value_blocks);
}

// The two sizes are the prefill kernel's shared memory, with and without the tables.
inline ShapeLaunch plan_shaping(const ShapeParams& params, const DeviceTraits& device,
                                int bytes_with_tables, int bytes_without) {
  const KvCacheParams& kv = params.kv;
  const int width = shape_width(kv.sides[0].head_size);
  const int64_t rows = kv.tokens * ((1 + has(params, kQueryCopy)) * params.sides[0].group + 1 +
                                    has(params, kKeyCopy));
  ShapePlan plan{params};
  plan.by_group = FastDivisor<>(params.sides[0].group);
  plan.is_packed = traits_of(kv.format).has_vector_scales || is_packed(params);

  // The decode kernel fetches its tables for each tile, which pays only while the tiles are few.
  // Unrounded Q and narrow heads have smaller tables.
  const bool rounds_query = params.sides[kQuery].form != ShapedForm::kUnrounded;
  const int blocks_per_multiprocessor = rounds_query ? 2 : 1024 / width;
  if (plan.is_packed &&
      rows * kv.heads <= device.multiprocessors * blocks_per_multiprocessor * kTileRows) {
    const dim3 grid = divide(plan, kTileRows);
    return {plan, {grid, dim3(decode_warps(width) * kWarpSize)}, true};
  }

  plan.stages_tables = bytes_with_tables <= device.shared_bytes_per_block;
  const int bytes = plan.stages_tables ? bytes_with_tables : bytes_without;
  const dim3 grid =
      divide(plan, prefill_rows_per_block(rows, kv.heads, width, device.multiprocessors));
  const dim3 block(prefill_warps(width) * kWarpSize);
  return {plan, {grid, block, Residency::kBlock, size_t(bytes), bytes}, false};
}

}  // namespace kvq
