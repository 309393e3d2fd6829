// What the device, the loaded code and a stream allow. Launchers choose their paths from these.
#pragma once

#include "common/types.h"

namespace kvq {

struct DeviceTraits {
  int multiprocessors;
  int shared_bytes_per_block;
  bool has_clusters;  // and with them, programmatic dependent launch
  bool has_cooperative_launch;
  bool has_wgmma;  // Hopper alone, from code built for sm_90a
};

// If a query fails the traits stay minimal, and the launch that follows reports the cause.
DeviceTraits device_traits(int device);

// Whether the stream's kernels may get only some of the multiprocessors, as under MPS or in a green
// context. Blocks that wait for each other may then not fit together. Safe during graph capture.
bool is_partitioned(DeviceStream stream);

}  // namespace kvq
