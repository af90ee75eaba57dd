// Rotary positions, the cache write, and attention over the paged cache.
// For each layer and key-value head, a block holds keys as [head_dim][slots] and then values as [slots][head_dim],
// with the inner size rounded up to kLanes. Sums run in position order, so tiling never changes a result.

constexpr int kTileQueries = kAccumulators / 2;
// Key positions are split into segments, each with a softmax of its own, as in flash decoding. A segment's scores fit
// the L1 cache, and several threads can work on one long sequence.
constexpr Int kSegment = 256;
// Leaves room for a vector store that overhangs its segment at either end.
constexpr Int kScorePitch = kSegment + 3 * kLanes;

struct BlockLayout {
  Int slots, value_width, key_floats, head_floats;

  explicit BlockLayout(const AttendCall& call)
      : slots(round_up(call.block_size, kLanes)),
        value_width(round_up(call.head_dim, kLanes)),
        key_floats(call.head_dim * slots),
        head_floats(key_floats + call.block_size * value_width) {}
};

// The angle is rounded to float32, as in training. Its cosine and sine are taken in double precision, since the last
// bit of a vectorized float32 routine could depend on the token's place in the batch.
inline void prepare_rotation(const AttendCall& call) {
  const Int tokens = call.starts[call.sequences], half = call.head_dim / 2;
  float& ready = call.rotation[tokens * call.head_dim];
  if (ready) return;
  parallel_runs(tokens, 16, [&](Int begin, Int end) {
    for (Int token = begin; token < end; ++token) {
      float* out = call.rotation + token * call.head_dim;
      for (Int pair = 0; pair < half; ++pair) {
        const double angle = float(call.positions[token]) * call.frequencies[pair];
        out[pair] = std::cos(angle) * call.rope_scale;
        out[half + pair] = std::sin(angle) * call.rope_scale;
      }
    }
  });
  ready = 1;
}

// Applies rotary positions and `scale` to one head's vector, and writes it with a stride of `pitch` floats.
INLINE void rotate(const AttendCall& call, Int token, const float* x, float scale, float* out, Int pitch) {
  if (!call.rotation) {
    for (Int d = 0; d < call.head_dim; ++d) out[d * pitch] = x[d] * scale;
    return;
  }
  const Int half = call.head_dim / 2, step = call.interleaved ? 2 : 1, partner = call.interleaved ? 1 : half;
  const float *cosines = call.rotation + token * call.head_dim, *sines = cosines + half;
  Int pair = 0;
  for (; !call.interleaved && pair + kWidth <= half; pair += kWidth) {
    const Floats a = load(x + pair), b = load(x + half + pair), cos = load(cosines + pair), sin = load(sines + pair);
    const Floats first = (a * cos - b * sin) * scale, second = (b * cos + a * sin) * scale;
    UNROLL for (Int lane = 0; lane < kWidth; ++lane) {
      out[(pair + lane) * pitch] = first[lane];
      out[(half + pair + lane) * pitch] = second[lane];
    }
  }
  for (; pair < half; ++pair) {
    const Int d = pair * step;
    const float a = x[d], b = x[d + partner];
    out[d * pitch] = (a * cosines[pair] - b * sines[pair]) * scale;
    out[(d + partner) * pitch] = (b * cosines[pair] + a * sines[pair]) * scale;
  }
}

inline void store_tokens(const AttendCall& call, Int row, Int head) {
  const BlockLayout layout(call);
  for (Int token = call.starts[row]; token < call.starts[row + 1]; ++token) {
    const Int position = call.lengths[row] - (call.starts[row + 1] - token), slot = position % call.block_size;
    float* block = call.table[call.table_starts[row] + position / call.block_size] +
                   (call.layer * call.kv_heads + head) * layout.head_floats;
    const float* key = call.x + token * call.width + call.key_column + head * call.head_dim;
    rotate(call, token, key, 1, block + slot, layout.slots);
    __builtin_memcpy(block + layout.key_floats + slot * layout.value_width, key + call.kv_heads * call.head_dim,
                     call.head_dim * sizeof(float));
  }
}

// The cache blocks of one key-value head of a sequence. `last` is the last block that is read.
struct HeadBlocks {
  float* const* blocks;
  Int offset, last;

  const float* operator()(Int index) const { return blocks[index] + offset; }
};

// Some queries that share a key-value head, and the keys of one segment that any of them sees.
struct Segment {
  const AttendCall& call;
  BlockLayout layout;
  HeadBlocks block, next;  // its own blocks, and those that the thread is likely to read next
  Int origin, begin, end;  // positions
  const float* queries;    // [head_dim][count]
  float* scores;           // [count][kScorePitch], from `origin` on
  float* mixed;            // [count][value_width]
};

