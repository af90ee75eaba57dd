#pragma once

#include <vector>

#include "calls.h"

namespace paddlegen {

extern const Kernels kGeneric, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16, kNeon, kNeonDotprod;

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// The instruction sets that this processor has, the fastest first.
std::vector<InstructionSet> usable_instruction_sets();

// Whether a product of a few rows leaves its weights to the hardware prefetcher, which changes no result. That was
// measured to be faster on Zen 4, and slower on Zen 5.
extern const bool kFewRowsSkipPrefetch;

}  // namespace paddlegen
