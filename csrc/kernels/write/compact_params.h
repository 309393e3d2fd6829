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
  PagedCache<int32_t> cache;
  const char* scale;
  uint32_t token_stride, head_stride, scale_stride, packs;
};

struct CompactWriteParams {
  uint32_t tokens, heads;
  const char* entries;
  uint32_t entry_stride, is_int64;
  uint32_t skipped, first, count;  // entries in [first, first + count) are in the cache
  uint32_t multiplier, offset;
  FastDivisor<> page_size;
  int64_t* stats;
  CompactSide sides[2];
  PageTable table;
};

inline std::optional<CompactWriteParams> compact(const KvCacheParams& params, int pack_width) {
  Narrowing narrow;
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
  result.page_size = FastDivisor<>(narrow(slots.page_size.divisor()));
  result.stats = params.stats;
  result.table = slots.table;
  narrow(slots.capacity);

  const int element = bytes_of(params.float_type);
  for (int index = 0; index < 2; ++index) {
    const KvSide& from = params.sides[index];
    CompactSide& to = result.sides[index];
    to.rows = static_cast<const char*>(from.rows);
    to.cache = narrow(from.cache);
    to.scale = reinterpret_cast<const char*>(from.scale);
    to.token_stride = narrow(from.token_stride * element);
    to.head_stride = narrow(from.head_stride * element);
    to.scale_stride = narrow(from.scale_stride * sizeof(float));
    to.packs = narrow(from.head_size / pack_width);
  }
  return narrow.fits() ? std::optional(result) : std::nullopt;
}

}  // namespace kvq