struct ScoreKeys {
  const Segment& segment;

  template <int kQueries>
  void run() const {
    constexpr int kVectors = least(4, kAccumulators / kQueries);
    const Int size = segment.call.block_size, slots = segment.layout.slots, head_dim = segment.call.head_dim;
    const Int end = segment.end, key_floats = segment.layout.key_floats;
    for (Int index = segment.begin / size, slot = segment.begin % size / kWidth * kWidth; index * size + slot < end;) {
      const float* keys[kVectors];
      Int positions[kVectors];
      UNROLL for (Int v = 0; v < kVectors; ++v) {
        // Past the segment's end, the last vector is computed again.
        const bool again = v > 0 && index * size + slot >= end;
        keys[v] = again ? keys[v - 1] : segment.block(index) + slot;
        positions[v] = again ? positions[v - 1] : index * size + slot;
        if ((slot += kWidth) >= size) slot = 0, ++index;
      }
      Floats sums[kQueries][kVectors] = {};
      const float* queries = segment.queries;
      for (Int at = 0; at < head_dim * slots; at += slots, queries += kQueries) {
        Floats key[kVectors];
        UNROLL for (Int v = 0; v < kVectors; ++v) {
          key[v] = load(keys[v] + at);
          // The block's values follow its keys, and are read next.
          prefetch(keys[v] + key_floats + at);
        }
        UNROLL for (Int q = 0; q < kQueries; ++q) {
          const Floats query = splat(queries[q]);
          UNROLL for (Int v = 0; v < kVectors; ++v) sums[q][v] = fma(query, key[v], sums[q][v]);
        }
      }
      // Stored in ascending order, so that the next block overwrites the scores of a short block's unused slots.
      float* scores = segment.scores;
      UNROLL for (Int v = 0; v < kVectors; ++v) positions[v] -= segment.origin;
      UNROLL for (Int v = 0; v < kVectors; ++v) {
        UNROLL for (Int q = 0; q < kQueries; ++q) store(scores + q * kScorePitch + positions[v], sums[q][v]);
      }
    }
  }
};

template <int kQueries>
struct MixValues {
  const Segment& segment;
  Int column;

  template <int kVectors>
  void run() const {
    const Int size = segment.call.block_size, width = segment.layout.value_width;
    Floats sums[kQueries][kVectors] = {};
    const float* weights = segment.scores + (segment.begin - segment.origin);
    const Int blocks = ceil_div(kSegment, size);
    Int slot = segment.begin % size;
    for (Int index = segment.begin / size; index * size < segment.end; ++index, slot = 0) {
      const float* values = segment.block(index) + segment.layout.key_floats + slot * width + column;
      // The hardware prefetcher cannot follow scattered blocks, so prefetch the next segment's or head's keys.
      const Int later = index + blocks, wrapped = least(index % blocks, segment.next.last);
      const float* ahead = (later <= segment.block.last ? segment.block(later) : segment.next(wrapped)) + column;
      const float* last = segment.scores + (least(segment.end, (index + 1) * size) - segment.origin);
      for (; weights < last; ++weights, values += width, ahead += width) {
        Floats value[kVectors];
        UNROLL for (Int v = 0; v < kVectors; ++v) {
          value[v] = load(values + v * kWidth);
          if (v % kParts == 0) prefetch(ahead + v * kWidth);
        }
        UNROLL for (Int q = 0; q < kQueries; ++q) {
          const Floats weight = splat(weights[q * kScorePitch]);
          UNROLL for (Int v = 0; v < kVectors; ++v) sums[q][v] = fma(weight, value[v], sums[q][v]);
        }
      }
    }
    float* mixed = segment.mixed + column;
    UNROLL for (Int q = 0; q < kQueries; ++q) {
      UNROLL for (Int v = 0; v < kVectors; ++v) store(mixed + q * width + v * kWidth, sums[q][v]);
    }
  }
};

struct MixAllValues {
  const Segment& segment;

  template <int kQueries>
  void run() const {
    constexpr int kVectors = least(4, kAccumulators / kQueries);
    const Int width = segment.layout.value_width;
    for (Int column = 0; column < width; column += kVectors * kWidth) {
      with_count<kVectors>((width - column) / kWidth, MixValues<kQueries>{segment, column});
    }
  }
};

// One query's softmax over one segment: its weights are exp(score - top), and add up to `total`.
struct Softmax {
  float top, total;
};

