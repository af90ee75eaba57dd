// Matrix multiplication with integer weights in groups, of 4, 5, 6 or 8 bits. Activations are rounded to int8, with a
// scale for each 32. A group then adds `scale * dot(integers, activations) + offset * sum(activations)`.

constexpr Int kWord = 32;    // so many inputs of a column take `bits` words
constexpr Int kChunk = 256;  // the inputs that are unpacked at once, which stay in the L1 cache
// Both the integer sums of a group and the float sums of a chunk are held in registers.
constexpr int kGroupedRows = kAccumulators / 4;

// The activations of one row for 32 inputs. The two arrays are for its halves, or without groups of 16 for the whole.
struct GroupedBlock {
  int8_t values[kWord];
  float scale, sums[2];
  int32_t starts[2];  // the initial values of the accumulators, where `for_products` shifts the weights
};

// Quantizes a row of activations into blocks `pitch` apart. It overwrites `x`.
inline void quantize_for_groups(const Matrix& matrix, float* x, GroupedBlock* out, Int pitch) {
  const Groups& groups = matrix.groups;
  for (Int at = 0; groups.gains && at < matrix.inputs; at += kWidth) {
    store(x + at, load(x + at) * load_some(groups.gains + at, matrix.inputs - at));
  }
  for (Int at = 0; at < matrix.depth; at += kWord, out += pitch) {
    float gathered[kWord];
    for (Int k = 0; groups.order && k < kWord; ++k) {
      gathered[k] = groups.order[at + k] < 0 ? 0 : x[groups.order[at + k]];
    }
    const float* values = groups.order ? gathered : x + at;
    Floats top = splat(kLeastScale * 127), nans = {};
    UNROLL for (Int k = 0; k < kWord; k += kWidth) {
      const Floats value = load(values + k);
      top = larger(groups.bits == 8 ? size_with_room(value) : magnitude(value), top);
      nans += value * 0;
    }
    const float scale = lane_max(top) * (1.f / 127), inverse = 1 / scale;
    Words totals[2] = {};
    UNROLL for (Int k = 0; k < kWord; k += kWidth) {
      const Words whole = rounded(load(values + k) * inverse);
      store(out->values + k, low_bytes(whole));
      totals[k / kLanes] += whole;
    }
    if (groups.group > kLanes) totals[0] = totals[1] += totals[0];
    out->scale = any(nans != nans) ? __builtin_nanf("") : scale;
    UNROLL for (Int half = 0; half < 2; ++half) {
      const uint32_t total = lane_sum(totals[half]);
      out->sums[half] = int32_t(total) * scale;
      out->starts[half] = total * uint32_t(kWeightOffset - kOffsetInProducts);
    }
  }
}

// The integers of four inputs, a byte each, for kWidth columns. `step` counts the fours of the 32 inputs at `words`.
template <int kBits>
INLINE Words integers(const char* words, int step) {
  const auto word = [&](int index) { return load<Words>(words + index * 4 * kPanel); };
  if constexpr (kBits == 8) return word(step);
  Words result = word(step % 4) >> step / 4 * 4 & 0x0f0f0f0f;
  UNROLL for (int bit = 4; bit < kBits; ++bit) {
    result |= (step > bit ? word(bit) >> (step - bit) : word(bit) << (bit - step)) & 0x01010101u << bit;
  }
  return result;
}

// Calls body.run<bits>().
template <class Body>
INLINE void with_bits(Int bits, const Body& body) {
  if (bits == 4) body.template run<4>();
  else if (bits == 5) body.template run<5>();
  else if (bits == 6) body.template run<6>();
  else body.template run<8>();
}

// One chunk of a panel, as the microkernel reads it.
struct Chunk {
  const char* words;
  Int blocks;   // of 32 inputs
  bool halves;  // whether each 16 inputs have a scale and an offset, and not each 32
  alignas(64) float scales[kChunk / kLanes][kPanel], offsets[kChunk / kLanes][kPanel];
  alignas(64) char bytes[kChunk * kPanel];
};

