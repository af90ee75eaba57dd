// What the kernels need to know about this processor.
#include "instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace paddlegen {
namespace {

bool is_zen4() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned int signature = 0, unused;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  const unsigned int family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
  // Zen 3 has the same family number, but no AVX-512.
  return __builtin_cpu_is("amd") && family == 0x19 && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

}  // namespace

extern const bool kFewRowsSkipPrefetch = is_zen4();

std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        // Asked by hand, since not every compiler's runtime library knows this flag.
        unsigned int features = 0, unused;
        __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
        if (features >> 5 & 1) sets.push_back({"avx512-bf16", &kAvx512Bf16});
        sets.push_back({"avx512-vnni", &kAvx512Vnni});
      }
      sets.push_back({"avx512", &kAvx512});
    }
    sets.push_back({"avx2", &kAvx2});
  }
#elif defined(__aarch64__)
#if defined(__APPLE__)
  sets.push_back({"neon-dotprod", &kNeonDotprod});  // every Apple processor for the Mac has it
#elif defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back({"neon-dotprod", &kNeonDotprod});
#endif
  sets.push_back({"neon", &kNeon});
#endif
  sets.push_back({"generic", &kGeneric});
  return sets;
}

}  // namespace paddlegen
