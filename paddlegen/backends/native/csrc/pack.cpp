// Copies weights between their stored layout and panels, bit for bit.
#include <cstring>

#include "threads.h"

namespace paddlegen {
namespace {

template <Int kBytes, bool kUnpack>
void copy_rows(const PackCall& call, Int begin, Int end) {
  const Int inputs = call.matrix.inputs, stride = call.input_stride;
  // Copied in tiles, so that source and target both stay in the cache, whether or not the stored matrix is transposed.
  for (Int first = 0; first < inputs; first += 64) {
    const Int last = least(inputs, first + 64);
    for (Int row = begin; row < end; ++row) {
      char* packed = call.matrix.column(call.columns[row]) + first * kPanel * kBytes;
      char* plain = call.plain + row * call.row_stride + first * stride;
      for (Int input = first; input < last; ++input, packed += kPanel * kBytes, plain += stride) {
        std::memcpy(kUnpack ? plain : packed, kUnpack ? packed : plain, kBytes);
      }
    }
  }
}

}  // namespace

void pack(const PackCall& call) {
  const bool wide = element_bytes(call.matrix.format) == 4;
  const auto copy = call.unpack ? (wide ? copy_rows<4, true> : copy_rows<2, true>)
                                : (wide ? copy_rows<4, false> : copy_rows<2, false>);
  parallel_runs(call.rows, 2 * kPanel, [&](Int begin, Int end) { copy(call, begin, end); });
}

}  // namespace paddlegen