// Walks through consecutive panels, chunk by chunk. It counts its way through the groups, since dividing is slow.
class ChunkReader {
 public:
  ChunkReader(const Matrix& matrix, Int panel) : groups_(matrix.groups), depth_(matrix.depth), left_(depth_) {
    words_ = matrix.data + panel * depth_ * groups_.bits * 4;
    span_ = panel * ceil_div(depth_, groups_.span) * kPanel;
    group_ = panel * ceil_div(depth_, groups_.group) * kPanel;
  }

  INLINE void read(Chunk& chunk) {
    const Groups groups = groups_;
    const Int length = least(kChunk, left_), step = least(kWord, groups.group), bytes = groups.halves ? 2 : 4;
    const float symmetric = -(1 << (groups.bits - 1));
    chunk.words = words_, chunk.blocks = length / kWord, chunk.halves = step < kWord;
    words_ += length * groups.bits * 4;
    const auto number = [&](const char* numbers, const int8_t* factors, Int column) {
      const char* at = numbers + (span_ + column) * bytes;
      const Floats value = groups.halves ? widen(load<Halves>(at)) : load(at);
      if (column == 0) prefetch(at + kLeadBytes / 8);
      if (column == 0 && factors) prefetch(factors + group_ + kLeadBytes / 8);
      return factors ? value * widen(load<Bytes>(factors + group_ + column)) : value;
    };
    for (Int at = 0, index = 0; at < length; at += step, ++index) {
      UNROLL for (Int column = 0; column < kPanel; column += kWidth) {
        const Floats scale = number(groups.scales, groups.scale_factors, column);
        store(chunk.scales[index] + column, scale);
        store(chunk.offsets[index] + column,
              groups.offsets ? number(groups.offsets, groups.offset_factors, column) : scale * symmetric);
      }
      const bool panel_ends = (left_ -= step) == 0;
      if ((in_group_ += step) == groups.group || panel_ends) in_group_ = 0, group_ += kPanel;
      if ((in_span_ += step) == groups.span || panel_ends) in_span_ = 0, span_ += kPanel;
    }
    if (left_ == 0) left_ = depth_;
  }

 private:
  const Groups& groups_;
  const char* words_;
  Int depth_, left_;                // the inputs of a panel, and those of this one that are yet to come
  Int span_, group_;                // indices into the scales, and into their factors
  Int in_span_ = 0, in_group_ = 0;  // the inputs that have passed in them
};

// The microkernel: a tile of rows times a chunk.
struct MultiplyChunk {
  const Chunk& chunk;
  const GroupedBlock* x;  // [blocks][rows]
  float* sums;            // [rows][kSumPitch]
  const char* ahead;      // what to prefetch
  Int ahead_lines;        // for each block

  template <int kRows, int kBits = 8>
  NOINLINE void run() const {
    const bool halves = chunk.halves;
    const char* fetch = ahead;
    const Int lines = kBits < 8 ? 2 * kBits : ahead_lines;
    for (Int column = 0; column < kLanes; column += kWidth) {
      Floats totals[kRows][2] = {};
      Ints dots[kRows][2];
      const char* words = chunk.words + 4 * column;
      const float *scales = chunk.scales[0] + column, *offsets = chunk.offsets[0] + column;
      for (const GroupedBlock *row = x, *end = x + chunk.blocks * kRows; row < end; row += kRows) {
        for (Int line = 0; column == 0 && line < lines; ++line, fetch += 64) prefetch(fetch);
        UNROLL for (int half = 0; half < 2; ++half) {
          if (half == 0 || halves) {
            UNROLL for (int r = 0; r < kRows; ++r) {
              dots[r][0] = dots[r][1] = Ints{} + (kWeightOffset == kOffsetInProducts ? 0 : row[r].starts[half]);
            }
          }
          UNROLL for (int step = 4 * half; step < 4 * half + 4; ++step) {
            const Words low = for_products(integers<kBits>(words, step));
            const Words high = for_products(integers<kBits>(words + 4 * kLanes, step));
            UNROLL for (int r = 0; r < kRows; ++r) {
              const Words value = Words{} + load<uint32_t>(row[r].values + 4 * step);
              dots[r][0] = dot_bytes(dots[r][0], low, value);
              dots[r][1] = dot_bytes(dots[r][1], high, value);
            }
          }
          if (half == 0 && !halves) continue;
          UNROLL for (int r = 0; r < kRows; ++r) {
            UNROLL for (int side = 0; side < 2; ++side) {
              const Floats dot = __builtin_convertvector(dots[r][side], Floats);
              totals[r][side] = fma(load(offsets + side * kLanes), splat(row[r].sums[half]), totals[r][side]);
              totals[r][side] = fma(dot, load(scales + side * kLanes) * row[r].scale, totals[r][side]);
            }
          }
          scales += kPanel, offsets += kPanel;
        }
        words += kBits * 4 * kPanel;
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int side = 0; side < 2; ++side) {
          float* to = sums + r * kSumPitch + side * kLanes + column;
          store(to, load(to) + totals[r][side]);
        }
      }
    }
  }
};

