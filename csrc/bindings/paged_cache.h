// Checks a paged cache against its format, as kvq_plugin/ops/cache/view.py does.
#pragma once

#include "bindings/kv_transfer.h"

namespace kvq {

// The arguments by which every op is given a cache.
struct CacheArguments {
  int64_t format_id;
  const Tensor &key, &value, &k_scale, &v_scale;
  const std::optional<Tensor>& vector_scales;
};

struct CheckedCache {
  FormatId format;
  PagedCache<int64_t> vector_scales;  // null if the format has none
};

inline void require_whole_words(const Named& rows) {
  const Tensor& tensor = rows.tensor;
  int64_t bytes = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim)
    bytes |= tensor.size(dim) > 1 ? tensor.stride(dim) * tensor.element_size() : 0;
  require(tensor.strides().back() == 1 && bytes % 4 == 0, "each head of ", rows.name,
          " must be whole, aligned words of 4 bytes");
}

// `steps` is the vector scales' name in the public API.
inline PagedCache<int64_t> describe_kvq4_scales(const Tensor& key_cache, const Tensor& value_cache,
                                                const Tensor& scales) {
  require_one_gpu({{"key_cache", key_cache}, {"value_cache", value_cache}, {"steps", scales}});
  const auto sizes = key_cache.sizes();
  const int64_t dims = sizes.size();
  require(key_cache.scalar_type() == ScalarType::Byte && (dims == 3 || dims == 4),
          "with steps, key_cache must be uint8 [slots, heads, head_size / 2]");
  const int64_t head_size = traits_of(FormatId::kKvq4).values_per_byte * sizes.back();
  require(64 <= head_size && head_size <= 256 && head_size % kKvPackWidth == 0,
          "kvq4 holds heads whose size is a multiple of 8, from 64 to 256, not ", head_size);
  bool is_alike = value_cache.scalar_type() == ScalarType::Byte && value_cache.dim() == dims;
  for (int64_t dim = 0; is_alike && dim < dims; ++dim) {
    is_alike = value_cache.size(dim) == sizes[dim] &&
               (sizes[dim] <= 1 || value_cache.stride(dim) == key_cache.stride(dim));
  }
  require(is_alike, "value_cache must have the dtype, shape and strides of key_cache");
  require(scales.scalar_type() == ScalarType::Half && scales.dim() == dims &&
              std::equal(sizes.begin(), sizes.end() - 1, scales.sizes().begin()) &&
              scales.size(dims - 1) == 2,
          "steps must be float16, with a pair for each slot and head of key_cache");
  require(scales.numel() > 0, "a kvq4 cache must have a slot");
  require_whole_words({"key_cache", key_cache});
  require_whole_words({"value_cache", value_cache});
  require_whole_words({"steps", scales});
  return describe_cache(scales);
}

inline CheckedCache check_cache(const CacheArguments& cache) {
  require(0 <= cache.format_id && cache.format_id < kFormatCount, "no kernel has the format ",
          cache.format_id);
  const FormatId format{int(cache.format_id)};
  require(cache.vector_scales.has_value() == traits_of(format).has_vector_scales,
          "vector scales must be given exactly where the format has them");
  if (format == FormatId::kKvq4)
    return {format, describe_kvq4_scales(cache.key, cache.value, *cache.vector_scales)};
  require(common_format({"key_cache", cache.key}, {"value_cache", cache.value}) == format,
          "key_cache must have the dtype of its format");
  return {format, {}};
}

}  // namespace kvq
