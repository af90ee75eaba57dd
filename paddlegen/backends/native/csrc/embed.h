// Embedding lookup. It reads columns of a packed matrix, so that an embedding and its tied LM head share one copy.

template <Format kFormat>
void widen_column(const Matrix& matrix, Int index, float* out) {
  const char* column = matrix.column(index);
  for (Int at = 0; at < matrix.inputs; at += kWidth) {
    Floats values = {};
    Halves halves = {};
    for (Int lane = 0; lane < kWidth; ++lane) {
      const char* element = column + Matrix::offset(kFormat, at + lane);
      if constexpr (kFormat == kFloat32) values[lane] = load<float>(element);
      else halves[lane] = load<uint16_t>(element);
    }
    if constexpr (kFormat == kFloat16) values = widen(halves);
    else if constexpr (kFormat != kFloat32) values = (Floats)(__builtin_convertvector(halves, Words) << 16);
    store_some(out + at, values, matrix.inputs - at);
  }
}

void embed(const EmbedCall& call) {
  constexpr decltype(&dequantize_column) by_format[] = {widen_column<kFloat32>, widen_column<kFloat16>,
                                                        widen_column<kBfloat16>, dequantize_column,
                                                        widen_column<kBfloat16Pairs>, read_grouped_column};
  const auto read = by_format[call.matrix.format];
  check_indices(call.ids, call.rows, call.id_count);
  parallel_runs(call.rows, 8, [&](Int begin, Int end) {
    for (Int token = begin; token < end; ++token) {
      const Int column = call.ids[token] - call.first_id;
      float* out = call.out + token * call.matrix.inputs;
      if (column >= 0 && column < call.columns) read(call.matrix, column, out);
      else __builtin_memset(out, 0, call.matrix.inputs * sizeof(float));
    }
  });
}
