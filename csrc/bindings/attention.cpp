#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <cmath>

#include "bindings/paged_sequences.h"
#include "bindings/run.h"
#include "kernels/attention/decode_attention.h"
#include "kernels/write/gather_context.h"
#include "kernels/write/write_recent.h"

namespace kvq {
namespace {

constexpr int64_t kMaxQueryRows = 4096;  // for each KV head of a sequence
constexpr int kQueryPackWidth = 4;

void decode_attention_op(Tensor query, Tensor output, Tensor key_cache, Tensor value_cache,
                         Tensor block_table, Tensor seq_lens, Tensor k_scale, Tensor v_scale,
                         int64_t query_tokens, double softmax_scale,
                         std::optional<int64_t> sliding_window, std::optional<double> softcap,
                         std::optional<Tensor> sinks, std::optional<Tensor> query_starts,
                         std::optional<Tensor> recent, std::optional<Tensor> recent_spans,
                         std::optional<Tensor> vector_scales, std::optional<Tensor> recent_scales,
                         std::optional<int64_t> format, std::optional<int64_t> local_chunk,
                         std::optional<Tensor> ancestors, std::optional<Tensor> older_lse,
                         bool is_chained, bool is_latent) {
  const Named named{"query", query};
  const int device = require_one_gpu({named, {"key_cache", key_cache}});
  // The public op names an FP8 format by the cache's dtype.
  const int64_t format_id =
      format ? *format : int(format_of(fp8_type_of(key_cache.scalar_type(), "key_cache")));
  AttentionParams params{};
  const PagedSequences& kv = params.kv = describe_sequences(
      {format_id, key_cache, value_cache, k_scale, v_scale, vector_scales}, block_table, is_latent);
  params.lengths = integers({"seq_lens", seq_lens}, {kv.sequences}, named);
  params.float_type = float_type_of(query, "query");
  require_head_rows(named);
  const int64_t tokens = query.size(0), heads = query.size(1);
  require(heads % kv.heads == 0 && query.size(2) == kv.sides[0].head_size,
          "query must have a multiple of ", kv.heads, " heads of size ", kv.sides[0].head_size,
          ", not ", heads, " of size ", query.size(2));
  require(query_tokens >= 1 && query_tokens <= kMaxQueryRows / (heads / kv.heads),
          "query must have from 1 to 4096 tokens times heads for each KV head of a sequence");
  require(tokens <= kMaxCount && (query_starts || tokens == kv.sequences * query_tokens),
          "query must have one entry for each of block_table's ", kv.sequences, " rows");
  require_like({"output", output}, named, tokens, heads, kv.sides[1].head_size);
  require_no_overlap(output, "output");
  params.query = describe_rows(named, kQueryPackWidth);
  params.output = describe_rows({"output", output}, kQueryPackWidth);
  if (query_starts)
    params.query_starts = integers({"query_starts", *query_starts}, {kv.sequences + 1}, named);
  params.query_tokens = query_tokens;
  params.total_query_tokens = tokens;
  params.group = heads / kv.heads;

  require(std::isfinite(softmax_scale), "softmax_scale must be finite, not ", softmax_scale);
  require(sliding_window.value_or(1) >= 1, "sliding_window must be at least 1, not ",
          sliding_window.value_or(1));
  require(softcap.value_or(1) > 0 && std::isfinite(softcap.value_or(1)),
          "softcap must be positive and finite, not ", softcap.value_or(1));
  params.softmax_scale = softmax_scale;
  params.sliding_window =
      std::min<int64_t>(sliding_window.value_or(kNoSlidingWindow), kNoSlidingWindow);
  params.softcap = softcap.value_or(0);
  if (sinks) {
    require_one_gpu({named, {"sinks", *sinks}});
    params.sinks = {sinks->data_ptr(), float_type_of(*sinks, "sinks")};
    require(sinks->dim() == 1 && sinks->size(0) == heads && sinks->is_contiguous(),
            "sinks must be a contiguous vector of ", heads, " logits, not ", ShapeOf{*sinks});
  }
  require(local_chunk.value_or(1) >= 1, "local_chunk must be at least 1, not ",
          local_chunk.value_or(1));
  params.local_chunk = std::min<int64_t>(local_chunk.value_or(0), INT32_MAX);
  if (ancestors) {
    require(
        query_tokens <= std::min(kMaxTreeTokens, params.sliding_window) && !local_chunk,
        "a tree must have at most 32 tokens, fit in the sliding window, and have no local chunks");
    params.ancestors = integers({"ancestors", *ancestors}, {tokens}, named);
  }
  if (older_lse) {
    require_one_gpu({named, {"older_lse", *older_lse}});
    require(older_lse->scalar_type() == ScalarType::Float && older_lse->dim() == 2 &&
                older_lse->size(0) == heads && older_lse->size(1) == tokens &&
                (tokens <= 1 || older_lse->stride(1) == 1),
            "older_lse must be float32 [", heads, ", ", tokens, "] with contiguous rows");
    require(sliding_window && !local_chunk && !ancestors,
            "older_lse needs a sliding window, and no other mask");
    params.older_lse = static_cast<const float*>(older_lse->data_ptr());
    params.older_lse_stride = older_lse->stride(0);
  }
  require(recent.has_value() == recent_spans.has_value(),
          "recent and recent_spans must be given together");
  if (recent) {
    params.recent = describe_ring(*recent, recent_scales, named, kv);
    params.recent_spans =
        integers<RecentSpan>({"recent_spans", *recent_spans}, {kv.sequences, 2}, named);
  }
  params.is_chained = is_chained;
  if (tokens == 0) return;

  const torch::stable::accelerator::DeviceGuard guard(device);
  const Tensor workspace = torch::stable::new_empty(
      query, {attention_workspace_bytes(params, device)}, ScalarType::Byte);
  params.workspace = workspace.data_ptr();
  run(decode_attention, params, device);
}

// The rows of new K and V, which must have the cache's heads.
FloatType describe_fresh(KvSide (&sides)[2], const Tensor& key, const Tensor& value,
                         const PagedSequences& kv) {
  const Named both[] = {{"key", key}, {"value", value}};
  for (int side = 0; side < 2; ++side) {
    require_head_rows(both[side]);
    require_readable_heads(both[side], kv.is_latent * kRopeWidth);
    require_like(both[side], both[0], key.size(0), kv.heads, kv.sides[side].head_size);
    const HeadRows rows = describe_rows(both[side], kKvPackWidth);
    sides[side].rows = rows.data;
    sides[side].token_stride = rows.token_stride;
    sides[side].head_stride = rows.head_stride;
    sides[side].head_size = kv.sides[side].head_size;
  }
  return float_type_of(key, "key");
}

void write_recent_op(Tensor key, Tensor value, int64_t format_id, Tensor key_cache,
                     Tensor value_cache, Tensor k_scale, Tensor v_scale,
                     std::optional<Tensor> vector_scales, Tensor recent, Tensor contents,
                     std::optional<Tensor> recent_scales, Tensor recent_spans, Tensor leases,
                     Tensor block_table, Tensor seq_lens, Tensor query_starts, int64_t query_tokens,
                     Tensor slots, int64_t skip_slot, std::optional<Tensor> has_feedback,
                     std::optional<Tensor> older_lens, bool is_chained, bool is_latent) {
  const Named named{"key", key};
  const int device = require_one_gpu({named, {"key_cache", key_cache}, {"slots", slots}});
  RecentWriteParams params{};
  const PagedSequences& kv = params.kv = describe_sequences(
      {format_id, key_cache, value_cache, k_scale, v_scale, vector_scales}, block_table, is_latent);
  params.float_type = describe_fresh(params.fresh, key, value, kv);
  if (has_feedback)
    params.has_feedback = integers({"has_feedback", *has_feedback}, {kv.heads}, named);
  require(slots.scalar_type() == ScalarType::Long && slots.dim() == 1 && slots.is_contiguous(),
          "slots must be a contiguous vector of int64");
  require(query_tokens >= 1, "query_tokens must be at least 1, not ", query_tokens);
  const int64_t sequences = kv.sequences;
  params.slots = static_cast<const int64_t*>(slots.data_ptr());
  params.skip_slot = skip_slot;
  params.tokens = std::min({slots.size(0), key.size(0), kMaxCount});
  params.query_tokens = std::min(query_tokens, kMaxCount);
  params.lengths = integers({"seq_lens", seq_lens}, {sequences}, named);
  params.query_starts = integers({"query_starts", query_starts}, {sequences + 1}, named);
  params.leases = integers<RecentLease>({"leases", leases}, {sequences, 2}, named);
  params.ring = describe_ring(recent, recent_scales, named, kv);
  params.contents = integers<RecentContents>({"contents", contents}, {params.ring.rows, 3}, named);
  params.spans = integers<RecentSpan>({"recent_spans", recent_spans}, {sequences, 2}, named);
  if (older_lens) params.older_lengths = integers({"older_lens", *older_lens}, {sequences}, named);
  params.is_chained = is_chained;
  run(write_recent, params, device);
}

void gather_context_op(Tensor key, Tensor value, int64_t format_id, Tensor key_cache,
                       Tensor value_cache, Tensor k_scale, Tensor v_scale,
                       std::optional<Tensor> vector_scales, Tensor block_table, Tensor pieces,
                       Tensor starts, Tensor key_out, Tensor value_out,
                       std::optional<Tensor> has_feedback) {
  const Named named{"key", key};
  const int device = require_one_gpu({named, {"key_cache", key_cache}});
  GatherParams params{};
  const PagedSequences& kv = params.kv = describe_sequences(
      {format_id, key_cache, value_cache, k_scale, v_scale, vector_scales}, block_table);
  params.float_type = describe_fresh(params.fresh, key, value, kv);
  if (has_feedback)
    params.has_feedback = integers({"has_feedback", *has_feedback}, {kv.heads}, named);
  params.fresh_tokens = std::min(key.size(0), kMaxCount);
  params.piece_count = std::max<int64_t>(starts.numel() - 1, 1);
  params.pieces = integers<ContextPiece>({"pieces", pieces}, {params.piece_count, 4}, named);
  params.starts = integers({"starts", starts}, {params.piece_count + 1}, named);
  require_head_rows({"key_out", key_out});
  params.tokens = std::min(key_out.size(0), kMaxCount);
  const Named outputs[] = {{"key_out", key_out}, {"value_out", value_out}};
  for (int side = 0; side < 2; ++side) {
    require_like(outputs[side], named, params.tokens, kv.heads, kv.sides[side].head_size);
    require(outputs[side].tensor.is_contiguous(), outputs[side].name, " must be contiguous");
    params.outputs[side] = describe_rows(outputs[side], kKvPackWidth).data;
  }
  run(gather_context, params, device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvq, CUDA, library) {
  library.impl("decode_attention", TORCH_BOX(&decode_attention_op));
  library.impl("write_recent", TORCH_BOX(&write_recent_op));
  library.impl("gather_context", TORCH_BOX(&gather_context_op));
}

}  // namespace kvq
