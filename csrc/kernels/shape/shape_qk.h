// Shapes Q and K, rounds them with error feedback, and scatters K and V into the cache.
#pragma once

#include "cache/kv_cache.h"

namespace kvq {

constexpr int kPanelWidth = 8;   // a panel is the channels that are rounded together
constexpr int kShapeChunk = 32;  // channels that are mixed together

// Heads are padded to one of three widths; 0 if none holds them.
constexpr int shape_width(int64_t head_size) {
  return head_size <= 64 ? 64 : head_size <= 128 ? 128 : head_size <= 256 ? 256 : 0;
}

// Of a side's feedback: each channel takes from all the panels before its own.
constexpr __host__ __device__ int feedback_weights(int width) {
  return width * (width - kPanelWidth) / 2;
}

// Laid out as kvq_plugin/shaping/tables.py says. Sides are Q, then K.
struct ShapeTables {
  const float* offset;   // [heads, width]
  const float* gain;     // [heads, side, width]
  const void* mixing;    // fp16 [heads, side, width * width]
  const void* feedback;  // fp16 [heads, side, feedback_weights]
};

inline bool is_packed(const HeadRows& rows) {
  return rows.column_stride == 1 && (rows.token_stride | rows.head_stride) % kKvPackWidth == 0 &&
         reinterpret_cast<uintptr_t>(rows.data) % kVectorBytes == 0;
}

// Codes come first.
enum class ShapedForm {
  kCache,      // codes, by slot
  kCodes,      // codes, by token
  kRounded,    // the values that the codes stand for, in the input's type
  kUnrounded,  // in the input's type
};

struct ShapeSide {
  HeadRows input, output;  // kCache has no output rows
  ShapedForm form;
  uint32_t group;  // of heads, for each KV head
};

// The copies are unrounded, for the recent window and prefill. One that has no output is left out.
enum ShapedRows { kQuery, kKey, kKeyCopy, kQueryCopy, kShapedRowKinds };

struct ShapeParams {
  // Always has the tokens, heads, type, stats, and K's head size and scale. The rest serves kCache.
  KvCacheParams kv;
  ShapeSide sides[kShapedRowKinds];
  ShapeTables tables;
  PagedCache<int64_t> vector_scales;  // if the format has them; it then needs packed rows
};

cudaError_t shape_qk(const ShapeParams& params, DeviceStream stream);

}  // namespace kvq
