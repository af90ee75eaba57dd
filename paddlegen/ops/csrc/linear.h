// Products with packed matrices. Each output is the sum of its depth blocks in order, and each block the sum of its
// terms in order, whatever the tiling: that makes a row's result the same bits in any batch.

constexpr Int kDepthBlock = 768;
constexpr Int kBlockRows = 192;

constexpr int tile_rows(Format format) { return format == kInt8 ? kInt8Rows : kAccumulators / 2; }

// What this many inputs of a row take once they are laid out for the inner loop.
constexpr Int staged_bytes(Format format, Int inputs) {
  return format == kInt8 ? inputs / kBlock * Int(sizeof(Int8Block)) : inputs * 4;
}

// Few rows leave registers for several panels at once, and several streams draw more from memory than one.
constexpr Int panels_at_once(Format format, Int rows) { return most(1, least(4, tile_rows(format) / rows / kParts)); }

template <Format kFormat, int kRows>
struct OverPanels {
  Product& product;

  template <int kPanels>
  void run() const {
    constexpr int kStrips = kRows * kParts <= tile_rows(kFormat) ? kPanels * kParts : 1;
    for (product.strip = 0; product.strip < kParts; product.strip += kStrips) {
      if constexpr (kFormat == kInt8) multiply_int8<kRows, kStrips>(product);
      else multiply_floats<kFormat, kRows, kStrips>(product);
    }
  }
};

template <Format kFormat>
struct OverRows {
  Product& product;
  Int panels;

  template <int kRows>
  void run() const {
    with_count<panels_at_once(kFormat, kRows)>(panels, OverPanels<kFormat, kRows>{product});
  }
};

// Rows are cut into tiles of nearly equal size.
struct Tiles {
  Int rows, count;
  Int start(Int tile) const { return tile * rows / count; }
  Int size(Int tile) const { return start(tile + 1) - start(tile); }
};

// Adds bias and residual to one row's sums, applies the activation, and writes them out.
inline void finish_row(const LinearCall& call, const float* sums, Int row, Int first_panel, Int panels) {
  const auto biased = [&](Int at) {
    return call.bias ? load(sums + at) + load(call.bias + first_panel * kPanel + at) : load(sums + at);
  };
  const Int per_panel = call.gated ? kLanes : kPanel, first = first_panel * per_panel;
  const Int count = least(panels * per_panel, call.outputs - first), offset = row * call.outputs + first;
  for (Int column = 0; column < count; column += kWidth) {
    const Int at = call.gated ? column / kLanes * kPanel + column % kLanes : column;
    Floats value = activate(biased(at), call.activation);
    if (call.gated) value *= biased(at + kLanes);
    if (call.residual) value += load_some(call.residual + offset + column, count - column);
    store_some(call.out + offset + column, value, count - column);
  }
}

// A call's rows, normed and laid out tile by tile.
struct Staged {
  Tiles tiles;
  char* x;
  float* starts;  // of each row's sums
};

inline Staged stage(const LinearCall& call) {
  const Format format = call.matrix.format;
  const Int inputs = call.matrix.inputs, depth = call.matrix.depth(), bytes = staged_bytes(format, depth);
  const Staged staged{{call.rows, ceil_div(call.rows, tile_rows(format))},
                      scratch<char>(kCallScratch, call.rows * bytes), scratch<float>(kCallIndex, call.rows)};
  parallel_runs(staged.tiles.count, ceil_div(24, tile_rows(format)), [&](Int begin, Int end) {
    float* normed = scratch<float>(kTaskScratch, depth);
    for (Int at = inputs; at < depth; ++at) normed[at] = 0;
    for (Int tile = begin; tile < end; ++tile) {
      const Int start = staged.tiles.start(tile), size = staged.tiles.size(tile);
      char* out = staged.x + start * bytes;
      for (Int row = 0; row < size; ++row) {
        const float* x = call.x + (start + row) * inputs;
        if (format == kInt8) {
          norm_row(call.norm, x, inputs, normed, kLanes, false);
          staged.starts[start + row] = quantize_row(call.matrix, normed, reinterpret_cast<Int8Block*>(out) + row, size);
        } else {
          norm_row(call.norm, x, inputs, reinterpret_cast<float*>(out) + row * kLanes, size * kLanes, true);
          staged.starts[start + row] = 0;
        }
      }
    }
  });
  return staged;
}