// Replaces `count` scores with unnormalized softmax weights, which are zero outside [begin, end).
inline Softmax weigh(float* scores, Int count, Int begin, Int end) {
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
            store(scores + at, weights);
            return weights;
          })};
}

// Up to kTileQueries of a sequence's queries that share a key-value head, ordered by token and then by head.
class QueryTile {
 public:
  QueryTile(const AttendCall& call, Int row, Int kv_head, Int first, Int count)
      : call_(call), layout_(call), row_(row), kv_head_(kv_head), count_(count) {
    const Int group = call.heads / call.kv_heads, length = call.lengths[row];
    for (Int q = 0, token = call.starts[row] + first / group, head = first % group; q < count; ++q) {
      const Int position = length - (call.starts[row + 1] - token);
      queries_[q] = {token, kv_head * group + head, position, call.window ? most(0, position + 1 - call.window) : 0,
                     call.causal ? position + 1 : length};
      if (++head == group) head = 0, ++token;
    }
  }

  // A segment's result is [count][value_width] weighted sums of values, and then [count] of Softmax.
  static Int result_floats(const AttendCall& call, Int count) {
    return count * BlockLayout(call).value_width + round_up(2 * count, kLanes);
  }

  Int first_segment() const { return queries_[0].begin / kSegment; }
  Int segments() const { return ceil_div(queries_[count_ - 1].end, kSegment) - first_segment(); }

  // Computes the partial results of the tile's segments in [begin, end).
  void mix(Int begin, Int end, float* results) const {
    float* scores = scratch<float>(kTaskScratch, count_ * (kScorePitch + call_.head_dim)) + kLanes;
    float* rotated = scores - kLanes + count_ * kScorePitch;
    for (Int q = 0; q < count_; ++q) {
      // Queries and outputs are short runs of memory, often in another core's cache, so prefetch them.
      const float *x = x_of(queries_[q]), *out = out_of(queries_[q]);
      for (Int d = 0; d < call_.head_dim; d += kLanes) prefetch(x + d), prefetch(out + d);
    }
    for (Int q = 0; q < count_; ++q) {
      rotate(call_, queries_[q].token, x_of(queries_[q]), float(call_.scale), rotated + q, count_);
    }
    const Int last = queries_[count_ - 1].end;
    const HeadBlocks own = blocks_of(row_, kv_head_, last);
    const bool row_ends = kv_head_ + 1 == call_.kv_heads && row_ + 1 < call_.sequences;
    const HeadBlocks next =
        row_ends ? blocks_of(row_ + 1, 0, call_.lengths[row_ + 1]) : blocks_of(row_, kv_head_ + 1, last);
    for (Int index = begin; index < end; ++index) {
      const Int origin = (first_segment() + index) * kSegment;
      const Segment segment{call_, layout_, own, next,
                            origin, most(origin, queries_[0].begin), least(origin + kSegment, last),
                            rotated, scores, results + index * result_floats(call_, count_)};
      with_count<kTileQueries>(count_, ScoreKeys{segment});
      for (Int q = 0; q < count_; ++q) softmax(results, index, q) = weigh_query(segment, q);
      with_count<kTileQueries>(count_, MixAllValues{segment});
    }
  }

  // Merges the segments' partial results, in order. A segment that a query does not see adds exactly zero.
  void finish(float* results) const {
    const Int count = segments(), floats = result_floats(call_, count_);
    for (Int q = 0; q < count_; ++q) {
      const Query& query = queries_[q];
      float top = -kInfinity, total = 0;
      for (Int index = 0; index < count; ++index) top = std::max(top, softmax(results, index, q).top);
      for (Int index = 0; index < count; ++index) {
        Softmax& part = softmax(results, index, q);
        part.top = exp(splat(part.top - top))[0];  // from here on, the segment's factor
        total += part.top * part.total;
      }
      float* out = out_of(query);
      for (Int d = 0; d < call_.head_dim; d += kWidth) {
        Floats sum = {};
        for (Int index = 0; index < count; ++index) {
          const Floats mixed = load(results + index * floats + q * layout_.value_width + d);
          sum = fma(splat(softmax(results, index, q).top), mixed, sum);
        }
        store_some(out + d, sum / total, call_.head_dim - d);
      }
      for (Int at = query.begin; call_.weights && at < query.end; ++at) {
        weights_of(query)[at] *= softmax(results, at / kSegment - first_segment(), q).top / total;
      }
    }
  }

 private:
  struct Query {
    Int token, head, position, begin, end;
  };

  HeadBlocks blocks_of(Int row, Int kv_head, Int length) const {
    return {call_.table + call_.table_starts[row], (call_.layer * call_.kv_heads + kv_head) * layout_.head_floats,
            (length - 1) / call_.block_size};
  }

