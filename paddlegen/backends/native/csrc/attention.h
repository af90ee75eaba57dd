// Attention over the paged cache: how its queries are tiled and shared among threads.

// One task takes up to so many tiles through each segment in turn, which then stays in the L2 cache.
constexpr Int kMostTaskTiles = 192 / kTileQueries;

// The attention of some queries to some keys: [count][value_width] weighted sums of values, then [count] of Softmax.
struct Partial {
  float* sums;
  Int count, width;

  static Int floats(Int count, Int width) { return count * width + round_up(2 * count, kLanes); }
  Softmax& softmax(Int q) const { return reinterpret_cast<Softmax*>(sums + count * width)[q]; }

  // Adds the next segment's. One that a query does not see changes nothing, so the tile's other queries do not matter.
  void add(const Partial& next) const {
    for (Int q = 0; q < count; ++q) {
      Softmax &own = softmax(q), other = next.softmax(q);
      const float top = std::max(own.top, other.top), shift = top > -kInfinity ? top : 0;
      const Floats factors = exp((lane_numbers() == 0 ? splat(own.top) : splat(other.top)) - shift);
      own = {top, factors[0] * own.total + factors[1] * other.total};
      for (Int at = q * width; at < (q + 1) * width; at += kWidth) {
        store(sums + at, fma(splat(factors[1]), load(next.sums + at), factors[0] * load(sums + at)));
      }
    }
  }
};

// Up to kTileQueries of a sequence's queries that share a key-value head, ordered by token and then by head.
template <Format kFormat>
class QueryTile {
 public:
  QueryTile() = default;

  QueryTile(const AttendCall& call, Int row, Int kv_head, Int first, Int count)
      : call_(&call), row_(row), kv_head_(kv_head), count_(count) {
    const Int group = call.heads / call.kv_heads, length = call.lengths[row];
    for (Int q = 0, token = call.starts[row] + first / group, head = first % group; q < count; ++q) {
      const Int position = length - (call.starts[row + 1] - token);
      queries_[q] = {token, kv_head * group + head, position, call.window ? most(0, position + 1 - call.window) : 0,
                     call.causal ? position + 1 : length};
      if (++head == group) head = 0, ++token;
    }
  }

  Int first_segment() const { return queries_[0].begin / kSegment; }
  Int end_segment() const { return ceil_div(queries_[count_ - 1].end, kSegment); }
  Partial partial(float* memory) const { return {memory, count_, round_up(call_->head_dim, kLanes)}; }

  // Writes the rotated queries as the microkernels read them. `vector` has room for one.
  void prepare(const BlockLayout& layout, float* vector, float* rotated) const {
    for (Int q = 0; q < count_; ++q) {
      // Queries and outputs are short runs of memory, often in another core's cache, so prefetch them.
      const float *x = x_of(queries_[q]), *out = out_of(queries_[q]);
      for (Int d = 0; d < call_->head_dim; d += kLanes) prefetch(x + d), prefetch(out + d);
    }
    for (Int q = 0; q < count_; ++q) {
      rotate(*call_, queries_[q].token, x_of(queries_[q]), float(call_->scale), vector);
      if constexpr (kFormat == kBfloat16Pairs) narrow_in_place<kFormat>(vector, call_->head_dim);
      if (call_->latent) pad_as_floats(vector, rotated + q * layout.value_width);
      else spread<4>(vector, layout.key_steps, rotated + q, count_);
    }
  }

  // Attends to one segment. `cached` says that another tile has just read it.
  void mix(const BlockLayout& layout, Int index, bool cached, const float* rotated, float* scores, Partial out) const {
    const AttendCall& call = *call_;
    const auto blocks_of = [&](Int row, Int kv_head, Int length) {
      return HeadBlocks{call.table + call.table_starts[row], (call.layer * call.kv_heads + kv_head) * layout.head_bytes,
                        (length - 1) / call.block_size};
    };
    const Int last = queries_[count_ - 1].end, origin = index * kSegment;
    const bool row_ends = kv_head_ + 1 == call.kv_heads && row_ + 1 < call.sequences;
    const HeadBlocks next =
        row_ends ? blocks_of(row_ + 1, 0, call.lengths[row_ + 1]) : blocks_of(row_, kv_head_ + 1, last);
    const Segment segment{call, layout, blocks_of(row_, kv_head_, last), next,
                          origin, most(origin, queries_[0].begin), least(origin + kSegment, last),
                          rotated, scores, out.sums};
    // Only full tiles have a form without prefetching, which keeps the code small.
    cached &= count_ == kTileQueries;
    if (call.latent) with_count<kTileQueries>(count_, ScoreLatents<kFormat>{segment});
    else if (cached) ScoreKeys<kFormat, false>{segment}.template run<kTileQueries>();
    else with_count<kTileQueries>(count_, ScoreKeys<kFormat, true>{segment});
    for (Int q = 0; q < count_; ++q) out.softmax(q) = weigh_query(segment, q);
    if (cached) MixAllValues<kFormat, false>{segment}.template run<kTileQueries>();
    else with_count<kTileQueries>(count_, MixAllValues<kFormat, true>{segment});
  }

