// Matrix multiplication with packed weights. Whatever the tiling, each output sums its blocks of kDepthBlock inputs in
// order, and each block its terms in order. That gives a row the same bits in any batch.

constexpr Int kDepthBlock = 768;
// A block of rows stays in the L2 cache while the weights stream past, and has enough rows to amortize reading them.
constexpr Int kLeastBlockRows = 48, kMostBlockRows = 192, kBlockBytes = 400 << 10;

constexpr int tile_rows(Format format) {
  return format == kInt8 ? kInt8Rows : format == kGrouped ? kGroupedRows : kAccumulators / 2;
}

// The bytes that this many inputs of a row take in the inner loop's layout.
constexpr Int staged_bytes(Format format, Int inputs) {
  if (format == kGrouped) return inputs / kWord * Int(sizeof(GroupedBlock));
  return format == kInt8 ? inputs / kBlock * Int(sizeof(Int8Block)) : inputs * 4 / per_lane(format);
}

// Whether there are so few rows that the accumulators for a panel's whole width fit in registers.
constexpr bool in_one_pass(Format format, Int rows) { return rows * kParts <= tile_rows(format); }

template <Format kFormat, int kStreams>
struct MultiplyPanel {
  TileMatmul& matmul;

  template <int kRows>
  void run() const {
    constexpr int kStrips = in_one_pass(kFormat, kRows) ? kParts : 1;
    matmul.ahead_step = ceil_div(matmul.ahead_step, kParts / kStrips);
    for (matmul.strip = 0; matmul.strip < kParts; matmul.strip += kStrips) {
      if constexpr (kFormat == kInt8) multiply_int8<kRows, kStrips, kStreams>(matmul);
      else multiply_floats<kFormat, kRows, kStrips, kStreams>(matmul);
      matmul.ahead += matmul.ahead_step * matmul.depth;
    }
  }
};

// The epilogue for some rows' sums: adds the bias, applies the activation and gate, adds the residual, and stores.
template <Activation kActivation>
void finish_rows(const Product& product, const float* sums, Int first_row, Int rows, Int first_panel, Int panels) {
  const LinearCall& call = product.call;
  const bool gated = call.gated;
  const Int per_panel = gated ? kLanes : kPanel, first = first_panel * per_panel;
  const Int count = least(panels * per_panel, call.outputs - first);
  const float *bias = call.bias ? call.bias + first_panel * kPanel : nullptr, *residual = call.residual;
  float* out = call.out;
  const auto biased = [&](Int at) { return bias ? load(sums + at) + load(bias + at) : load(sums + at); };
  for (Int row = first_row; row < first_row + rows; ++row, sums += kSumPitch) {
    const Int offset = product.place(row) + first;
    for (Int column = 0; column < count; column += kWidth) {
      const Int at = gated ? column + (column & -kLanes) : column;
      Floats value = activate<kActivation>(biased(at));
      if (gated) value *= biased(at + kLanes);
      if (residual) value += load_some(residual + offset + column, count - column);
      store_some(out + offset + column, value, count - column);
    }
  }
}

// Stages the tiles in [begin, end). The result is cached for this thread's next task.
inline const Staged& stage(const Product& product, Int begin, Int end) {
  Staged& staged = last_staged;
  if (staged.staging == product.staging && staged.first_tile == begin) return staged;
  const LinearCall& call = product.call;
  const Tiles tiles = product.tiles;
  const Format format = call.matrix.format;
  const Int inputs = call.matrix.inputs, depth = call.matrix.depth, bytes = staged_bytes(format, depth);
  const Int first_row = tiles.start(begin), rows = tiles.start(end) - first_row;
  staged.staging = 0;
  staged = {product.staging, begin, scratch<char>(kCallScratch, rows * bytes), scratch<float>(kCallIndex, rows)};
  float* normed = scratch<float>(kTaskScratch, depth);
  for (Int at = inputs; at < depth; ++at) normed[at] = 0;
  for (Int tile = begin; tile < end; ++tile) {
    const Int start = tiles.start(tile) - first_row, size = tiles.size(tile);
    char* out = staged.x + start * bytes;
    for (Int row = 0; row < size; ++row) {
      const float* x = product.row(first_row + start + row);
      if (format == kInt8) {
        norm_row(call.norm, x, inputs, normed, kLanes, false);
        staged.starts[start + row] = quantize_row(call.matrix, normed, reinterpret_cast<Int8Block*>(out) + row, size);
      } else if (format == kGrouped) {
        norm_row(call.norm, x, inputs, normed, kLanes, false);
        quantize_for_groups(call.matrix, normed, reinterpret_cast<GroupedBlock*>(out) + row, size);
        staged.starts[start + row] = 0;
      } else if (format == kBfloat16Pairs) {
        norm_row(call.norm, x, inputs, normed, kLanes, false);
        for (Int at = 0; at < depth; at += kWidth) {
          const Int run = at / (2 * kLanes) * size + row;
          store(out + (run * 2 * kLanes + at % (2 * kLanes)) * 2, to_bfloat16(load(normed + at)));
        }
        staged.starts[start + row] = 0;
      } else {
        norm_row(call.norm, x, inputs, reinterpret_cast<float*>(out) + row * kLanes, size * kLanes, true);
        staged.starts[start + row] = 0;
      }
    }
  }
  return staged;
}

