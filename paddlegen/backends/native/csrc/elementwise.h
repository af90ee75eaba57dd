// The small operations between a block's linear layers.

void scale_add(const ScaleAddCall& call) {
  const float scale = call.scale;
  parallel_runs(call.rows * call.width, 1 << 15, [&](Int begin, Int end) {
    for (Int at = begin; at < end; at += kWidth) {
      Floats value = load_some(call.x + at, end - at) * scale;
      if (call.addend) value += load_some(call.addend + at, end - at);
      store_some(call.out + at, value, end - at);
    }
  });
}

void select_rows(const SelectCall& call) {
  check_indices(call.indices, call.rows, call.source_rows);
  for (Int row = 0; row < call.rows; ++row) {
    __builtin_memcpy(call.out + row * call.width, call.x + call.indices[row] * call.width, call.width * sizeof(float));
  }
}