  // Normalizes the attention to all segments, and writes it out.
  void finish(Partial whole) const {
    for (Int q = 0; q < count_; ++q) {
      const Query& query = queries_[q];
      const Softmax softmax = whole.softmax(q);
      for (Int d = 0; d < call_->head_dim; d += kWidth) {
        store_some(out_of(query) + d, load(whole.sums + q * whole.width + d) / softmax.total, call_->head_dim - d);
      }
      for (Int at = query.begin; call_->weights && at < query.end; at += kWidth) {
        float* weights = weights_of(query) + at;
        store_some(weights, exp(load_some(weights, query.end - at, softmax.top) - softmax.top) / softmax.total,
                   query.end - at);
      }
    }
  }

 private:
  struct Query {
    Int token, head, position, begin, end;
  };

  // Copies a prepared query as floats, with zeros up to a multiple of kLanes.
  void pad_as_floats(const float* vector, float* out) const {
    for (Int d = 0; d < round_up(call_->head_dim, kLanes); d += kWidth) {
      if constexpr (kFormat != kBfloat16Pairs) store(out + d, load_some(vector + d, call_->head_dim - d));
      else store(out + d, __builtin_convertvector(load<Halves>(vector + d / 2), Words) << 16);
    }
  }

  const float* x_of(const Query& query) const {
    return call_->x + query.token * call_->width + query.head * call_->head_dim;
  }

  float* out_of(const Query& query) const {
    return call_->out + (query.token * call_->heads + query.head) * call_->head_dim;
  }

  // The attention weights, if they are wanted. They hold the scores until `finish`.
  float* weights_of(const Query& query) const {
    return call_->weights + (query.token * call_->heads + query.head) * call_->weights_width;
  }

  Softmax weigh_query(const Segment& segment, Int q) const {
    const Query& query = queries_[q];
    const Int origin = segment.origin, span = segment.end - origin;
    const Int begin = least(span, most(0, query.begin - origin)), end = least(span, most(0, query.end - origin));
    float* scores = segment.scores + q * kScorePitch;
    for (Int at = begin & -kWidth; call_->softcap && at < end; at += kWidth) {
      store(scores + at, capped(load(scores + at), call_->softcap));
    }
    if (call_->bias) {
      const Int reach = call_->reach, distance = origin - query.position;
      const float* bias = call_->bias + query.head * (2 * reach + 1) + reach;
      for (Int at = begin; at < end; ++at) scores[at] += bias[most(-reach, least(reach, distance + at))];
    }
    for (Int at = begin; call_->weights && at < end; ++at) weights_of(query)[origin + at] = scores[at];
    return weigh<kFormat>(scores, round_up(span, kLanes), begin, end);
  }

  const AttendCall* call_;
  Int row_, kv_head_, count_;
  Query queries_[kTileQueries];
};

// A task's working memory for `tiles` tiles.
struct Workspace {
  BlockLayout layout;
  Int query_floats, partial_floats;
  float *scores, *vector, *queries, *partials;  // there is one more partial than tiles

  Workspace(const AttendCall& call, Int tiles)
      : layout(call),
        query_floats(kTileQueries * layout.value_width),
        partial_floats(Partial::floats(kTileQueries, layout.value_width)) {
    const Int floats = kTileQueries * kScorePitch + layout.value_width + tiles * query_floats;
    scores = scratch<float>(kTaskScratch, floats + (tiles + 1) * partial_floats) + kLanes;
    vector = scores - kLanes + kTileQueries * kScorePitch;
    queries = vector + layout.value_width;
    partials = queries + tiles * query_floats;
  }
};

// Attends with consecutive tiles of one head.
template <Format kFormat>
void attend_with_tiles(const AttendCall& call, const QueryTile<kFormat>* tiles, Int count) {
  const Workspace work(call, count);
  const auto partial = [&](Int tile, Int place) {
    return tiles[tile].partial(work.partials + place * work.partial_floats);
  };
  for (Int t = 0; t < count; ++t) tiles[t].prepare(work.layout, work.vector, work.queries + t * work.query_floats);
  for (Int index = tiles[0].first_segment(); index < tiles[count - 1].end_segment(); ++index) {
    bool cached = false;
    for (Int t = 0; t < count; ++t) {
      if (index < tiles[t].first_segment() || index >= tiles[t].end_segment()) continue;
      const bool first = index == tiles[t].first_segment();
      const float* queries = work.queries + t * work.query_floats;
      tiles[t].mix(work.layout, index, cached, queries, work.scores, partial(t, first ? t : count));
      if (!first) partial(t, t).add(partial(t, count));
      cached = true;
    }
  }
  for (Int t = 0; t < count; ++t) tiles[t].finish(partial(t, t));
}