// A single row is bound by memory, and uses each weight once. So it unpacks in registers.
struct MultiplyPacked {
  MultiplyChunk multiply;

  template <int kBits>
  void run() const {
    multiply.run<1, kBits>();
  }
};

// Widens a chunk's integers to 8 bits, once for all the rows that use them.
struct UnpackChunk {
  Chunk& chunk;

  template <int kBits>
  void run() const {
    if constexpr (kBits == 8) return;
    const char* words = chunk.words;
    char* out = chunk.bytes;
    for (Int block = chunk.blocks; block > 0; --block, words += kBits * 4 * kPanel, out += kWord * kPanel) {
      UNROLL for (Int at = 0; at < 4 * kPanel; at += 4 * kWidth) {
        UNROLL for (int step = 0; step < 8; ++step) {
          store(out + step * 4 * kPanel + at, integers<kBits>(words + at, step));
        }
      }
    }
    chunk.words = chunk.bytes;
  }
};

inline void multiply_groups(const Matrix& matrix, const RowBlock& rows, Int first_panel, Int panels) {
  const Int bits = matrix.groups.bits, blocks = matrix.depth / kWord, count = rows.start(rows.tile_count);
  const GroupedBlock* x = reinterpret_cast<const GroupedBlock*>(rows.x);
  // Each tile prefetches its share of the chunk after the next.
  const Int lines = ceil_div(2 * bits, rows.tile_count);
  ChunkReader reader(matrix, first_panel);
  Chunk chunk;
  for (Int panel = 0; panel < panels; ++panel) {
    for (Int block = 0; block < blocks; block += kChunk / kWord) {
      reader.read(chunk);
      const char* ahead = chunk.words + 2 * kChunk * bits * 4;
      float* sums = rows.sums + panel * kPanel;
      if (count == 1) {
        with_bits(bits, MultiplyPacked{{chunk, x + block, sums, ahead, lines}});
        continue;
      }
      with_bits(bits, UnpackChunk{chunk});
      for (Int tile = 0, start = 0; tile < rows.tile_count; ++tile, ahead += lines * chunk.blocks * 64) {
        const Int size = rows.start(tile + 1) - start;
        const GroupedBlock* tile_x = x + start * blocks + block * size;
        with_count<kGroupedRows>(size, MultiplyChunk{chunk, tile_x, sums + start * kSumPitch, ahead, lines});
        start += size;
      }
    }
  }
}

// Dequantizes one column, for an embedding lookup.
inline void read_grouped_column(const Matrix& matrix, Int column, float* out) {
  const Groups& groups = matrix.groups;
  const Int lane = column % kPanel;
  ChunkReader reader(matrix, column / kPanel);
  Chunk chunk;
  for (Int first = 0; first < matrix.depth; first += kChunk) {
    reader.read(chunk);
    with_bits(groups.bits, UnpackChunk{chunk});
    for (Int k = 0; k < chunk.blocks * kWord; ++k) {
      const Int input = groups.order ? groups.order[first + k] : first + k;
      const Int index = chunk.halves ? k / kLanes : k / kWord;
      if (input < 0 || input >= matrix.inputs) continue;
      const uint8_t integer = chunk.words[(k / 4 * kPanel + lane) * 4 + k % 4];
      const float value = integer * chunk.scales[index][lane] + chunk.offsets[index][lane];
      out[input] = groups.gains ? value * groups.gains[input] : value;
    }
  }
}
