// Checks a cache that is read through a block table, and its recent window, and describes them.
#pragma once

#include "bindings/paged_cache.h"
#include "cache/paged_sequences.h"
#include "cache/recent_window.h"

namespace kvq {

constexpr int64_t kMaxReadHeadSize = 512, kMaxSequenceLength = int64_t{1} << 30;

// Each row must start at a multiple of `width` elements, and have no gaps.
inline void require_aligned_rows(const Named& rows, int64_t width) {
  const Tensor& tensor = rows.tensor;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t counts = reinterpret_cast<uintptr_t>(tensor.data_ptr()) / tensor.element_size();
  for (size_t dim = 0; dim + 1 < sizes.size(); ++dim) counts |= sizes[dim] > 1 ? strides[dim] : 0;
  require(tensor.numel() == 0 || (strides.back() == 1 && counts % width == 0), rows.name,
          " must have contiguous channels, and each head must start at a multiple of ", width,
          " elements");
}

inline HeadRows describe_rows(const Named& rows, int width) {
  require_aligned_rows(rows, width);
  return {rows.tensor.data_ptr(), rows.tensor.stride(0), rows.tensor.stride(1)};
}

inline void require_like(const Named& rows, const Named& model, int64_t tokens, int64_t heads,
                         int64_t head_size) {
  require_one_gpu({model, rows});
  const auto sizes = rows.tensor.sizes();
  require(sizes.size() == 3 && sizes[0] == tokens && sizes[1] == heads && sizes[2] == head_size,
          rows.name, " must be [", tokens, ", ", heads, ", ", head_size, "], not ",
          ShapeOf{rows.tensor});
  require(rows.tensor.scalar_type() == model.tensor.scalar_type(), rows.name,
          " must have the dtype of ", model.name);
}

// Of a cache, or of new K or V.
inline void require_readable_heads(const Named& rows, int64_t extra_channels = 0) {
  const auto sizes = rows.tensor.sizes();
  const bool is_empty = std::find(sizes.begin() + 1, sizes.end(), 0) != sizes.end();
  require(!is_empty && sizes.back() <= kMaxReadHeadSize + extra_channels &&
              sizes.back() % kKvPackWidth == 0,
          rows.name, " must have heads whose size is a multiple of 8, up to 512, not ",
          ShapeOf{rows.tensor});
}

// A contiguous int32 tensor of this shape.
template <typename As = int32_t>
As* integers(const Named& tensor, std::initializer_list<int64_t> shape, const Named& beside) {
  require_one_gpu({beside, tensor});
  const auto sizes = tensor.tensor.sizes();
  std::string wanted;
  const bool fits = tensor.tensor.scalar_type() == ScalarType::Int &&
                    tensor.tensor.is_contiguous() &&
                    std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()) &&
                    reinterpret_cast<uintptr_t>(tensor.tensor.data_ptr()) % alignof(As) == 0;
  if (!fits) {
    for (const int64_t size : shape) wanted += (wanted.empty() ? "" : ", ") + std::to_string(size);
  }
  require(fits, tensor.name, " must be contiguous int32 [", wanted, "], not ",
          tensor.tensor.scalar_type(), " ", ShapeOf{tensor.tensor});
  return static_cast<As*>(tensor.tensor.data_ptr());
}

inline CachedSide describe_cached_side(const Named& cache, const Named& scale, FormatTraits format,
                                       int64_t extra_channels = 0) {
  const auto sizes = cache.tensor.sizes();
  require(sizes.size() == 3 || sizes.size() == 4, cache.name,
          " must be [slots, heads, head_size] or [blocks, block_size, heads, head_size], not ",
          ShapeOf{cache.tensor});
  const int64_t heads = sizes[sizes.size() - 2], head_size = sizes.back() * format.values_per_byte;
  if (format.values_per_byte == 1) {
    require_readable_heads(cache, extra_channels);
    require_aligned_rows(cache, kKvPackWidth);
  }
  return {describe_cache(cache.tensor), static_cast<const float*>(scale.tensor.data_ptr()),
          int(scale_stride(scale, heads)), int(head_size)};
}

