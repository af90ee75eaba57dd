// Attention's microkernels: a few queries against one segment of keys, with all accumulators in registers.
// Sums run in position order, so tiling never changes a result.

constexpr int kTileQueries = kAccumulators / 2;
// Key positions are split into segments, each with a softmax of its own, as in flash decoding. A segment's scores fit
// the L1 cache, and several threads can work on one long sequence.
constexpr Int kSegment = 256;
// Leaves room for a vector store that overhangs its segment at either end.
constexpr Int kScorePitch = kSegment + 3 * kLanes;

constexpr int tile_vectors(int queries) { return 4 * queries <= kAccumulators ? 4 : 2; }

// The cache blocks of one key-value head of a sequence. `last` is the last block that is read.
struct HeadBlocks {
  char* const* blocks;
  Int offset, last;

  const char* operator()(Int index) const { return blocks[index] + offset; }
};

// Some queries that share a key-value head, and the keys of one segment that any of them sees.
struct Segment {
  const AttendCall& call;
  BlockLayout layout;
  HeadBlocks block, next;  // its own blocks, and those that the thread is likely to read next
  Int origin, begin, end;  // positions
  const float* queries;    // [key_steps][count], or for a latent cache [count][value_width]
  float* scores;           // [count][kScorePitch], from `origin` on
  float* mixed;            // [count][value_width]
};

// Unrolling gains about 5% where the keys are in the L2 cache. Elsewhere it would only lengthen the build.
template <bool kUnroll, class Step>
INLINE void repeat(Int count, const Step& step) {
  if constexpr (kUnroll) {
    _Pragma("GCC unroll 4") for (Int done = 0; done < count; ++done) step();
  } else {
    _Pragma("GCC unroll 1") for (Int done = 0; done < count; ++done) step();
  }
}

// With kPrefetch the blocks are taken to be in memory, and without it in the L2 cache.
template <Format kFormat, bool kPrefetch>
struct ScoreKeys {
  const Segment& segment;

  template <int kQueries>
  NOINLINE void run() const {
    constexpr int kVectors = tile_vectors(kQueries);
    constexpr Int kLaneBytes = lane_bytes(kFormat);
    const BlockLayout& layout = segment.layout;
    const Int size = segment.call.block_size, pitch = layout.slots * kLaneBytes, end = segment.end;
    const Int key_bytes = layout.values;
    for (Int index = segment.begin / size, slot = segment.begin % size / kWidth * kWidth; index * size + slot < end;) {
      const char *keys[kVectors], *scales[kVectors];
      Int positions[kVectors];
      UNROLL for (Int v = 0; v < kVectors; ++v) {
        // Past the segment's end, the last vector is computed again.
        const bool again = v > 0 && index * size + slot >= end;
        keys[v] = again ? keys[v - 1] : segment.block(index) + slot * kLaneBytes;
        scales[v] = again ? scales[v - 1] : segment.block(index) + layout.key_scales + 4 * slot;
        positions[v] = again ? positions[v - 1] : index * size + slot;
        if ((slot += kWidth) >= size) slot = 0, ++index;
      }
      Floats sums[kQueries][kVectors] = {};
      const float* queries = segment.queries;
      Int at = 0;
      repeat<!kPrefetch>(layout.key_steps, [&]() __attribute__((always_inline)) {
        Floats key[kVectors];
        UNROLL for (Int v = 0; v < kVectors; ++v) {
          key[v] = load_cached<kFormat>(keys[v] + at);
          // The block's values follow its keys, and are read next.
          if (kPrefetch && v % kParts == 0) prefetch(keys[v] + key_bytes + at);
        }
        UNROLL for (Int q = 0; q < kQueries; ++q) {
          const Floats query = broadcast(queries + q);
          UNROLL for (Int v = 0; v < kVectors; ++v) sums[q][v] = multiply_add<kFormat>(query, key[v], sums[q][v]);
        }
        at += pitch, queries += kQueries;
      });
      // Stored in ascending order, so that the next block overwrites the scores of a short block's unused slots.
      float* scores = segment.scores;
      UNROLL for (Int v = 0; v < kVectors; ++v) positions[v] -= segment.origin;
      UNROLL for (Int v = 0; v < kVectors; ++v) {
        UNROLL for (Int q = 0; q < kQueries; ++q) {
          store(scores + q * kScorePitch + positions[v], kFormat == kInt8 ? sums[q][v] * load(scales[v]) : sums[q][v]);
        }
      }
    }
  }
};

// A latent cache lies as values do, so each score is a dot product along a row. It adds in kLanes lanes, as `sum_over`
// does. Two neighbouring keys are taken at once, which in kBfloat16Pairs share their words.
template <Format kFormat>
struct ScoreLatents {
  const Segment& segment;

