// Attention of a few query tokens a sequence over a paged, quantised cache.
#pragma once

#include "cache/paged_sequences.h"
#include "cache/recent_window.h"

namespace kvq {

constexpr int kNoSlidingWindow = INT32_MAX;

// [tokens, query heads, head_size], with contiguous channels. Strides are in elements.
struct QueryRows {
  void* data;
  int64_t token_stride, head_stride;
};

struct AttentionParams {
  PagedSequences kv;
  const int32_t* lengths;  // [sequences], the query tokens included
  RecentRing recent;
  const RecentSpan* recent_spans;  // [sequences]

  QueryRows query, output;
  FloatType float_type;
  const int32_t* query_starts;  // [sequences + 1]; null where each has `query_tokens`
  int query_tokens;             // the most that a sequence has
  int total_query_tokens;
  int group;  // query heads for each KV head

  float softmax_scale;
  float softcap;       // 0 for none
  int sliding_window;  // how many keys a query sees, its own included
  Scalar sinks;        // [query heads]; null for none

  void* workspace;  // [attention_workspace_bytes], this call's own; its contents do not matter
};

int64_t attention_workspace_bytes(const AttentionParams& params, int device);
cudaError_t decode_attention(const AttentionParams& params, DeviceStream stream);

}  // namespace kvq
