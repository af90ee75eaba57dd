// Rotation, storing and attention over the block cache.
// For each layer and key-value head, a block holds keys as [head_dim][slots] and then values as [slots][head_dim],
// with the inner size rounded up to kLanes. Sums run in position order, so tiling never changes a result.

constexpr int kTileQueries = kAccumulators / 2;

struct BlockLayout {
  Int slots, value_width, key_floats, head_floats;

  explicit BlockLayout(const AttendCall& call)
      : slots(round_up(call.block_size, kLanes)),
        value_width(round_up(call.head_dim, kLanes)),
        key_floats(call.head_dim * slots),
        head_floats(key_floats + call.block_size * value_width) {}
};

// Writes one head's vector, rotated for its token and scaled, `pitch` floats apart.
INLINE void rotate(const AttendCall& call, Int token, const float* x, float scale, float* out, Int pitch) {
  if (!call.rotation) {
    for (Int d = 0; d < call.head_dim; ++d) out[d * pitch] = x[d] * scale;
    return;
  }
  const Int half = call.head_dim / 2, step = call.interleaved ? 2 : 1, partner = call.interleaved ? 1 : half;
  const float *cosines = call.rotation + token * call.head_dim, *sines = cosines + half;
  for (Int pair = 0; pair < half; ++pair) {
    const Int d = pair * step;
    const float a = x[d], b = x[d + partner];
    out[d * pitch] = (a * cosines[pair] - b * sines[pair]) * scale;
    out[(d + partner) * pitch] = (b * cosines[pair] + a * sines[pair]) * scale;
  }
}

inline void store_tokens(const AttendCall& call, Int row, Int head, Int begin, Int end) {
  const BlockLayout layout(call);
  for (Int token = begin; token < end; ++token) {
    const Int position = call.lengths[row] - (call.starts[row + 1] - token), slot = position % call.block_size;
    float* block = call.table[call.table_starts[row] + position / call.block_size] +
                   (call.layer * call.kv_heads + head) * layout.head_floats;
    const float* key = call.x + token * call.width + call.key_column + head * call.head_dim;
    rotate(call, token, key, 1, block + slot, layout.slots);
    __builtin_memcpy(block + layout.key_floats + slot * layout.value_width, key + call.kv_heads * call.head_dim,
                     call.head_dim * sizeof(float));
  }
}

// Up to kTileQueries queries that share a key-value head, and the keys that any of them sees.
struct QueryTile {
  const AttendCall& call;
  BlockLayout layout;
  float* const* blocks;
  Int head_offset;
  Int begin, end;  // positions; `begin` starts a block
  float* queries;  // [head_dim][count], and later the results as [count][value_width]
  float* scores;   // [count][pitch], by position
  Int pitch;

  const float* block(Int index) const { return blocks[index] + head_offset; }
};

template <int kQueries>
INLINE void score_keys(const QueryTile& tile) {
  constexpr int kVectors = least(4, kAccumulators / kQueries);
  const Int size = tile.call.block_size, slots = tile.layout.slots, head_dim = tile.call.head_dim;
  for (Int index = tile.begin / size, slot = 0; index * size + slot < tile.end;) {
    const float* keys[kVectors];
    Int positions[kVectors];
    UNROLL for (Int v = 0; v < kVectors; ++v) {
      // Past the end, the last vector is simply done again.
      const bool again = v > 0 && index * size + slot >= tile.end;
      keys[v] = again ? keys[v - 1] : tile.block(index) + slot;
      positions[v] = again ? positions[v - 1] : index * size + slot;
      if ((slot += kWidth) >= size) slot = 0, ++index;
    }
    Floats sums[kQueries][kVectors] = {};
    for (Int d = 0; d < head_dim; ++d) {
      Floats key[kVectors];
      UNROLL for (Int v = 0; v < kVectors; ++v) {
        key[v] = load(keys[v] + d * slots);
        // The values lie right behind the keys, and are wanted next.
        __builtin_prefetch(keys[v] + tile.layout.key_floats + d * slots, 0, 2);
      }
      UNROLL for (Int q = 0; q < kQueries; ++q) {
        const Floats query = splat(tile.queries[d * kQueries + q]);
        UNROLL for (Int v = 0; v < kVectors; ++v) sums[q][v] = fma(query, key[v], sums[q][v]);
      }
    }
    // In rising order, so that the next block overwrites what a short block's unused slots gave.
    UNROLL for (Int v = 0; v < kVectors; ++v) {
      UNROLL for (Int q = 0; q < kQueries; ++q) store(tile.scores + q * tile.pitch + positions[v], sums[q][v]);
    }
  }
}

