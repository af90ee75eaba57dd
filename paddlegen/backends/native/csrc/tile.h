// The matmul microkernel: a few rows times some strips of a panel, with all accumulators in registers.

constexpr Int kTaskPanels = 8;
// A single row is bound by memory, which serves several long streams faster than one. So it reads panels side by side.
constexpr int kLoneStreams = kAccumulators / 2 / kParts < 3 ? 1 : 3;
constexpr Int kLoneTaskPanels = 24;
// How many streams are prefetched. With AVX2, the hardware prefetcher was measured to do better on several.
template <int kStreams>
constexpr int kPrefetched = kStreams > 1 && kWidth == 8 ? 0 : kStreams;
// The prefetch distance. With AVX2, a longer one was measured to be slower.
constexpr Int kLeadBytes = 256 * kWidth;
// An odd number of cache lines keeps the rows' sums out of each other's cache sets.
constexpr Int kSumPitch = kTaskPanels * kPanel + kLanes;

// Some consecutive tiles, as a task sees them.
struct RowBlock {
  const char* x;  // the staged rows, tile after tile
  Tiles tiles;
  Int first_tile, tile_count;
  float* sums;  // [rows][kSumPitch]

  // The first row of one of its tiles, counted from its own first.
  Int start(Int tile) const { return tiles.start(first_tile + tile) - tiles.start(first_tile); }
};

// A strip is kWidth columns from a panel's first half, and the matching columns from its second.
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

// The microkernel's arguments: one depth block of a tile of rows, times some strips.
struct TileMatmul {
  const char* x;  // [depth / kLanes][rows][kLanes] lanes, or in int8 [depth / kBlock][rows] blocks
  const char* panel;
  Int strip, depth;
  const char* ahead;              // what to prefetch
  Int ahead_step;                 // and its advance for each input
  float* sums;                    // [rows][kSumPitch]
  Int panels_apart, bytes_apart;  // from one stream to the next

  // `s` counts the strips of the first stream, then those of the second, and so on.
  template <int kStrips>
  INLINE float* sums_of(Int row, Int s) const {
    return sums + row * kSumPitch + s / kStrips * panels_apart * kPanel + (strip + s % kStrips) * kWidth;
  }
};

template <Format kFormat, int kRows, int kStrips, int kStreams>
NOINLINE void multiply_floats(const TileMatmul& p) {
  constexpr Int kRowBytes = kPanel * lane_bytes(kFormat), kStripBytes = kWidth * (kFormat == kFloat16 ? 2 : 4);
  Floats low[kRows][kStreams * kStrips] = {}, high[kRows][kStreams * kStrips] = {};
  const char* weights = p.panel + p.strip * kStripBytes;
  const char* ahead = p.ahead;
  const Int ahead_step = p.ahead_step * per_lane(kFormat), apart = p.bytes_apart;
  const float* x = reinterpret_cast<const float*>(p.x);
  for (const float* end = x + p.depth / per_lane(kFormat) * kRows; x < end; x += kLanes * kRows) {
    _Pragma("GCC unroll 2") for (Int k = 0; k < kLanes; ++k, weights += kRowBytes, ahead += ahead_step) {
      UNROLL for (Int stream = 0; stream < kPrefetched<kStreams>; ++stream) {
        prefetch(ahead + stream * apart);
        if (kRowBytes > 64) prefetch(ahead + stream * apart + 64);
      }
      UNROLL for (Int s = 0; s < kStreams * kStrips; ++s) {
        Floats a, b;
        load_strip<kFormat>(weights + s / kStrips * apart + s % kStrips * kStripBytes, a, b);
        // Forces a reload of x for each strip. To keep it in registers, the compiler would spill the accumulators.
        if (kRows > 2 && kStrips > 1) asm("" : "+r"(x));
        UNROLL for (Int r = 0; r < kRows; ++r) {
          const Floats value = broadcast(x + r * kLanes + k);
          low[r][s] = multiply_add<kFormat>(value, a, low[r][s]);
          high[r][s] = multiply_add<kFormat>(value, b, high[r][s]);
        }
      }
    }
  }
  UNROLL for (Int r = 0; r < kRows; ++r) {
    UNROLL for (Int s = 0; s < kStreams * kStrips; ++s) {
      float* to = p.sums_of<kStrips>(r, s);
      store(to, load(to) + low[r][s]);
      store(to + kLanes, load(to + kLanes) + high[r][s]);
    }
  }
}
