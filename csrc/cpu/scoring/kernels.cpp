// The scoring kernels' table of functions. This file is compiled once for each instruction set.
#include "kernels.h"

#include "encoder.h"
#include "head.h"

namespace tae::TAE_INSTRUCTION_SET {

const ScoringKernels scoring_kernels = {compute_state, pool, contribute, logit, round_head, bound_logits, find_reaching};

}  // namespace tae::TAE_INSTRUCTION_SET