// Parallelizes over segments, for a call that has too few tiles to keep all threads busy.
template <class TileOf>
void attend_by_segments(const AttendCall& call, Int tiles, Int segments, const TileOf& tile_of) {
  const Int floats = Partial::floats(kTileQueries, round_up(call.head_dim, kLanes));
  float* partials = scratch<float>(kCallScratch, tiles * segments * floats);
  parallel_for(tiles * segments, [&](Int task) {
    const auto tile = tile_of(task / segments);
    const Int index = tile.first_segment() + task % segments;
    if (index >= tile.end_segment()) return;
    const Workspace work(call, 1);
    tile.prepare(work.layout, work.vector, work.queries);
    tile.mix(work.layout, index, false, work.queries, work.scores, tile.partial(partials + task * floats));
  });
  // Joining a few segments takes less time than starting the threads.
  parallel_runs(tiles, ceil_div(64, segments), [&](Int begin, Int end) {
    for (Int index = begin; index < end; ++index) {
      const auto tile = tile_of(index);
      const Partial whole = tile.partial(partials + index * segments * floats);
      for (Int later = 1; later < tile.end_segment() - tile.first_segment(); ++later) {
        whole.add(tile.partial(whole.sums + later * floats));
      }
      tile.finish(whole);
    }
  });
}

// Writes all new tokens. A task has whole blocks of one head, so that no two threads write to one word.
template <Format kFormat>
void store_all(const AttendCall& call) {
  const Int grain = round_up(32, call.block_size), heads = call.sequences * call.kv_heads;
  const auto tokens_of = [&](Int row) { return call.starts[row + 1] - call.starts[row]; };
  Int most_tokens = 0;
  for (Int row = 0; row < call.sequences; ++row) most_tokens = most(most_tokens, tokens_of(row));
  const Int runs = ceil_div(most_tokens - 1, grain) + 1;
  // So few tokens take less time than starting the threads.
  parallel_runs(heads * runs, call.starts[call.sequences] > 4 ? 1 : heads * runs, [&](Int first, Int end) {
    for (Int task = first; task < end; ++task) {
      const Int row = task / runs / call.kv_heads, old = call.lengths[row] - tokens_of(row);
      const Int begin = (old / grain + task % runs) * grain;
      store_tokens<kFormat>(call, row, task / runs % call.kv_heads, begin, begin + grain);
    }
  });
}

template <Format kFormat>
void attend_in(const AttendCall& call) {
  if (call.rotation) prepare_rotation(call);
  const Int group = call.heads / call.kv_heads;
  const auto queries_of = [&](Int row) { return (call.starts[row + 1] - call.starts[row]) * group; };
  Int tiles = 0, most_queries = 0, longest = 0;
  for (Int row = 0; row < call.sequences; ++row) {
    tiles += ceil_div(queries_of(row), kTileQueries) * call.kv_heads;
    most_queries = most(most_queries, queries_of(row));
    longest = most(longest, call.lengths[row]);
  }
  const bool by_segments = tiles < 4 * threads() && longest > kSegment;
  // If one task is the only reader of a sequence's head, it writes that head's cache too, which saves a parallel pass.
  const bool store_first = most_queries > kTileQueries || by_segments || !call.out;
  if (store_first && call.key_column >= 0) store_all<kFormat>(call);
  if (!call.out) return;

  const Int task_queries = kTileQueries * most(1, least(kMostTaskTiles, tiles / (8 * threads())));
  Int* first_tasks = scratch<Int>(kCallIndex, call.sequences + 1);
  first_tasks[0] = 0;
  for (Int row = 0; row < call.sequences; ++row) {
    first_tasks[row + 1] = first_tasks[row] + ceil_div(queries_of(row), task_queries) * call.kv_heads;
  }
  // Fills `out` with a task's tiles, and returns how many it has.
  const auto tiles_of = [&](Int task, QueryTile<kFormat>* out) {
    const Int row = std::upper_bound(first_tasks, first_tasks + call.sequences, task) - first_tasks - 1;
    const Int queries = queries_of(row), runs = ceil_div(queries, task_queries), within = task - first_tasks[row];
    // The last queries see the most keys, so they start first, to balance the threads.
    const Int begin = (runs - 1 - within % runs) * task_queries, end = least(queries, begin + task_queries);
    for (Int first = begin; first < end; first += kTileQueries) {
      *out++ = {call, row, within / runs, first, least(kTileQueries, end - first)};
    }
    return ceil_div(end - begin, kTileQueries);
  };
  if (by_segments) {
    return attend_by_segments(call, tiles, ceil_div(longest, kSegment), [&](Int task) {
      QueryTile<kFormat> tile;
      tiles_of(task, &tile);
      return tile;
    });
  }
  parallel_for(first_tasks[call.sequences], [&](Int task) {
    if (!store_first && call.key_column >= 0) {
      store_tokens<kFormat>(call, task / call.kv_heads, task % call.kv_heads, 0, longest);
    }
    QueryTile<kFormat> own[kMostTaskTiles];
    attend_with_tiles(call, own, tiles_of(task, own));
  });
}

inline void attend(const AttendCall& call) {
  switch (call.format) {
    case kFloat16: return attend_in<kFloat16>(call);
    case kInt8: return attend_in<kInt8>(call);
    case kBfloat16Pairs: return attend_in<kBfloat16Pairs>(call);
    default: return attend_in<kFloat32>(call);
  }
}
