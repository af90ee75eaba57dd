// One run of an encoded program over some sequences' tokens.
#pragma once

#include "model.h"

namespace paddlegen::exported {

// The sequences of a pass, as the arrays that the kernels read.
struct Pass {
  struct Tables {
    std::vector<Int> lengths, starts;
    std::vector<char*> blocks;
  };

  std::vector<Int> ids, positions, excesses;  // for each token; Rope in backends/attention.py explains the excess
  std::vector<Int> starts{0};
  std::vector<Int> output_rows;
  Tables tables[kRoles];
  std::vector<const float*> state_sources;
  std::vector<StateSave> saves;  // one for each sequence
};

// Fills the frame, as NativeExecutable does in Python, and runs the calls. `logits` has room for at least one row.
void run(Model& model, const Program& program, const Pass& pass, float* logits);

}  // namespace paddlegen::exported
