// The two kernels that attend. Either leaves its partial results for the one that combines them.
#pragma once

#include "kernels/attention/heuristics.h"

namespace kvq {

cudaError_t attend_with_mma(const AttentionLaunch& chosen, DeviceStream stream);
cudaError_t attend_with_wgmma(const AttentionLaunch& chosen, DeviceStream stream);

}  // namespace kvq