template <Format kFormat>
void multiply_panels(const Matrix& matrix, const RowBlock& rows, Int first_panel, Int panels) {
  constexpr Int kRowBytes = row_bytes(kFormat);
  const Int depth = matrix.depth, panel_bytes = matrix.panel_bytes(), count = rows.start(rows.tile_count);
  const char* weights = matrix.data + first_panel * panel_bytes;
  // A single row reads several streams of `run` panels side by side. The remaining panels are read one by one.
  const Int run = count == 1 ? panels / kLoneStreams : 0, streams = run ? kLoneStreams : 1;
  // A single pass over a depth block prefetches a little ahead of itself. If there are several passes, each prefetches
  // its part of the next block.
  const Int lead = in_one_pass(kFormat, count) ? kLeadBytes / streams : least(kDepthBlock, depth) * kRowBytes;
  // With AVX-512, this few rows outrun memory on their one stream.
  const bool few = kWidth == 16 && count > 1 && count <= (kFormat == kInt8 ? 8 : 6);
  const Int share = few && kFewRowsSkipPrefetch ? 0 : ceil_div(kRowBytes, rows.tile_count);
  for (Int panel = 0; panel < panels; panel = panel + 1 == run ? streams * run : panel + 1) {
    for (Int k = 0; k < depth; k += kDepthBlock) {
      const Int length = least(kDepthBlock, depth - k);
      const char* block = weights + panel * panel_bytes + k * kRowBytes;
      for (Int tile = 0, start = 0; tile < rows.tile_count; ++tile) {
        const Int size = rows.start(tile + 1) - start;
        TileMatmul matmul{rows.x + staged_bytes(kFormat, start * depth + k * size), block, 0, length,
                          block + lead + tile * share * length, share,
                          rows.sums + start * kSumPitch + panel * kPanel, run, run * panel_bytes};
        if (panel < run) MultiplyPanel<kFormat, kLoneStreams>{matmul}.template run<1>();
        else with_count<tile_rows(kFormat)>(size, MultiplyPanel<kFormat, 1>{matmul});
        start += size;
      }
    }
  }
}

template <Format kFormat>
void multiply_in(const Product& product, Int task) {
  const LinearCall& call = product.call;
  const Tiles tiles = product.tiles, blocks = product.blocks, groups = product.groups;
  const Int first_tile = blocks.start(task / groups.count), tile_count = blocks.size(task / groups.count);
  const Int first_panel = groups.start(task % groups.count), panels = groups.size(task % groups.count);
  // A single row's task is short, and would wait at its end for lines of `out` that another core has read.
  const Int per_panel = call.gated ? kLanes : kPanel;
  for (Int at = 0; call.rows == 1 && at < panels * per_panel; at += kLanes) {
    __builtin_prefetch(call.out + product.place(0) + first_panel * per_panel + at, 1);
  }
  const Staged staged = stage(product, first_tile, first_tile + tile_count);
  const Int first_row = tiles.start(first_tile), rows = tiles.start(first_tile + tile_count) - first_row;
  float* sums = scratch<float>(kTaskScratch, most(rows * kSumPitch, panels * kPanel));
  for (Int row = 0; row < rows; ++row) {
    const Floats start = splat(staged.starts[row]);
    for (Int at = 0; at < panels * kPanel; at += kWidth) store(sums + row * kSumPitch + at, start);
  }

  const RowBlock block{staged.x, tiles, first_tile, tile_count, sums};
  if constexpr (kFormat == kGrouped) multiply_groups(call.matrix, block, first_panel, panels);
  else multiply_panels<kFormat>(call.matrix, block, first_panel, panels);
  constexpr decltype(&finish_rows<kRelu>) by_activation[] = {
      finish_rows<kIdentity>, finish_rows<kRelu>, finish_rows<kGelu>, finish_rows<kGeluTanh>, finish_rows<kSilu>};
  by_activation[call.activation](product, sums, first_row, rows, first_panel, panels);
}