  template <int kQueries>
  NOINLINE void run() const {
    constexpr Int kLaneBytes = lane_bytes(kFormat);
    const Int size = segment.call.block_size, width = segment.layout.value_width;
    for (Int first = segment.begin & -2; first < segment.end; first += 2) {
      const char* keys[2];
      float scales[2] = {1, 1};
      UNROLL for (Int k = 0; k < 2; ++k) {
        const Int position = most(segment.begin, least(first + k, segment.end - 1)), slot = position % size;
        const char* block = segment.block(position / size);
        keys[k] = block + slot / per_lane(kFormat) * width * kLaneBytes;
        if constexpr (kFormat == kInt8) scales[k] = load<float>(block + segment.layout.value_scales + 4 * slot);
      }
      Floats parts[2 * kQueries][kParts];
      _Pragma("GCC unroll 1") for (Int part = 0; part < kParts; ++part) {
        Floats sums[kQueries][2] = {};
        _Pragma("GCC unroll 1") for (Int at = part * kWidth; at < width; at += kLanes) {
          Floats even = load_cached<kFormat>(keys[0] + at * kLaneBytes);
          Floats odd = load_cached<kFormat>(keys[1] + at * kLaneBytes);
          if constexpr (kFormat == kBfloat16Pairs) load_strip<kBfloat16>(keys[0] + at * kLaneBytes, even, odd);
          UNROLL for (Int q = 0; q < kQueries; ++q) {
            const Floats query = load(segment.queries + q * width + at);
            sums[q][0] = fma(query, even, sums[q][0]), sums[q][1] = fma(query, odd, sums[q][1]);
          }
        }
        UNROLL for (Int q = 0; q < kQueries; ++q) parts[2 * q][part] = sums[q][0], parts[2 * q + 1][part] = sums[q][1];
      }
      _Pragma("GCC unroll 2") for (Int index = 0; index < 2 * kQueries; ++index) {
        float* score = segment.scores + index / 2 * kScorePitch + (first - segment.origin) + index % 2;
        *score = sum_of_parts(parts[index]) * scales[index % 2];
      }
    }
  }
};

template <Format kFormat, bool kPrefetch, int kQueries>
struct MixValues {
  const Segment& segment;
  Int column;

  template <int kVectors>
  NOINLINE void run() const {
    constexpr Int kLaneBytes = lane_bytes(kFormat), kStep = per_lane(kFormat);
    const BlockLayout& layout = segment.layout;
    const Int size = segment.call.block_size, width = layout.value_width, pitch = width * kLaneBytes;
    const Int begin = segment.begin / kStep * kStep, end = round_up(segment.end, kStep);
    const Int blocks = ceil_div(kSegment, size);
    Floats sums[kQueries][kVectors] = {};
    const float* weights = segment.scores + (begin - segment.origin) / kStep;
    for (Int index = begin / size, slot = begin % size; index * size < end; ++index, slot = 0) {
      const char* values = segment.block(index) + layout.values + slot / kStep * pitch + column * kLaneBytes;
      const char *scale = segment.block(index) + layout.value_scales + 4 * slot, *ahead = values;
      if constexpr (kPrefetch) {
        // The hardware prefetcher cannot follow scattered blocks, so prefetch the next segment's or head's keys.
        const Int later = index + blocks, wrapped = least(index % blocks, segment.next.last);
        ahead = (later <= segment.block.last ? segment.block(later) : segment.next(wrapped)) + column * kLaneBytes;
        if (kFormat == kInt8) prefetch(ahead + layout.key_scales), prefetch(ahead + layout.value_scales);
      }
      const float* last = segment.scores + (least(end, (index + 1) * size) - segment.origin) / kStep;
      repeat<!kPrefetch>(last - weights, [&]() __attribute__((always_inline)) {
        Floats value[kVectors];
        UNROLL for (Int v = 0; v < kVectors; ++v) {
          value[v] = load_cached<kFormat>(values + v * kWidth * kLaneBytes);
          if constexpr (kFormat == kInt8) value[v] *= broadcast(scale);
          if (kPrefetch && v * kWidth * kLaneBytes % 64 == 0) prefetch(ahead + v * kWidth * kLaneBytes);
        }
        UNROLL for (Int q = 0; q < kQueries; ++q) {
          const Floats weight = broadcast(weights + q * kScorePitch);
          UNROLL for (Int v = 0; v < kVectors; ++v) sums[q][v] = multiply_add<kFormat>(weight, value[v], sums[q][v]);
        }
        ++weights, values += pitch, ahead += pitch, scale += 4;
      });
    }
    float* mixed = segment.mixed + column;
    UNROLL for (Int q = 0; q < kQueries; ++q) {
      UNROLL for (Int v = 0; v < kVectors; ++v) store(mixed + q * width + v * kWidth, sums[q][v]);
    }
  }
};

template <Format kFormat, bool kPrefetch>
struct MixAllValues {
  const Segment& segment;

  template <int kQueries>
  void run() const {
    constexpr int kVectors = tile_vectors(kQueries), kRest = least(kParts, kVectors);
    const Int width = segment.layout.value_width;
    MixValues<kFormat, kPrefetch, kQueries> mix{segment, 0};
    for (; mix.column + kVectors * kWidth <= width; mix.column += kVectors * kWidth) mix.template run<kVectors>();
    for (; mix.column < width; mix.column += kRest * kWidth) mix.template run<kRest>();
  }
};

// One query's softmax over some keys: its weights are exp(score - top), and add up to `total`.
struct Softmax {
  float top, total;
};

// Replaces `count` scores with unnormalized softmax weights, which are zero outside [begin, end). For
// kBfloat16Pairs the weights are bfloat16.
template <Format kFormat>
Softmax weigh(float* scores, Int count, Int begin, Int end) {
  const auto hide_outside = [&](Int at) {
    const Ints places = lane_numbers() + int32_t(at);
    const Ints seen = (places >= int32_t(begin)) & (places < int32_t(end));
    store(scores + at, seen ? load(scores + at) : splat(-kInfinity));
  };
  for (Int at = 0; at < begin; at += kWidth) hide_outside(at);
  for (Int at = end & -kWidth; at < count; at += kWidth) hide_outside(at);
  const float top = begin < end ? largest(scores, count) : -kInfinity, shift = begin < end ? top : 0;
  return {top, sum_over(count, [&](Int at) {
            const Floats weights = exp(load(scores + at) - shift);
            if constexpr (kFormat == kBfloat16Pairs) store(scores + at / 2, to_bfloat16(weights));
            else store(scores + at, weights);
            return weights;
          })};
}
