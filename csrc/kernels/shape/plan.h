// How a shaping launch divides its work.
//
// A block serves one KV head, blockIdx.x, in one of three jobs: shaping some of its Q, shaping some
// of its K, or writing some of its V. Q's rows count the head's group, token by token.
#pragma once

#include "kernels/shape/shape_qk.h"

namespace kvq {

struct ShapePlan {
  ShapeParams work;
  uint32_t rows_per_block, query_blocks, key_blocks, values_per_block;
  uint64_t group_reciprocal;  // ceil(2^64 / Q's group), or 0 for a group of 1
  bool is_packed;             // every row is 16-bit, and splits into whole aligned packs
  bool stages_tables;         // shared memory has room for them
};

}  // namespace kvq