  Softmax& softmax(float* results, Int index, Int q) const {
    float* mixed = results + index * result_floats(call_, count_);
    return reinterpret_cast<Softmax*>(mixed + count_ * layout_.value_width)[q];
  }

  const float* x_of(const Query& query) const {
    return call_.x + query.token * call_.width + query.head * call_.head_dim;
  }

  float* out_of(const Query& query) const {
    return call_.out + (query.token * call_.heads + query.head) * call_.head_dim;
  }

  float* weights_of(const Query& query) const {
    return call_.weights + (query.token * call_.heads + query.head) * call_.weights_width;
  }

  Softmax weigh_query(const Segment& segment, Int q) const {
    const Query& query = queries_[q];
    const Int origin = segment.origin, span = segment.end - origin;
    const Int begin = least(span, most(0, query.begin - origin)), end = least(span, most(0, query.end - origin));
    float* scores = segment.scores + q * kScorePitch;
    if (call_.bias) {
      const Int reach = call_.reach, distance = origin - query.position;
      const float* bias = call_.bias + query.head * (2 * reach + 1) + reach;
      for (Int at = begin; at < end; ++at) scores[at] += bias[most(-reach, least(reach, distance + at))];
    }
    const Softmax result = weigh(scores, round_up(span, kLanes), begin, end);
    for (Int at = begin; call_.weights && at < end; ++at) weights_of(query)[origin + at] = scores[at];
    return result;
  }

  const AttendCall& call_;
  BlockLayout layout_;
  Int row_, kv_head_, count_;
  Query queries_[kTileQueries];
};

// Parallelizes over segments, for a call that has too few query tiles to keep all threads busy.
template <class TileOf>
void attend_by_segments(const AttendCall& call, Int tiles, Int segments, const TileOf& tile_of) {
  const Int floats = segments * QueryTile::result_floats(call, kTileQueries);
  float* results = scratch<float>(kCallScratch, tiles * floats);
  parallel_for(tiles * segments, [&](Int task) {
    const QueryTile tile = tile_of(task / segments);
    const Int index = task % segments;
    if (index < tile.segments()) tile.mix(index, index + 1, results + task / segments * floats);
  });
  for (Int index = 0; index < tiles; ++index) tile_of(index).finish(results + index * floats);
}

void attend(const AttendCall& call) {
  if (call.rotation) prepare_rotation(call);
  const auto tiles_of = [&](Int row) {
    const Int queries = (call.starts[row + 1] - call.starts[row]) * (call.heads / call.kv_heads);
    return Tiles{queries, ceil_div(queries, kTileQueries)};
  };
  Int* first_tiles = scratch<Int>(kCallIndex, call.sequences + 1);
  Int most_tiles = 0, longest = 0;
  first_tiles[0] = 0;
  for (Int row = 0; row < call.sequences; ++row) {
    first_tiles[row + 1] = first_tiles[row] + tiles_of(row).count * call.kv_heads;
    most_tiles = most(most_tiles, tiles_of(row).count);
    longest = most(longest, call.lengths[row]);
  }
  const Int tiles = first_tiles[call.sequences];
  const bool by_segments = tiles < 4 * threads() && longest > kSegment;
  // If one task is the only reader of a sequence's head, it writes that head's cache too, which saves a parallel pass.
  const bool store_first = most_tiles > 1 || by_segments || !call.out;
  const auto store_head = [&](Int index) { store_tokens(call, index / call.kv_heads, index % call.kv_heads); };
  if (store_first && call.key_column >= 0) parallel_for(call.sequences * call.kv_heads, store_head);
  if (!call.out) return;

  const auto tile_of = [&](Int index) {
    const Int row = std::upper_bound(first_tiles, first_tiles + call.sequences, index) - first_tiles - 1;
    const Tiles cut = tiles_of(row);
    // The last tiles see the most keys, so they start first, to balance the threads.
    const Int within = index - first_tiles[row], tile = cut.count - 1 - within % cut.count;
    return QueryTile(call, row, within / cut.count, cut.start(tile), cut.size(tile));
  };
  if (by_segments) return attend_by_segments(call, tiles, ceil_div(longest, kSegment), tile_of);
  parallel_for(tiles, [&](Int index) {
    if (!store_first && call.key_column >= 0) store_head(index);
    const QueryTile tile = tile_of(index);
    float* results = scratch<float>(kTaskIndex, tile.segments() * QueryTile::result_floats(call, kTileQueries));
    tile.mix(0, tile.segments(), results);
    tile.finish(results);
  });
}
