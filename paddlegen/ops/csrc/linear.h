// Products with packed matrices. Each output is the sum of its depth blocks in order, and each block the sum of its
// terms in order, whatever the tiling: that makes a row's result the same bits in any batch.

constexpr int kTileRows = kAccumulators / 2;
constexpr Int kDepthBlock = 256;  // this much of a panel stays in the first-level cache
constexpr Int kBlockTiles = 192 / kTileRows;
constexpr Int kTaskPanels = 8;

// A strip is kWidth columns from a panel's first half, and their partners from its second.
template <Format kFormat>
INLINE void load_strip(const char* at, Floats& low, Floats& high) {
  if constexpr (kFormat == kBfloat16) {
    const Words words = load<Words>(at);
    low = (Floats)(words << 16);
    high = (Floats)(words & 0xffff0000);
  } else if constexpr (kFormat == kFloat16) {
    low = widen(load<Halves>(at));
    high = widen(load<Halves>(at + 32));
  } else {
    low = load(at);
    high = load(at + 64);
  }
}

// One depth block of a tile of rows, times some strips.
struct Product {
  const float* x;  // [depth / kLanes][rows][kLanes]
  const char* panel;
  Int panel_bytes, strip, depth;
  Int ahead, ahead_step;  // what to prefetch, in bytes from the weights being read
  float* sums;            // [rows][kTaskPanels * kPanel]
  bool first;
};

template <Format kFormat, int kRows, int kStrips>
__attribute__((noinline)) void multiply(const Product& p) {
  constexpr Int kRowBytes = kPanel * element_bytes(kFormat), kStripBytes = kWidth * (kFormat == kFloat16 ? 2 : 4);
  Floats low[kRows][kStrips] = {}, high[kRows][kStrips] = {};
  Int offsets[kStrips];
  UNROLL for (Int s = 0; s < kStrips; ++s) offsets[s] = s / kParts * p.panel_bytes + s % kParts * kStripBytes;
  const char* weights = p.panel + p.strip * kStripBytes;
  const char* ahead = weights + p.ahead;
  const Int ahead_step = p.ahead_step;
  for (const float *x = p.x, *end = x + p.depth * kRows; x < end; x += kLanes * kRows) {
    _Pragma("GCC unroll 2") for (Int k = 0; k < kLanes; ++k, weights += kRowBytes, ahead += ahead_step) {
      UNROLL for (Int s = 0; s < kStrips; ++s) {
        if (s % kParts == 0) __builtin_prefetch(ahead + offsets[s], 0, 2);
        if (s % kParts == 0 && kRowBytes > 64) __builtin_prefetch(ahead + offsets[s] + 64, 0, 2);
        Floats a, b;
        load_strip<kFormat>(weights + offsets[s], a, b);
        UNROLL for (Int r = 0; r < kRows; ++r) {
          const Floats value = splat(x[r * kLanes + k]);
          low[r][s] = fma(value, a, low[r][s]);
          high[r][s] = fma(value, b, high[r][s]);
        }
      }
    }
  }
  float* const sums = p.sums + p.strip * kWidth;
  const bool first = p.first;
  UNROLL for (Int r = 0; r < kRows; ++r) {
    UNROLL for (Int s = 0; s < kStrips; ++s) {
      float* to = sums + (r * kTaskPanels + s / kParts) * kPanel + s % kParts * kWidth;
      store(to, first ? low[r][s] : load(to) + low[r][s]);
      store(to + kLanes, first ? high[r][s] : load(to + kLanes) + high[r][s]);
    }
  }
}

// Few rows leave registers for several panels at once, and several streams draw more from memory than one.
constexpr Int panels_at_once(Int rows) { return most(1, least(4, kTileRows / rows / kParts)); }

template <Format kFormat, int kRows>
struct OverPanels {
  Product& product;

  template <int kPanels>
  void run() const {
    constexpr int kStrips = kRows * kParts <= kTileRows ? kPanels * kParts : 1;
    for (product.strip = 0; product.strip < kParts; product.strip += kStrips) multiply<kFormat, kRows, kStrips>(product);
  }
};

template <Format kFormat>
struct OverRows {
  Product& product;
  Int panels;

