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

// Calls task(row) for each of a call's rows, on several threads if there are enough numbers.
template <class Call, class Task>
void for_each_row(const Call& call, const Task& task) {
  parallel_runs(call.rows, ceil_div(1 << 14, call.width), [&](Int begin, Int end) {
    for (Int row = begin; row < end; ++row) task(row);
  });
}

void select_columns(const ColumnsCall& call) {
  for_each_row(call, [&](Int row) {
    float* out = call.out + row * call.width;
    for (const ColumnRun* run = call.runs; run < call.runs + call.run_count; out += run++->count) {
      const float* from = run->start < call.first_width
                              ? call.first + row * call.first_width + run->start
                              : call.second + row * call.second_width + (run->start - call.first_width);
      __builtin_memcpy(out, from, run->count * sizeof(float));
    }
  });
}

void gate(const GateCall& call) {
  for_each_row(call, [&](Int row) {
    const float *x = call.x + row * call.width, *gates = call.gates + row * call.gate_width;
    for (Int at = 0; at < call.width; at += kWidth) {
      const Int left = call.width - at;
      const Floats value = load_some(x + at, left);
      const Floats gate = call.gate_width == 1 ? splat(*gates) : load_some(gates + at, left);
      store_some(call.out + row * call.width + at, times_sigmoid(call.silu ? value * gate : value, gate), left);
    }
  });
}

void soft_cap(const SoftCapCall& call) {
  parallel_runs(call.rows * call.width, 1 << 13, [&](Int begin, Int end) {
    for (Int at = begin; at < end; at += kWidth) {
      store_some(call.out + at, capped(load_some(call.x + at, end - at), call.cap), end - at);
    }
  });
}
