// Lays out K and V for a 16-bit prefill kernel: cached tokens dequantised, and then new ones
// unrounded, but for K's offset channels after a cached prefix.
#pragma once

#include "cache/kv_cache.h"
#include "cache/paged_sequences.h"

namespace kvq {

// Positions [first, first + cached) of a sequence. The rest of the piece is rows from `first_new`
// on.
struct alignas(16) ContextPiece {
  int32_t sequence, first, cached, first_new;
};

struct GatherParams {
  PagedSequences kv;
  KvSide fresh[2];  // their rows alone
  int fresh_tokens;
  FloatType float_type;
  const int32_t* has_feedback;  // [heads], or null
  const ContextPiece* pieces;
  const int32_t* starts;  // [piece_count + 1], in the output
  int piece_count, tokens;
  void* outputs[2];  // contiguous [tokens, heads, head_size]
};

cudaError_t gather_context(const GatherParams& params, DeviceStream stream);

}  // namespace kvq
