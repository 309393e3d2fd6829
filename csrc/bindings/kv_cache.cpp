#include <torch/csrc/stable/library.h>

#include "bindings/kv_transfer.h"
#include "bindings/run.h"

namespace kvq {
namespace {

void write_kv_op(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, Tensor slots,
                 Tensor k_scale, Tensor v_scale, int64_t skip_slot, std::optional<Tensor> stats) {
  const auto [params, device] =
      describe_write(key, value, key_cache, value_cache, slots, k_scale, v_scale, skip_slot, stats);
  run(write_kv, params, device);
}

void downcast_fp8_op(Tensor k, Tensor v, Tensor k_out, Tensor v_out, Tensor k_scale, Tensor v_scale,
                     Tensor loc, int64_t mult, int64_t offset) {
  require(mult >= 1 && mult <= kMaxCount, "mult must be from 1 to 2^31 - 1, not ", mult);
  require(offset >= -kMaxCount && offset <= kMaxCount, "offset must be within 2^31 - 1 of 0, not ",
          offset);
  const auto [params, device] = describe({{"k", k}, {"k_out", k_out}, {"k_scale", k_scale}},
                                         {{"v", v}, {"v_out", v_out}, {"v_scale", v_scale}},
                                         {"loc", loc}, kNoSkip, mult, offset);
  require_no_overlap(k_out, "k_out");
  require_no_overlap(v_out, "v_out");
  run(write_kv, params, device);
}

const int32_t* table_column(const Named& column, const Tensor& cache) {
  require_one_gpu({{"key_cache", cache}, column});
  const Tensor& tensor = column.tensor;
  require(tensor.scalar_type() == ScalarType::Int && tensor.dim() == 1 && tensor.is_contiguous() &&
              tensor.numel() <= kMaxCount,
          column.name, " must be a contiguous vector of int32");
  return static_cast<const int32_t*>(tensor.data_ptr());
}

void append_paged_kv_op(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache,
                        Tensor batch_indices, Tensor positions, Tensor kv_indices, Tensor kv_indptr,
                        Tensor k_scale, Tensor v_scale) {
  auto [params, device] =
      describe({{"key", key}, {"key_cache", key_cache}, {"k_scale", k_scale}},
               {{"value", value}, {"value_cache", value_cache}, {"v_scale", v_scale}},
               {"batch_indices", batch_indices});
  require_no_overlap(key_cache, "key_cache");
  require_no_overlap(value_cache, "value_cache");
  require(key_cache.dim() == 4 && key_cache.size(1) > 0 && key_cache.size(1) <= kMaxCount,
          "key_cache must have pages");
  params.slots.table = {
      .sequences = table_column({"batch_indices", batch_indices}, key_cache),
      .positions = table_column({"positions", positions}, key_cache),
      .pages = table_column({"kv_indices", kv_indices}, key_cache),
      .starts = table_column({"kv_indptr", kv_indptr}, key_cache),
      .page_count = uint32_t(kv_indices.numel()),
      .sequence_count = uint32_t(kv_indptr.numel() - 1),
      .page_size = FastDivisor<>(key_cache.size(1)),
  };
  require(positions.numel() == params.tokens, "positions must be as long as batch_indices");
  require(kv_indptr.numel() > 0, "kv_indptr must not be empty");
  run(write_kv, params, device);
}

void read_kv_op(Tensor key_cache, Tensor value_cache, Tensor slots, Tensor k_scale, Tensor v_scale,
                Tensor key, Tensor value) {
  const auto [params, device] = describe(
      {{"key", key}, {"key_cache", key_cache}, {"k_scale", k_scale}},
      {{"value", value}, {"value_cache", value_cache}, {"v_scale", v_scale}}, {"slots", slots});
  require_no_overlap(key, "key");
  require_no_overlap(value, "value");
  run(read_kv, params, device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvq, CUDA, library) {
  library.impl("write_kv", TORCH_BOX(&write_kv_op));
  library.impl("downcast_fp8", TORCH_BOX(&downcast_fp8_op));
  library.impl("append_paged_kv", TORCH_BOX(&append_paged_kv_op));
  library.impl("read_kv", TORCH_BOX(&read_kv_op));
}

}  // namespace kvq
