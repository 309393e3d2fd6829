// Checks a kvq4 cache, as kvq_plugin/ops/cache/kvq4.py does, and describes its steps.
#pragma once

#include "bindings/kv_transfer.h"

namespace kvq {

constexpr int kKvq4ValuesPerByte = 2;

inline void require_whole_words(const Named& rows) {
  const Tensor& tensor = rows.tensor;
  int64_t bytes = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim)
    bytes |= tensor.size(dim) > 1 ? tensor.stride(dim) * tensor.element_size() : 0;
  require(tensor.strides().back() == 1 && bytes % 4 == 0, "each head of ", rows.name,
          " must be whole, aligned words of 4 bytes");
}

inline PagedCache<int64_t> describe_steps(const Tensor& key_cache, const Tensor& value_cache,
                                          const Tensor& steps) {
  require_one_gpu({{"key_cache", key_cache}, {"value_cache", value_cache}, {"steps", steps}});
  const auto sizes = key_cache.sizes();
  const int64_t dims = sizes.size();
  require(key_cache.scalar_type() == ScalarType::Byte && (dims == 3 || dims == 4),
          "with steps, key_cache must be uint8 [slots, heads, head_size / 2]");
  const int64_t head_size = kKvq4ValuesPerByte * sizes.back();
  require(64 <= head_size && head_size <= 256 && head_size % kKvPackWidth == 0,
          "kvq4 holds heads whose size is a multiple of 8, from 64 to 256, not ", head_size);
  bool is_alike = value_cache.scalar_type() == ScalarType::Byte && value_cache.dim() == dims;
  for (int64_t dim = 0; is_alike && dim < dims; ++dim) {
    is_alike = value_cache.size(dim) == sizes[dim] &&
               (sizes[dim] <= 1 || value_cache.stride(dim) == key_cache.stride(dim));
  }
  require(is_alike, "value_cache must have the dtype, shape and strides of key_cache");
  require(steps.scalar_type() == ScalarType::Half && steps.dim() == dims &&
              std::equal(sizes.begin(), sizes.end() - 1, steps.sizes().begin()) &&
              steps.size(dims - 1) == 2,
          "steps must be float16, with a pair for each slot and head of key_cache");
  require(steps.numel() > 0, "a kvq4 cache must have a slot");
  require_whole_words({"key_cache", key_cache});
  require_whole_words({"value_cache", value_cache});
  require_whole_words({"steps", steps});
  return describe_cache(steps);
}

}  // namespace kvq
