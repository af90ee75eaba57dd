// Runs encoded kernel calls, for the Python module and for an export alike.
#pragma once

#include <cstring>
#include <string>

#include "calls.h"

namespace paddlegen {

template <auto kKernel, class Call>
Int execute_call(const Kernels& kernels, const Int* instruction, const Int* frame) {
  constexpr Int kCount = sizeof(Call) / sizeof(Int);
  static_assert(sizeof(void*) == sizeof(Int) && sizeof(Call) % sizeof(Int) == 0 && kCount < 64, "see calls.h");
  Int fields[kCount];
  for (Int at = 0; at < kCount; ++at) {
    fields[at] = instruction[1] >> at & 1 ? frame[instruction[2 + at]] : instruction[2 + at];
  }
  Call call;
  std::memcpy(&call, fields, sizeof call);
  (kernels.*kKernel)(call);
  return 2 + kCount;
}

// An instruction is a kernel's number, a bit mask, and the fields of the kernel's call. A field whose bit is set
// holds an index into the frame, where a step's row counts and addresses are. Returns the instruction's length.
inline Int execute(const Kernels& kernels, const Int* instruction, const Int* frame) {
#define X(name, Call) execute_call<&Kernels::name, Call>,
  static constexpr Int (*kByNumber[])(const Kernels&, const Int*, const Int*) = {FOR_EACH_KERNEL(X)};
#undef X
  return kByNumber[instruction[0]](kernels, instruction, frame);
}

// A line "name:fields" for each kernel, in the order of their numbers, and then for each other struct.
inline std::string declared_fields() {
  std::string lines;
#define KERNEL(name, Call) lines += std::string(#name ":") + Call::kFields + "\n";
#define STRUCT(Name) KERNEL(Name, Name)
  FOR_EACH_KERNEL(KERNEL)
  FOR_EACH_STRUCT(STRUCT)
#undef STRUCT
#undef KERNEL
  return lines;
}

}  // namespace paddlegen
