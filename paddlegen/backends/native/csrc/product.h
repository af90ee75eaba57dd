// One matrix multiplication, cut into tasks. All instruction sets share these, since one parallel region may hold
// products in several formats, and a set leaves some formats to its base set.
#pragma once

#include <atomic>

#include "calls.h"

namespace paddlegen {

// Rows are cut into tiles of nearly equal size.
struct Tiles {
  Int rows, count;
  Int start(Int tile) const { return tile * rows / count; }
  Int size(Int tile) const { return start(tile + 1) - start(tile); }
};

struct Product {
  LinearCall call;
  Int x_pitch;  // from one row of x to the next
  // For each of the product's rows, its row of x and its row of `out`. Null: all in turn.
  const Int *sources = nullptr, *targets = nullptr;

  // `multiply_all` fills in the rest. A task is one block of tiles times one group of panels.
  Tiles tiles = {}, blocks = {}, groups = {};
  Int first_task = 0;
  Int staging = 0;  // products with the same number stage the same bytes

  const float* row(Int index) const { return call.x + (sources ? sources[index] : index) * x_pitch; }
  // Where a row's outputs start in `out` and in `residual`.
  Int place(Int index) const { return (targets ? targets[index] : index) * call.pitch + call.first_output; }
};

// A block of input rows, normalized and laid out tile by tile. Each thread stages its own copy, which is faster than
// waiting for the others and then reading from their caches.
struct Staged {
  Int staging, first_tile;
  char* x;
  float* starts;  // the initial value of each row's sums
};

inline thread_local Staged last_staged;
inline std::atomic<Int> stagings{0};

}  // namespace paddlegen
