// Puts each request's new tokens into its recent window, and says which of its entries are valid.
#pragma once

#include "cache/kv_cache.h"
#include "cache/paged_sequences.h"
#include "cache/recent_window.h"

namespace kvq {

// The row that a sequence of the batch has, or -1. A ticket is never given out twice.
struct alignas(8) RecentLease {
  int32_t row, ticket;
};

// Whose tokens a row holds, and at which positions.
struct RecentContents {
  int32_t ticket, start, end;
};

struct RecentWriteParams {
  PagedSequences kv;  // It has the new tokens already.
  KvSide fresh[2];    // their rows alone
  FloatType float_type;
  const int32_t* has_feedback;  // [heads], or null
  int tokens;
  const int64_t* slots;  // [tokens]; negative for padding
  int64_t skip_slot;     // another slot that marks padding
  int query_tokens;      // the most that a sequence has
  const int32_t *query_starts, *lengths;
  const RecentLease* leases;  // [sequences]
  RecentRing ring;
  RecentContents* contents;  // [rows]
  RecentSpan* spans;         // [sequences], the result
  // [sequences] or null: how many tokens precede a whole window. It is at least 1 unless the
  // sequence is empty, since FlashMLA would read the entry before its row of the block table.
  int32_t* older_lengths;
  // The kernel before this one is the cache's write, and it touches nothing else of these.
  bool is_chained;
};

cudaError_t write_recent(const RecentWriteParams& params, DeviceStream stream);

}  // namespace kvq
