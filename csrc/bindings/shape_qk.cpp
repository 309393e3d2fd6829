#include "kernels/shape/shape_qk.h"

#include <torch/csrc/stable/library.h>

#include "bindings/paged_cache.h"
#include "bindings/run.h"

namespace kvq {
namespace {

constexpr int64_t kMaxRows = int64_t{1} << 30;

const void* table(const Named& table, ScalarType type, std::initializer_list<int64_t> shape) {
  const Tensor& tensor = table.tensor;
  const auto sizes = tensor.sizes();
  require(tensor.scalar_type() == type && tensor.is_contiguous() &&
              std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()) &&
              reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0,
          table.name, " must come from ShapingTables for the heads of key");
  return tensor.data_ptr();
}

ShapeTables describe_tables(const Tensor& key, const Tensor& offset, const Tensor& gain,
                            const Tensor& mixing, const Tensor& feedback) {
  require_one_gpu({{"key", key},
                   {"offset", offset},
                   {"gain", gain},
                   {"mixing", mixing},
                   {"feedback", feedback}});
  const int64_t heads = key.size(1), width = shape_width(key.size(2));
  require(width > 0, "key's head size must be at most 256, not ", key.size(2));
  return {
      static_cast<const float*>(table({"offset", offset}, ScalarType::Float, {heads, width})),
      static_cast<const float*>(table({"gain", gain}, ScalarType::Float, {heads, 2, width})),
      table({"mixing", mixing}, ScalarType::Half, {heads, 2, width * width}),
      table({"feedback", feedback}, ScalarType::Half, {heads, 2, feedback_weights(width)}),
  };
}

HeadRows rows_of(const Tensor& rows) {
  return {rows.data_ptr(), rows.stride(0), rows.stride(1), rows.stride(2)};
}

HeadRows describe_output(const Named& output, const Named& input) {
  require_one_gpu({input, output});
  require_same_shape(input, output);
  require_no_overlap(output.tensor, output.name);
  return rows_of(output.tensor);
}

ShapeSide describe_query(const Tensor& query, const Tensor& query_out, const Tensor& key,
                         int64_t tokens, bool rounds) {
  require_one_gpu({{"key", key}, {"query", query}});
  require(query.dim() == 3 && query.size(0) >= tokens && query.size(1) > 0 &&
              query.size(1) % key.size(1) == 0 && query.size(2) == key.size(2),
          "query must be [", tokens, " or more, a multiple of ", key.size(1), ", ", key.size(2),
          "], not ", ShapeOf{query});
  require(query.scalar_type() == key.scalar_type(), "query must have the dtype of key");
  const int64_t group = query.size(1) / key.size(1);
  require(tokens * group <= kMaxRows, "query must have at most 2^30 rows for each head of key");
  const bool takes_codes = rounds && query_out.scalar_type() == ScalarType::Float8_e4m3fn;
  require(takes_codes || query_out.scalar_type() == query.scalar_type(),
          "query_out must have the dtype of query, or float8_e4m3fn if it is rounded");
  return {rows_of(query), describe_output({"query_out", query_out}, {"query", query}),
          takes_codes ? ShapedForm::kCodes
          : rounds    ? ShapedForm::kRounded
                      : ShapedForm::kUnrounded,
          uint32_t(group)};
}

ShapeSide describe_copy(const Named& rows, const char* name, const std::optional<Tensor>& copy,
                        uint32_t group = 1) {
  if (!copy) return {};
  require(copy->scalar_type() == rows.tensor.scalar_type(), name, " must have the dtype of ",
          rows.name);
  return {rows_of(rows.tensor), describe_output({name, *copy}, rows), ShapedForm::kUnrounded,
          group};
}

void write_shaped_kv_op(Tensor query, Tensor query_out, bool round_query, Tensor offset,
                        Tensor gain, Tensor mixing, Tensor feedback, Tensor key, Tensor value,
                        int64_t format_id, Tensor key_cache, Tensor value_cache, Tensor k_scale,
                        Tensor v_scale, std::optional<Tensor> vector_scales, Tensor slots,
                        int64_t skip_slot, std::optional<Tensor> stats,
                        std::optional<Tensor> key_copy, std::optional<Tensor> query_copy) {
  const CheckedCache cache =
      check_cache({format_id, key_cache, value_cache, k_scale, v_scale, vector_scales});
  require(cache.format != FormatId::kE5M2, "key_cache must be float8_e4m3fn to hold shaped keys");
  auto [kv, device] = describe_write(key, value, key_cache, value_cache, slots, k_scale, v_scale,
                                     skip_slot, stats, traits_of(cache.format).values_per_byte);
  kv.format = cache.format;
  require(!query_copy || (key_copy && round_query), "query_copy needs key_copy and round_query");
  const ShapeSide queries = describe_query(query, query_out, key, kv.tokens, round_query);
  const ShapeParams params{
      kv,
      {queries,
       {rows_of(key), {}, ShapedForm::kCache, 1},
       describe_copy({"key", key}, "key_copy", key_copy),
       describe_copy({"query", query}, "query_copy", query_copy, queries.group)},
      describe_tables(key, offset, gain, mixing, feedback),
      cache.vector_scales};
  if (cache.format == FormatId::kKvq4) {
    require_no_overlap(*vector_scales, "steps");
    require(!round_query && bytes_of(kv.float_type) == 2 && is_packed(queries.input) &&
                is_packed(queries.output) && is_packed(rows_of(key)) && is_packed(rows_of(value)) &&
                (!key_copy || is_packed(rows_of(*key_copy))),
            "kvq4 takes 16-bit Q, K and V whose heads are contiguous and start at multiples of 8 "
            "elements, and does not round Q");
  }
  run(shape_qk, params, device);
}

void shape_qk_op(Tensor query, Tensor query_out, bool round_query, Tensor offset, Tensor gain,
                 Tensor mixing, Tensor feedback, Tensor key, Tensor key_out, Tensor k_scale,
                 std::optional<Tensor> stats, std::optional<Tensor> key_copy) {
  const int device = require_one_gpu({{"key", key}, {"k_scale", k_scale}});
  KvCacheParams kv{};
  kv.format = FormatId::kE4M3;
  kv.float_type = float_type_of(key, "key");
  require_head_rows({"key", key});
  require(key_out.scalar_type() == key.scalar_type(), "key_out must have the dtype of key");
  kv.tokens = key.size(0);
  kv.heads = key.size(1);
  kv.sides[0].head_size = key.size(2);
  kv.sides[0].scale_stride = scale_stride({"k_scale", k_scale}, kv.heads);
  kv.sides[0].scale = static_cast<const float*>(k_scale.data_ptr());
  kv.stats = describe_stats(stats, {"key", key}, kv.heads);
  const ShapeParams params{
      kv,
      {describe_query(query, query_out, key, kv.tokens, round_query),
       {rows_of(key), describe_output({"key_out", key_out}, {"key", key}), ShapedForm::kRounded, 1},
       describe_copy({"key", key}, "key_copy", key_copy),
       {}},
      describe_tables(key, offset, gain, mixing, feedback),
      {}};
  run(shape_qk, params, device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvq, CUDA, library) {
  library.impl("write_shaped_kv", TORCH_BOX(&write_shaped_kv_op));
  library.impl("shape_qk", TORCH_BOX(&shape_qk_op));
}

}  // namespace kvq
