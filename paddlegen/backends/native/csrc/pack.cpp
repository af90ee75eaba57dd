// Copies weights between their stored layout and panels, bit for bit.
#include <cstring>

#include "threads.h"

namespace paddlegen {
namespace {

template <Format kFormat, bool kUnpack>
void copy_rows(const PackCall& call, Int begin, Int end) {
  const Int inputs = call.matrix.inputs, stride = call.input_stride;
  // Copied in tiles, so that source and target both stay in the cache, whether or not the stored matrix is transposed.
  for (Int first = 0; first < inputs; first += 64) {
    const Int last = least(inputs, first + 64);
    for (Int row = begin; row < end; ++row) {
      char* column = call.matrix.column(call.columns[row]);
      char* plain = call.plain + row * call.row_stride + first * stride;
      for (Int input = first; input < last; ++input, plain += stride) {
        char* packed = column + Matrix::offset(kFormat, input);
        std::memcpy(kUnpack ? plain : packed, kUnpack ? packed : plain, element_bytes(kFormat));
      }
    }
  }
}

template <bool kUnpack>
auto copier(Format format) {
  if (format == kBfloat16Pairs) return copy_rows<kBfloat16Pairs, kUnpack>;
  return format == kFloat32 ? copy_rows<kFloat32, kUnpack> : copy_rows<kFloat16, kUnpack>;
}

}  // namespace

void pack(const PackCall& call) {
  const auto copy = call.unpack ? copier<true>(call.matrix.format) : copier<false>(call.matrix.format);
  parallel_runs(call.rows, 2 * kPanel, [&](Int begin, Int end) { copy(call, begin, end); });
}

}  // namespace paddlegen