// kvq.decode_mla checks what a user gives.
inline void require_latent(const PagedSequences& kv) {
  const auto& [key, value] = kv.sides;
  const int rope_size = key.head_size - value.head_size;
  require(!traits_of(kv.format).has_vector_scales && key.cache.data == value.cache.data &&
              (value.head_size == 256 || value.head_size == 512) && 0 <= rope_size &&
              rope_size <= kRopeWidth,
          "value_cache must be the latent of key_cache's FP8 rows");
}

inline PagedSequences describe_sequences(const CacheArguments& cache, const Tensor& block_table,
                                         bool is_latent = false) {
  const auto& [format_id, key_cache, value_cache, k_scale, v_scale, vector_scales] = cache;
  require_one_gpu({{"key_cache", key_cache},
                   {"value_cache", value_cache},
                   {"block_table", block_table},
                   {"k_scale", k_scale},
                   {"v_scale", v_scale}});
  const CheckedCache checked = check_cache(cache);
  PagedSequences kv{};
  kv.format = checked.format;
  kv.is_latent = is_latent;
  kv.vector_scales = checked.vector_scales;
  kv.sides[0] = describe_cached_side({"key_cache", key_cache}, {"k_scale", k_scale},
                                     traits_of(kv.format), is_latent * kRopeWidth);
  kv.sides[1] = describe_cached_side({"value_cache", value_cache}, {"v_scale", v_scale},
                                     traits_of(kv.format));
  require_same_slots({"key_cache", key_cache}, {"value_cache", value_cache});
  if (is_latent) require_latent(kv);
  require(block_table.scalar_type() == ScalarType::Int && block_table.dim() == 2 &&
              (block_table.stride(1) == 1 || block_table.size(1) <= 1),
          "block_table must be int32 [batch, pages] with contiguous rows, not ",
          block_table.scalar_type(), " ", ShapeOf{block_table});
  const int64_t page_size = key_cache.dim() == 4 ? key_cache.size(1) : 1;
  kv.heads = key_cache.size(key_cache.dim() - 2);
  kv.block_table = static_cast<const int32_t*>(block_table.data_ptr());
  kv.table_stride = block_table.stride(0);
  kv.sequences = block_table.size(0);
  kv.max_length = std::min(block_table.size(1) * page_size, kMaxSequenceLength);
  kv.page_size = FastDivisor<>(std::min(page_size, kMaxSequenceLength));
  kv.page_count = std::min(key_cache.size(0), kMaxCount);
  return kv;
}

inline RecentRing describe_ring(const Tensor& ring, const std::optional<Tensor>& scales,
                                const Named& beside, const PagedSequences& kv) {
  require_one_gpu({beside, {"recent", ring}});
  require(scales.has_value() == traits_of(kv.format).has_vector_scales,
          "recent must come from RecentWindow for this cache's format");
  const int64_t heads = kv.heads,
                head_size = std::max(kv.sides[0].head_size, kv.sides[1].head_size);
  const auto sizes = ring.sizes();
  const int64_t width = head_size / traits_of(kv.format).values_per_byte;
  require(ring.scalar_type() == ScalarType::Byte && ring.is_contiguous() && sizes.size() == 6 &&
              sizes[1] == heads && sizes[2] > 0 && sizes[2] <= 65535 && sizes[3] == 2 &&
              sizes[4] == 2 - kv.is_latent && sizes[5] == width &&
              reinterpret_cast<uintptr_t>(ring.data_ptr()) % kKvPackWidth == 0,
          "recent must come from RecentWindow for these heads");
  if (scales) {
    require_one_gpu({beside, {"recent_scales", *scales}});
    require(scales->scalar_type() == ScalarType::Half && scales->is_contiguous() &&
                scales->dim() == 4 &&
                std::equal(sizes.begin(), sizes.begin() + 3, scales->sizes().begin()) &&
                scales->size(3) == 2 &&
                reinterpret_cast<uintptr_t>(scales->data_ptr()) % kVectorScalePairBytes == 0,
            "recent must come from RecentWindow for these heads");
  }
  return {static_cast<char*>(ring.data_ptr()),
          scales ? static_cast<char*>(scales->data_ptr()) : nullptr,
          int(sizes[0]),
          int(heads),
          int(sizes[2]),
          int(width) >> kv.is_latent,
          FastDivisor<>(sizes[2])};
}

}  // namespace kvq