  template <int kRows>
  void run() const {
    with_count<panels_at_once(kRows)>(panels, OverPanels<kFormat, kRows>{product});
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

template <Format kFormat>
void multiply_block(const LinearCall& call, const float* x, Tiles tiles, Int first_tile, Int last_tile, Int first_panel,
                    Int panels) {
  constexpr Int kRowBytes = kPanel * element_bytes(kFormat), kPitch = kTaskPanels * kPanel;
  const Int depth = call.matrix.depth(), panel_bytes = call.matrix.panel_bytes();
  const Int first_row = tiles.start(first_tile), rows = tiles.start(last_tile) - first_row;
  const Int tile_count = last_tile - first_tile;
  float* sums = scratch<float>(kTaskScratch, rows * kPitch);
  const char* weights = call.matrix.data + first_panel * panel_bytes;

  const auto multiply_tile = [&](Int tile, Int panel, Int at_once, Int k, Int ahead, Int ahead_step) {
    const Int start = tiles.start(tile), size = tiles.size(tile);
    Product product{x + start * depth + k * size, weights + panel * panel_bytes + k * kRowBytes, panel_bytes, 0,
                    least(kDepthBlock, depth - k), ahead, ahead_step,
                    sums + (start - first_row) * kPitch + panel * kPanel, k == 0};
    with_count<kTileRows>(size, OverRows<kFormat>{product, at_once});
  };

  if (tile_count == 1) {
    // Each weight is used once, so read them in the order in which they lie.
    const Tiles groups{panels, ceil_div(panels, panels_at_once(rows))};
    for (Int group = 0; group < groups.count; ++group) {
      for (Int k = 0; k < depth; k += kDepthBlock) {
        multiply_tile(first_tile, groups.start(group), groups.size(group), k, 2048, kRowBytes);
      }
    }
  } else {
    const Int share = ceil_div(kRowBytes, tile_count);
    for (Int k = 0; k < depth; k += kDepthBlock) {
      for (Int panel = 0; panel < panels; ++panel) {
        // While the tiles use one block of weights, each fetches its share of the next.
        Int next = panel_bytes;
        if (panel == panels - 1) {
          next += k + kDepthBlock < depth ? kDepthBlock * kRowBytes - panels * panel_bytes : -k * kRowBytes;
        }
        for (Int tile = 0; tile < tile_count; ++tile) {
          multiply_tile(first_tile + tile, panel, 1, k, next + tile * share * least(kDepthBlock, depth - k), share);
        }
      }
    }
  }
  for (Int row = 0; row < rows; ++row) finish_row(call, sums + row * kPitch, first_row + row, first_panel, panels);
}

void linear(const LinearCall& call) {
  const Int inputs = call.matrix.inputs, depth = call.matrix.depth();
  const Tiles tiles{call.rows, ceil_div(call.rows, kTileRows)};
  float* x = scratch<float>(kCallScratch, call.rows * depth);
  parallel_runs(tiles.count, 48 / kTileRows, [&](Int begin, Int end) {
    for (Int tile = begin; tile < end; ++tile) {
      const Int start = tiles.start(tile), size = tiles.size(tile);
      for (Int row = 0; row < size; ++row) {
        norm_row(call.norm, call.x + (start + row) * inputs, inputs, x + start * depth + row * kLanes, size * kLanes, true);
      }
    }
  });

  const Int panels = ceil_div(call.outputs, call.gated ? kLanes : kPanel), ways = threads();
  const Tiles blocks{tiles.count, ceil_div(tiles.count, kBlockTiles)};
  const Tiles groups{panels, least(panels, round_up(ceil_div(panels, kTaskPanels), ways))};
  const auto multiply_block_as = call.matrix.format == kBfloat16  ? multiply_block<kBfloat16>
                                 : call.matrix.format == kFloat16 ? multiply_block<kFloat16>
                                                                  : multiply_block<kFloat32>;
  parallel_for(blocks.count * groups.count, [&](Int task) {
    // Threads take tasks in turn. Dealing them out like this lets each read on where its last one ended.
    const Int block = task / groups.count, turn = task % groups.count;
    const Int group = groups.count % ways ? turn : turn % ways * (groups.count / ways) + turn / ways;
    multiply_block_as(call, x, tiles, blocks.start(block), blocks.start(block + 1), groups.start(group), groups.size(group));
  });
}

void embed(const EmbedCall& call) {
  const Matrix& matrix = call.matrix;
  parallel_runs(call.count, 8, [&](Int begin, Int end) {
    for (Int token = begin; token < end; ++token) {
      const char* column = matrix.column(call.ids[token]);
      float* out = call.out + token * matrix.inputs;
      for (Int at = 0; at < matrix.inputs; at += kWidth) {
        Floats values = {};
        Halves halves = {};
        for (Int lane = 0; lane < kWidth; ++lane) {
          if (matrix.format == kFloat32) values[lane] = load<float>(column + (at + lane) * kPanel * 4);
          else halves[lane] = load<uint16_t>(column + (at + lane) * kPanel * 2);
        }
        if (matrix.format == kFloat16) values = widen(halves);
        if (matrix.format == kBfloat16) values = (Floats)(__builtin_convertvector(halves, Words) << 16);
        store_some(out + at, values, matrix.inputs - at);
      }
    }
  });
}
