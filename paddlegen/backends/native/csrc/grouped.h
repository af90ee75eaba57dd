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
  const Words low = word(step % 4) >> step / 4 * 4 & 0x0f0f0f0f;
  if constexpr (kBits == 4) return low;
  Words high = word(4);
  int place = step;
  if constexpr (kBits == 6) {
    // The two top bits of every other step are brought side by side, which four steps then share.
    const Words fifth = high >> step % 2, sixth = word(5) << (1 - step % 2);
    high = ((fifth ^ sixth) & 0x55555555) ^ sixth, place = step & -2;
  }
  return low | ((place > 4 ? high >> (place - 4) : high << (4 - place)) & (kBits == 6 ? 0x30303030 : 0x10101010));
}

// So many steps' pairs of products fit in 16 bits: 2 * 127 * 15 * 8 is less than 2 ** 15.
constexpr int run_steps(Int bits) { return kSumsPairs && bits < 8 ? 128 >> bits : 1; }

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
    constexpr Int kVectors = kPanel / kWidth;
    const Groups groups = groups_;
    const Int length = least(kChunk, left_), step = least(kWord, groups.group);
    chunk.words = words_, chunk.blocks = length / kWord, chunk.halves = step < kWord;
    words_ += length * groups.bits * 4;
    const auto of_span = [&](const char* numbers, Floats* out) __attribute__((always_inline)) {
      const char* at = numbers + span_ * (groups.halves ? 2 : 4);
      prefetch(at + kLeadBytes / 4);
      if (groups.halves) UNROLL for (Int v = 0; v < kVectors; ++v) out[v] = widen(load<Halves>(at + 2 * v * kWidth));
      else UNROLL for (Int v = 0; v < kVectors; ++v) out[v] = load(at + 4 * v * kWidth);
    };
    const auto factor = [&](const int8_t* factors, Int v) { return widen(load<Bytes>(factors + group_ + v * kWidth)); };
    const float symmetric = -(1 << (groups.bits - 1));
    float *scale_row = chunk.scales[0], *offset_row = chunk.offsets[0];
    for (Int at = 0; at < length;) {
      Floats scales[kVectors], offsets[kVectors];
      of_span(groups.scales, scales);
      if (groups.offsets) of_span(groups.offsets, offsets);
      else UNROLL for (Int v = 0; v < kVectors; ++v) offsets[v] = scales[v] * symmetric;
      const Int run = least(length - at, groups.span - in_span_);
      for (const Int end = at + run; at < end; at += step, scale_row += kPanel, offset_row += kPanel) {
        if (groups.offset_factors) {
          prefetch(groups.scale_factors + group_ + kLeadBytes / 4);
          prefetch(groups.offset_factors + group_ + kLeadBytes / 4);
          UNROLL for (Int v = 0; v < kVectors; ++v) {
            store(scale_row + v * kWidth, scales[v] * factor(groups.scale_factors, v));
            store(offset_row + v * kWidth, offsets[v] * factor(groups.offset_factors, v));
          }
        } else if (groups.scale_factors) {
          prefetch(groups.scale_factors + group_ + kLeadBytes / 4);
          UNROLL for (Int v = 0; v < kVectors; ++v) {
            const Floats shared = factor(groups.scale_factors, v);
            store(scale_row + v * kWidth, scales[v] * shared), store(offset_row + v * kWidth, offsets[v] * shared);
          }
        } else {
          UNROLL for (Int v = 0; v < kVectors; ++v) {
            store(scale_row + v * kWidth, scales[v]), store(offset_row + v * kWidth, offsets[v]);
          }
        }
        if ((in_group_ += step) == groups.group) in_group_ = 0, group_ += kPanel;
      }
      if ((in_span_ += run) == groups.span) in_span_ = 0, span_ += kPanel;
    }
    if ((left_ -= length) > 0) return;
    // The panel's last group and span may be short.
    left_ = depth_, group_ += in_group_ ? kPanel : 0, span_ += in_span_ ? kPanel : 0;
    in_group_ = in_span_ = 0;
  }

 private:
  const Groups& groups_;
  const char* words_;
  Int depth_, left_;                // the inputs of a panel, and those of this one that are yet to come
  Int span_, group_;                // indices into the scales, and into their factors
  Int in_span_ = 0, in_group_ = 0;  // the inputs that have passed in them
};

// The microkernel: a tile of rows times a chunk, whose integers have kBits as they are stored. The products of kRun
// steps are summed in 16 bits.
template <int kBits, int kRun>
struct MultiplyChunk {
  const Chunk& chunk;
  const GroupedBlock* x;  // [blocks][rows]
  float* sums;            // [rows][kSumPitch]
  const char* ahead;      // what to prefetch
  Int ahead_lines;        // for each block