// Runs one of a product's tasks. A set with a base compiles only the formats that its own instruction serves.
inline void multiply(const Product& product, Int task) {
  switch (product.call.matrix.format) {
#if !defined(BASE) || defined(BF16)
    case kBfloat16Pairs: return multiply_in<kBfloat16Pairs>(product, task);
#endif
#ifndef BF16
    case kInt8: return multiply_in<kInt8>(product, task);
    case kGrouped: return multiply_in<kGrouped>(product, task);
#endif
#ifdef BASE
    default: return BASE.multiply(product, task);
#else
    case kFloat32: return multiply_in<kFloat32>(product, task);
    case kFloat16: return multiply_in<kFloat16>(product, task);
    case kBfloat16: return multiply_in<kBfloat16>(product, task);
#endif
  }
}

// The number of row blocks. With enough rows each thread gets its own, and so reads rows that it wrote itself.
inline Int block_count(const LinearCall& call, Int ways) {
  const Int fitting = kBlockBytes / staged_bytes(call.matrix.format, call.matrix.depth);
  const Int needed = ceil_div(call.rows, most(kLeastBlockRows, least(kMostBlockRows, fitting)));
  return most(needed, least(round_up(needed, ways), call.rows / kLeastBlockRows));
}

// Cuts a product into tasks for so many threads, and returns their number.
inline Int cut(Product& product, Int ways) {
  const LinearCall& call = product.call;
  const Int tiles = ceil_div(call.rows, tile_rows(call.matrix.format));
  const Int panels = ceil_div(call.outputs, call.gated ? kLanes : kPanel);
  const Int tasks = ceil_div(panels, call.rows == 1 ? kLoneTaskPanels : kTaskPanels);
  product.tiles = {call.rows, tiles};
  product.blocks = {tiles, least(tiles, block_count(call, ways))};
  product.groups = {panels, least(panels, round_up(tasks, ways))};
  return product.blocks.count * product.groups.count;
}

// Whether two products of one region stage the same single row, as a decoding token's experts often do.
inline bool stage_alike(const Product& first, const Product& second) {
  const Matrix &a = first.call.matrix, &b = second.call.matrix;
  const auto key = [](const Matrix& m) {
    return std::tie(m.format, m.depth, m.moments, m.groups.bits, m.groups.group, m.groups.order, m.groups.gains);
  };
  return first.call.rows == 1 && second.call.rows == 1 && first.row(0) == second.row(0) && key(a) == key(b);
}

// Runs products that do not depend on each other, in one parallel region.
inline void multiply_all(Product* products, Int count) {
  const Int first_staging = stagings.fetch_add(count) + 1;
  Int tasks = 0;
  for (Int index = 0; index < count; ++index) {
    Product& product = products[index];
    const bool alike = index > 0 && stage_alike(products[index - 1], product);
    product.staging = alike ? products[index - 1].staging : first_staging + index;
    product.first_task = tasks;
    tasks += cut(product, ceil_div(threads(), count));
  }
  parallel_for(tasks, [products, count](Int task) {
    const auto starts_after = [](Int task, const Product& product) { return task < product.first_task; };
    const Product& product = std::upper_bound(products + 1, products + count, task, starts_after)[-1];
    multiply(product, task - product.first_task);
  });
}

// A product with no norm, bias, activation or residual.
inline Product plain_product(const Matrix& matrix, const float* x, Int x_pitch, Int rows, float* out, Int outputs,
                             Int pitch) {
  return {{matrix, outputs, 0, pitch, nullptr, false, kIdentity, {}, nullptr, x, rows, nullptr, out}, x_pitch};
}

inline void linear(const LinearCall& call) {
  Product product{call, call.matrix.inputs};
  multiply_all(&product, 1);
  expect(*call.next);
}

inline void head_linear(const HeadLinearCall& call) {
  const Int inputs = call.matrices->inputs;
  Product* products = scratch<Product>(kProducts, call.heads);
  for (Int head = 0; head < call.heads; ++head) {
    products[head] = plain_product(call.matrices[head], call.x + head * inputs, call.heads * inputs, call.rows,
                                   call.out + head * call.outputs, call.outputs, call.heads * call.outputs);
  }
  multiply_all(products, call.heads);
}
