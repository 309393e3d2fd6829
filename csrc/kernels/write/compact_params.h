// The parameters of the vector write, narrowed to 32 bits.
//
// A small write is all latency, and every instruction between a load and its store shows. From
// 32-bit factors, a 64-bit address takes one instruction a term. What does not fit is written by
// the element kernel instead.
#pragma once

#include <algorithm>
#include <optional>

#include "cache/kv_cache.h"

namespace kvq {

// Strides are in bytes.
struct CompactSide {
  const char* rows;
  char* cache;
  const char* scale;
  uint64_t cache_head_stride;  // spans the whole cache where heads are outermost
  uint32_t token_stride, head_stride, scale_stride, packs;
  int32_t cache_slot_stride, cache_block_gap;
};

struct CompactWriteParams {
  uint32_t tokens, heads;
  const char* entries;
  uint32_t entry_stride, is_int64;
  uint32_t skipped, first, count;  // entries in [first, first + count) are in the cache
  uint32_t multiplier, offset;
  uint32_t block_magic, block_shift;  // slot / block_size == mulhi(slot, magic) >> shift
  int64_t* stats;
  CompactSide sides[2];
  PageTable table;
};

inline std::optional<CompactWriteParams> compact(const KvCacheParams& params, int pack_width) {
  bool fits = true;
  const auto narrow = [&fits](int64_t value) {
    fits &= value == static_cast<int32_t>(value);
    return static_cast<int32_t>(value);
  };

  const SlotMap& slots = params.slots;
  CompactWriteParams result{};
  result.tokens = narrow(params.tokens);
  result.heads = params.heads;
  result.entries = static_cast<const char*>(slots.entries);
  result.entry_stride = narrow(slots.stride * (slots.is_int64 ? 8 : 4));
  result.is_int64 = slots.is_int64;
  result.skipped = narrow(std::max<int64_t>(slots.skipped, -1));
  result.first = narrow(slots.first);
  result.count = std::max(narrow(slots.last + 1) - slots.first, int64_t{0});
  result.multiplier = narrow(slots.multiplier);
  result.offset = narrow(slots.offset);
  result.stats = params.stats;
  result.table = slots.table;

  // The magic number is exact for slots below 2^31.
  narrow(slots.capacity);
  if (const int32_t block_size = narrow(slots.block_size); block_size > 1) {
    result.block_shift = 31 - __builtin_clz(block_size - 1);
    result.block_magic = ((uint64_t{1} << (32 + result.block_shift)) - 1) / block_size + 1;
  }

  const int element = bytes_of(params.float_type);
  for (int index = 0; index < 2; ++index) {
    const KvSide& from = params.sides[index];
    CompactSide& to = result.sides[index];
    to.rows = static_cast<const char*>(from.rows);
    to.cache = static_cast<char*>(from.cache);
    to.scale = reinterpret_cast<const char*>(from.scale);
    to.cache_head_stride = from.cache_head_stride;
    to.token_stride = narrow(from.token_stride * element);
    to.head_stride = narrow(from.head_stride * element);
    to.scale_stride = narrow(from.scale_stride * sizeof(float));
    to.packs = narrow(from.head_size / pack_width);
    to.cache_slot_stride = narrow(from.cache_slot_stride);
    to.cache_block_gap = narrow(from.cache_block_gap);
  }
  return fits ? std::optional(result) : std::nullopt;
}

}  // namespace kvq