template <int kQueries>
struct MixValues {
  const QueryTile& tile;
  Int column;

  template <int kVectors>
  void run() const {
    const Int size = tile.call.block_size, width = tile.layout.value_width, pitch = tile.pitch;
    Floats sums[kQueries][kVectors] = {};
    for (Int index = tile.begin / size; index * size < tile.end; ++index) {
      const float* values = tile.block(index) + tile.layout.key_floats + column;
      const float* last = tile.scores + least(tile.end, (index + 1) * size);
      for (const float* weights = tile.scores + index * size; weights < last; ++weights, values += width) {
        Floats value[kVectors];
        UNROLL for (Int v = 0; v < kVectors; ++v) value[v] = load(values + v * kWidth);
        UNROLL for (Int q = 0; q < kQueries; ++q) {
          const Floats weight = splat(weights[q * pitch]);
          UNROLL for (Int v = 0; v < kVectors; ++v) sums[q][v] = fma(weight, value[v], sums[q][v]);
        }
      }
    }
    UNROLL for (Int q = 0; q < kQueries; ++q) {
      UNROLL for (Int v = 0; v < kVectors; ++v) store(tile.queries + q * width + column + v * kWidth, sums[q][v]);
    }
  }
};

struct ScoreKeys {
  const QueryTile& tile;

  template <int kQueries>
  void run() const {
    score_keys<kQueries>(tile);
  }
};

struct MixAllValues {
  const QueryTile& tile;

  template <int kQueries>
  void run() const {
    constexpr int kVectors = least(4, kAccumulators / kQueries);
    for (Int column = 0; column < tile.layout.value_width; column += kVectors * kWidth) {
      with_count<kVectors>((tile.layout.value_width - column) / kWidth, MixValues<kQueries>{tile, column});
    }
  }
};

// Turns one query's scores into weights that are zero outside [begin, end), and returns their sum.
inline float weigh(const QueryTile& tile, float* scores, Int begin, Int end) {
  const Int first = tile.begin / kLanes * kLanes, last = round_up(tile.end, kLanes);
  for (Int at = first; at < begin; ++at) scores[at] = -kInfinity;
  for (Int at = end; at < last; ++at) scores[at] = -kInfinity;
  const float top = largest(scores + first, last - first);
  return sum_over(last - first, [&](Int at) {
    const Floats weights = exp(load(scores + first + at) - top);
    store(scores + first + at, weights);
    return weights;
  });
}

