// Gives the tests the launch heuristics, as C functions that fill an array of numbers.
#include <iterator>

#include "kernels/attention/heuristics.h"
#include "kernels/quantize/dynamic_heuristics.h"
#include "kernels/quantize/matrix_heuristics.h"
#include "kernels/shape/heuristics.h"
#include "kernels/write/heuristics.h"

using namespace kvq;

namespace {

template <typename... Numbers>
void report(int64_t* out, const LaunchConfig& config, Numbers... numbers) {
  const auto& [grid, block, residency, bytes, most_bytes, starts_early] = config;
  const int64_t all[] = {grid.x,         grid.y,         grid.z,
                         block.x,        block.y,        block.z,
                         int64_t(bytes), int(residency), int64_t(numbers)...};
  std::copy(std::begin(all), std::end(all), out);
}

}  // namespace

extern "C" {

uint64_t divide_32(uint64_t n, uint64_t divisor) { return FastDivisor<int32_t>(divisor).divide(n); }

uint64_t divide_64(uint64_t n, uint64_t divisor) { return FastDivisor<int64_t>(divisor).divide(n); }

void write_plan(int64_t* out, const DeviceTraits*, int64_t tokens, int64_t heads, int64_t size) {
  KvCacheParams params{};
  params.tokens = tokens;
  params.heads = heads;
  params.sides[0].head_size = size;
  report(out, kv_launch_config(params, kKvPackWidth));
}

void shape_plan(int64_t* out, const DeviceTraits* device, int64_t tokens, int64_t heads,
                int64_t group, int64_t size, int64_t rounds_query, int64_t bytes_with_tables) {
  ShapeParams params{};
  params.kv.tokens = tokens;
  params.kv.heads = heads;
  params.kv.float_type = FloatType::kBFloat16;
  for (KvSide& side : params.kv.sides) {
    side.head_size = size;
    side.column_stride = side.cache_column_stride = 1;
  }
  const HeadRows rows{nullptr, 0, 0, 1};
  const ShapedForm form = rounds_query ? ShapedForm::kCodes : ShapedForm::kUnrounded;
  params.sides[0] = {rows, rows, form, uint32_t(group)};
  params.sides[1] = {rows, rows, ShapedForm::kCache, 1};
  const auto [plan, config, is_decode] = plan_shaping(params, *device, bytes_with_tables, 1024);
  report(out, config, is_decode, plan.rows_per_block, plan.query_blocks, plan.key_blocks,
         plan.values_per_block);
}

void attention_plan(int64_t* out, const DeviceTraits* device, int64_t sequences, int64_t heads,
                    int64_t rows, int64_t size, int64_t max_length, int64_t is_combine) {
  AttentionParams params{};
  params.kv.sequences = sequences;
  params.kv.heads = heads;
  params.kv.max_length = max_length;
  params.kv.sides[0].head_size = params.kv.sides[1].head_size = size;
  params.sliding_window = kNoSlidingWindow;
  params.query_tokens = 1;
  params.group = rows;
  const auto [plan, attend, combine, bytes, uses_wgmma] = plan_attention(params, 0, *device);
  report(out, is_combine ? combine : attend, plan.sequences, bytes, combine.starts_early,
         uses_wgmma, plan.block_rows);
}

void dynamic_plan(int64_t* out, const DeviceTraits* device, int64_t packs, int64_t partitioned) {
  const DynamicLaunch plan = plan_dynamic(packs, true, *device, [=] { return partitioned; });
  report(out, plan.config, plan.packs_per_block);
}

void token_plan(int64_t* out, const DeviceTraits* device, int64_t rows, int64_t packs) {
  report(out, plan_tokens(rows, packs, *device).config);
}

void channel_plan(int64_t* out, const DeviceTraits* device, int64_t rows, int64_t packs) {
  const dim3 block = column_max_block(rows, packs, 4);
  report(out, {dim3(1), block}, row_splits(rows, packs, block, *device), kChannelScratchBytes);
}
}
