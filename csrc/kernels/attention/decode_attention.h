// Attention of a few query tokens a sequence over a paged, quantised cache.
#pragma once

#include "cache/paged_sequences.h"
#include "cache/recent_window.h"

namespace kvq {

constexpr int kNoSlidingWindow = INT32_MAX;
constexpr int kMaxTreeTokens = 32;

struct AttentionParams {
  PagedSequences kv;
  const int32_t* lengths;  // [sequences], the query tokens included
  RecentRing recent;
  const RecentSpan* recent_spans;  // [sequences]

  HeadRows query, output;  // with contiguous channels
  FloatType float_type;
  const int32_t* query_starts;  // [sequences + 1]; null where each has `query_tokens`
  int query_tokens;             // the most that a sequence has
  int total_query_tokens;
  int group;  // query heads for each KV head

  float softmax_scale;
  float softcap;       // 0 for none
  int sliding_window;  // how many keys a query sees, its own included
  int local_chunk;     // a query sees only its own chunk of this many positions; 0 for none
  Scalar sinks;        // [query heads]; null for none
  // [query tokens]; null unless the drafts form a tree. Bit i: it sees its sequence's i-th query.
  const int32_t* ancestors;

  // [query heads, query tokens], or null. The output already holds another kernel's attention to
  // the keys before the sliding window, and these are its log-sum-exps.
  const float* older_lse;
  int64_t older_lse_stride;

  // The kernel before this one is a chained write_recent. All but Q, the cache and the ring is then
  // ready before it ends.
  bool is_chained;

  void* workspace;  // [attention_workspace_bytes], this call's own; its contents do not matter
};

int64_t attention_workspace_bytes(const AttentionParams& params, int device);
cudaError_t decode_attention(const AttentionParams& params, DeviceStream stream);

}  // namespace kvq