// A row's queries for one key-value head are numbered token by token, and within a token head by head.
inline void attend_tile(const AttendCall& call, Int row, Int kv_head, Int first, Int count) {
  const Int group = call.heads / call.kv_heads, length = call.lengths[row], head_dim = call.head_dim;
  const auto token_of = [&](Int q) { return call.starts[row] + (first + q) / group; };
  const auto head_of = [&](Int q) { return kv_head * group + (first + q) % group; };
  const auto position_of = [&](Int q) { return length - (call.starts[row + 1] - token_of(q)); };
  const auto begin_of = [&](Int q) { return call.window ? most(0, position_of(q) + 1 - call.window) : 0; };
  const auto end_of = [&](Int q) { return call.causal ? position_of(q) + 1 : length; };

  const BlockLayout layout(call);
  // An odd number of cache lines keeps the queries' rows out of each other's cache sets.
  const Int pitch = ((ceil_div(length, kLanes) + 1) | 1) * kLanes;
  float* queries = scratch<float>(kTaskScratch, count * (layout.value_width + pitch));
  const QueryTile tile{call, layout, call.table + call.table_starts[row],
                       (call.layer * call.kv_heads + kv_head) * layout.head_floats,
                       begin_of(0) / call.block_size * call.block_size, end_of(count - 1),
                       queries, queries + count * layout.value_width, pitch};

  for (Int q = 0; q < count; ++q) {
    const float* query = call.x + token_of(q) * call.width + head_of(q) * head_dim;
    rotate(call, token_of(q), query, float(call.scale), queries + q, count);
  }
  with_count<kTileQueries>(count, ScoreKeys{tile});

  float totals[kTileQueries];
  for (Int q = 0; q < count; ++q) {
    float* scores = tile.scores + q * pitch;
    const Int begin = begin_of(q), end = end_of(q), position = position_of(q);
    if (call.bias) {
      const float* bias = call.bias + head_of(q) * (2 * call.reach + 1) + call.reach;
      for (Int at = begin; at < end; ++at) scores[at] += bias[most(-call.reach, least(call.reach, at - position))];
    }
    totals[q] = weigh(tile, scores, begin, end);
    if (call.weights) {
      float* weights = call.weights + (token_of(q) * call.heads + head_of(q)) * call.weights_width;
      for (Int at = begin; at < end; ++at) weights[at] = scores[at] / totals[q];
    }
  }

  with_count<kTileQueries>(count, MixAllValues{tile});
  for (Int q = 0; q < count; ++q) {
    float* out = call.out + (token_of(q) * call.heads + head_of(q)) * head_dim;
    for (Int d = 0; d < head_dim; d += kWidth) {
      store_some(out + d, load(queries + q * layout.value_width + d) / totals[q], head_dim - d);
    }
  }
}

void attend(const AttendCall& call) {
  const Int group = call.heads / call.kv_heads;
  const auto tokens_of = [&](Int row) { return call.starts[row + 1] - call.starts[row]; };
  const auto tiles_of = [&](Int row) { return Tiles{tokens_of(row) * group, ceil_div(tokens_of(row) * group, kTileQueries)}; };
  const auto store_row = [&](Int row, Int head) {
    if (call.key_column >= 0) store_tokens(call, row, head, call.starts[row], call.starts[row + 1]);
  };

  Int* first_tasks = scratch<Int>(kCallScratch, call.rows + 1);
  Int most_tiles = 0;
  first_tasks[0] = 0;
  for (Int row = 0; row < call.rows; ++row) {
    first_tasks[row + 1] = first_tasks[row] + tiles_of(row).count * call.kv_heads;
    most_tiles = most(most_tiles, tiles_of(row).count);
  }
  // Where one task reads all that a row stores for a head, it can do the storing too.
  const bool store_first = most_tiles > 1 || !call.out;
  if (store_first) {
    parallel_for(call.rows * call.kv_heads, [&](Int task) { store_row(task / call.kv_heads, task % call.kv_heads); });
  }
  if (!call.out) return;
  parallel_for(first_tasks[call.rows], [&](Int task) {
    const Int row = std::upper_bound(first_tasks, first_tasks + call.rows, task) - first_tasks - 1;
    const Tiles tiles = tiles_of(row);
    // The last tiles see the most keys, so they go first.
    const Int head = (task - first_tasks[row]) / tiles.count, tile = tiles.count - 1 - (task - first_tasks[row]) % tiles.count;
    if (!store_first) store_row(row, head);
    attend_tile(call, row, head, tiles.start(tile), tiles.size(tile));
  });
}
