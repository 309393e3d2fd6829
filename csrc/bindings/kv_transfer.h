// Checks K, V, their caches and their slots, and describes them to a kernel.
#pragma once

#include <algorithm>
#include <optional>

#include "bindings/checks.h"
#include "cache/kv_cache.h"

namespace kvq {

constexpr int64_t kMaxCount = INT32_MAX;  // of tokens, and of values in one token
constexpr int64_t kNoSkip = -1;

struct SideArguments {
  Named rows, cache, scale;
  int values_per_byte = 1;
};

inline int64_t scale_stride(const Named& scale, int64_t heads) {
  require_float32(scale.tensor, scale.name);
  if (scale.tensor.numel() == 1) return 0;
  const auto sizes = scale.tensor.sizes();
  const auto head_dim = std::find(sizes.begin(), sizes.end(), heads);
  require(scale.tensor.numel() == heads && head_dim != sizes.end(), scale.name,
          " must have 1 element or one for each of ", heads, " heads, not shape ",
          ShapeOf{scale.tensor});
  return scale.tensor.stride(head_dim - sizes.begin());
}

inline void require_head_rows(const Named& rows) {
  const auto sizes = rows.tensor.sizes();
  require(sizes.size() == 3 && sizes[1] > 0 && sizes[2] > 0, rows.name,
          " must be [tokens, heads, head_size], not ", ShapeOf{rows.tensor});
}

// Of [slots, heads, ...] or [pages, page_size, heads, ...].
inline PagedCache<int64_t> describe_cache(const Tensor& cache) {
  const auto sizes = cache.sizes(), strides = cache.strides();
  const bool paged = sizes.size() == 4 && sizes[1] > 1;
  const int64_t bytes = cache.element_size();
  return {
      .data = static_cast<char*>(cache.data_ptr()),
      .head_stride = strides[sizes.size() - 2] * bytes,
      .slot_stride = strides[paged ? 1 : 0] * bytes,
      .page_gap = paged ? (strides[0] - sizes[1] * strides[1]) * bytes : 0,
  };
}

inline KvSide describe_side(const SideArguments& side, int64_t tokens) {
  const Tensor &rows = side.rows.tensor, &cache = side.cache.tensor;
  const auto sizes = rows.sizes(), strides = rows.strides();
  const auto cache_sizes = cache.sizes(), cache_strides = cache.strides();
  require_head_rows(side.rows);
  require(sizes[0] >= tokens, side.rows.name, " has ", sizes[0], " tokens for ", tokens, " slots");
  require(tokens <= kMaxCount && sizes[1] * sizes[2] <= kMaxCount, side.rows.name,
          " must have under 2^31 tokens, of under 2^31 values each");

  const size_t dims = cache_sizes.size();
  const int64_t bytes = sizes[2] / side.values_per_byte;
  require((dims == 3 || dims == 4) && cache_sizes[dims - 2] == sizes[1] &&
              cache_sizes[dims - 1] * side.values_per_byte == sizes[2],
          side.cache.name, " must be [slots, ", sizes[1], ", ", bytes, "] or [blocks, block_size, ",
          sizes[1], ", ", bytes, "], not ", ShapeOf{cache});
  return {
      .rows = rows.data_ptr(),
      .cache = describe_cache(cache),
      .scale = static_cast<const float*>(side.scale.tensor.data_ptr()),
      .token_stride = strides[0],
      .head_stride = strides[1],
      .scale_stride = scale_stride(side.scale, sizes[1]),
      .head_size = sizes[2],
      .column_stride = strides[2],
      .cache_column_stride = cache_strides[dims - 1],
  };
}

inline SlotMap describe_slots(const Tensor& slots, const Tensor& cache, int64_t skipped,
                              int64_t multiplier, int64_t offset) {
  const int64_t block_size = cache.dim() == 4 ? cache.size(1) : 1;
  const int64_t last_slot = cache.size(0) * block_size - 1;
  return {
      .entries = slots.data_ptr(),
      .stride = slots.stride(0),
      .skipped = skipped,
      // Bounds on the entries, not on their slots: a huge entry's product could wrap into range.
      .first = offset < 0 ? (multiplier - 1 - offset) / multiplier : 0,
      .last = offset <= last_slot ? (last_slot - offset) / multiplier : -1,
      .multiplier = multiplier,
      .offset = offset,
      .capacity = last_slot + 1,
      .page_size = FastDivisor<int64_t>(std::max<int64_t>(block_size, 1)),
      .is_int64 = slots.scalar_type() == ScalarType::Long,
      .table = {},
  };
}

// Null without statistics. They must be on the device of `beside`.
inline int64_t* describe_stats(const std::optional<Tensor>& stats, const Named& beside,
                               int64_t heads) {
  if (!stats) return nullptr;
  require_one_gpu({beside, {"stats", *stats}});
  require(stats->scalar_type() == ScalarType::Long && stats->dim() == 1 && stats->is_contiguous() &&
              stats->numel() == stats_size(heads),
          "stats must come from WriteStats(heads=", heads, ")");
  return static_cast<int64_t*>(stats->data_ptr());
}

// Of two FP8 caches, by their dtype.
inline FormatId common_format(const Named& k, const Named& v) {
  const Fp8Type type = fp8_type_of(k.tensor.scalar_type(), k.name);
  require(fp8_type_of(v.tensor.scalar_type(), v.name) == type, v.name,
          " must have the FP8 format of ", k.name);
  return format_of(type);
}

inline void require_same_slots(const Named& k, const Named& v) {
  const auto k_sizes = k.tensor.sizes(), v_sizes = v.tensor.sizes();
  require(std::equal(k_sizes.begin(), k_sizes.end() - 1, v_sizes.begin(), v_sizes.end() - 1),
          v.name, " must have the slots and heads of ", k.name, ": ", ShapeOf{v.tensor},
          " against ", ShapeOf{k.tensor});
}

struct Transfer {
  KvCacheParams params;
  int device;
};

inline Transfer describe(const SideArguments& k, const SideArguments& v, const Named& slots,
                         int64_t skipped = kNoSkip, int64_t multiplier = 1, int64_t offset = 0) {
  const int device = require_one_gpu({k.cache, v.cache, k.rows, v.rows, slots, k.scale, v.scale});
  const ScalarType slot_type = slots.tensor.scalar_type();
  require(
      slots.tensor.dim() == 1 && (slot_type == ScalarType::Int || slot_type == ScalarType::Long),
      slots.name, " must be a vector of int32 or int64, not ", slot_type, " ",
      ShapeOf{slots.tensor});

  KvCacheParams params{};
  params.tokens = slots.tensor.size(0);
  params.float_type = float_type_of(k.rows.tensor, k.rows.name);
  params.format = common_format(k.cache, v.cache);
  require(float_type_of(v.rows.tensor, v.rows.name) == params.float_type, v.rows.name,
          " must have the dtype of ", k.rows.name);

  params.sides[0] = describe_side(k, params.tokens);
  params.sides[1] = describe_side(v, params.tokens);
  require_same_slots(k.cache, v.cache);
  params.heads = k.rows.tensor.size(1);
  params.slots = describe_slots(slots.tensor, k.cache.tensor, skipped, multiplier, offset);
  return {params, device};
}

inline Transfer describe_write(const Tensor& key, const Tensor& value, const Tensor& key_cache,
                               const Tensor& value_cache, const Tensor& slots,
                               const Tensor& k_scale, const Tensor& v_scale, int64_t skip_slot,
                               const std::optional<Tensor>& stats, int values_per_byte = 1) {
  auto [params, device] = describe(
      {{"key", key}, {"key_cache", key_cache}, {"k_scale", k_scale}, values_per_byte},
      {{"value", value}, {"value_cache", value_cache}, {"v_scale", v_scale}, values_per_byte},
      {"slots", slots}, skip_slot);
  require_no_overlap(key_cache, "key_cache");
  require_no_overlap(value_cache, "value_cache");
  params.stats = describe_stats(stats, {"key_cache", key_cache}, params.heads);
  return {params, device};
}

}  // namespace kvq