  template <int kRows>
  NOINLINE void run() const {
    // A single row takes more columns at once, so that it reads memory in order.
    constexpr int kVectors = 2 * (kRows == 1 ? least(kParts, 2) : 1), kPasses = kPanel / kWidth / kVectors;
    const auto column_of = [](int v) { return v / 2 * kWidth + v % 2 * kLanes; };
    const bool halves = kRun < 8 && chunk.halves;
    const char* fetch = ahead;
    const Int lines = ceil_div(kBits < 8 ? 2 * kBits : ahead_lines, kPasses);
    for (Int first = 0; first < kLanes; first += kLanes / kPasses) {
      Floats totals[kRows][kVectors] = {};
      Ints dots[kRows][kVectors];
      Shorts pairs[kRows][kVectors];
      const char* words = chunk.words + 4 * first;
      const float *scales = chunk.scales[0] + first, *offsets = chunk.offsets[0] + first;
      for (const GroupedBlock *row = x, *end = x + chunk.blocks * kRows; row < end; row += kRows) {
        for (Int line = 0; line < lines; ++line, fetch += 64) prefetch(fetch);
        UNROLL for (int half = 0; half < 2; ++half) {
          if (half == 0 || halves) {
            UNROLL for (int r = 0; r < kRows; ++r) {
              const int32_t start = kWeightOffset == kOffsetInProducts ? 0 : row[r].starts[half];
              UNROLL for (Ints& dot : dots[r]) dot = Ints{} + start;
            }
          }
          UNROLL for (int step = 4 * half; step < 4 * half + 4; ++step) {
            Words weights[kVectors];
            UNROLL for (int v = 0; v < kVectors; ++v) {
              weights[v] = for_products(integers<kBits>(words + 4 * column_of(v), step));
            }
            UNROLL for (int r = 0; r < kRows; ++r) {
              const Words value = Words{} + load<uint32_t>(row[r].values + 4 * step);
              UNROLL for (int v = 0; v < kVectors; ++v) {
                Shorts& own = pairs[r][v];
                if constexpr (kRun == 1) dots[r][v] = dot_bytes(dots[r][v], weights[v], value);
                else own = step % kRun ? add_byte_pairs(own, weights[v], value) : dot_byte_pairs(weights[v], value);
                if (kRun > 1 && step % kRun == kRun - 1) dots[r][v] += join_pairs(own);
              }
            }
          }
          if (half == 0 && !halves) continue;
          UNROLL for (int r = 0; r < kRows; ++r) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
              const Floats dot = __builtin_convertvector(dots[r][v], Floats);
              totals[r][v] = fma(load(offsets + column_of(v)), splat(row[r].sums[half]), totals[r][v]);
              totals[r][v] = fma(dot, load(scales + column_of(v)) * row[r].scale, totals[r][v]);
            }
          }
          scales += kPanel, offsets += kPanel;
        }
        words += kBits * 4 * kPanel;
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          float* to = sums + r * kSumPitch + first + column_of(v);
          store(to, load(to) + totals[r][v]);
        }
      }
    }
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

template <int kBits, int kRun = run_steps(kBits)>
void multiply_chunks(const Matrix& matrix, const RowBlock& rows, Int first_panel, Int panels) {
  const Int blocks = matrix.depth / kWord, count = rows.start(rows.tile_count);
  const GroupedBlock* x = reinterpret_cast<const GroupedBlock*>(rows.x);
  // Each tile prefetches its share of the chunk after the next. With AVX2, a single row was measured to want less lead.
  const Int lead = count == 1 && kWidth == 8 ? 3072 : 2 * kChunk * kBits * 4;
  const Int lines = ceil_div(2 * kBits, rows.tile_count);
  ChunkReader reader(matrix, first_panel);
  Chunk chunk;
  for (Int panel = 0; panel < panels; ++panel) {
    for (Int block = 0; block < blocks; block += kChunk / kWord) {
      reader.read(chunk);
      const char* ahead = chunk.words + lead;
      float* sums = rows.sums + panel * kPanel;
      // A single row uses each weight once, so it unpacks in registers.
      if (count == 1) {
        MultiplyChunk<kBits, kRun>{chunk, x + block, sums, ahead, lines}.template run<1>();
        continue;
      }
      UnpackChunk{chunk}.run<kBits>();
      for (Int tile = 0, start = 0; tile < rows.tile_count; ++tile, ahead += lines * chunk.blocks * 64) {
        const Int size = rows.start(tile + 1) - start;
        const GroupedBlock* tile_x = x + start * blocks + block * size;
        with_count<kGroupedRows>(size, MultiplyChunk<8, kRun>{chunk, tile_x, sums + start * kSumPitch, ahead, lines});
        start += size;
      }
    }
  }
}

inline void multiply_groups(const Matrix& matrix, const RowBlock& rows, Int first_panel, Int panels) {
  const Int bits = matrix.groups.bits;
  if (bits == 8) multiply_chunks<8>(matrix, rows, first_panel, panels);
  else if (bits == 6) multiply_chunks<6>(matrix, rows, first_panel, panels);
  else if (bits == 5) multiply_chunks<5>(matrix, rows, first_panel, panels);
  else if (matrix.groups.group >= kWord) multiply_chunks<4>(matrix, rows, first_panel, panels);
  else multiply_chunks<4, run_steps(5)>(matrix, rows, first_panel, panels);  // a run must end with its group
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