template <Format kFormat>
void multiply_block(const LinearCall& call, const Staged& staged, Int first_tile, Int tile_count, Int first_panel,
                    Int panels) {
  constexpr Int kRowBytes = row_bytes(kFormat);
  const Tiles tiles = staged.tiles;
  const Int depth = call.matrix.depth(), panel_bytes = call.matrix.panel_bytes();
  const Int first_row = tiles.start(first_tile), rows = tiles.start(first_tile + tile_count) - first_row;
  const char* weights = call.matrix.data + first_panel * panel_bytes;
  float* sums = scratch<float>(kTaskScratch, rows * kSumPitch);
  for (Int row = 0; row < rows; ++row) {
    const Floats start = splat(staged.starts[first_row + row]);
    for (Int at = 0; at < panels * kPanel; at += kWidth) store(sums + row * kSumPitch + at, start);
  }

  const auto multiply_tile = [&](Int tile, Int panel, Int at_once, Int k, Int ahead, Int ahead_step) {
    const Int start = tiles.start(tile), size = tiles.size(tile);
    Product product{staged.x + staged_bytes(kFormat, start * depth + k * size),
                    weights + panel * panel_bytes + k * kRowBytes, panel_bytes, 0, least(kDepthBlock, depth - k),
                    ahead, ahead_step, sums + (start - first_row) * kSumPitch + panel * kPanel};
    with_count<tile_rows(kFormat)>(size, OverRows<kFormat>{product, at_once});
  };

  if (tile_count == 1) {
    // Each weight is used once, so read them in the order in which they lie.
    const Tiles groups{panels, ceil_div(panels, least(4, panels_at_once(kFormat, rows)))};
    for (Int group = 0; group < groups.count; ++group) {
      for (Int k = 0; k < depth; k += kDepthBlock) {
        multiply_tile(first_tile, groups.start(group), groups.size(group), k, 2048, kRowBytes);
      }
    }
  } else {
    const Int share = ceil_div(kRowBytes, tile_count);
    for (Int panel = 0; panel < panels; ++panel) {
      for (Int k = 0; k < depth; k += kDepthBlock) {
        // While the tiles use one block of weights, each fetches its share of the next.
        const Int length = least(kDepthBlock, depth - k);
        for (Int tile = 0; tile < tile_count; ++tile) {
          multiply_tile(first_tile + tile, panel, 1, k, least(kDepthBlock, depth) * kRowBytes + tile * share * length, share);
        }
      }
    }
  }
  for (Int row = 0; row < rows; ++row) finish_row(call, sums + row * kSumPitch, first_row + row, first_panel, panels);
}

void linear(const LinearCall& call) {
  constexpr decltype(&multiply_block<kInt8>) by_format[] = {multiply_block<kFloat32>, multiply_block<kFloat16>,
                                                            multiply_block<kBfloat16>, multiply_block<kInt8>};
  const Format format = call.matrix.format;
  const Staged staged = stage(call);
  const Int panels = ceil_div(call.outputs, call.gated ? kLanes : kPanel);
  // A block of rows stays in the second-level cache while the weights pass by.
  const Int block_rows = most(48, least(kBlockRows, (400 << 10) / staged_bytes(format, call.matrix.depth())));
  const Tiles blocks{staged.tiles.count, ceil_div(staged.tiles.count, block_rows / tile_rows(format))};
  // Small enough that the threads end together.
  const Int task_panels = staged.tiles.count == 1 ? 4 : 4;
  const Tiles groups{panels, least(panels, round_up(ceil_div(panels, task_panels), threads()))};
  parallel_for(blocks.count * groups.count, [&](Int task) {
    const Int block = task / groups.count, group = task % groups.count;
    by_format[format](call, staged, blocks.start(block), blocks.size(block), groups.start(group), groups.size(group));
  });
  expect(*call.next);
}
