// The layout of the key-value cache, rotary positions, and the write to the cache.

// Where things lie in a block's part for one layer and key-value head, in bytes. Keys come first, as
// [head_dim][slots], and then values, as [slots][head_dim], with the inner size rounded up to kLanes. In
// kBfloat16Pairs, two neighbours on the outer axis share a word. In int8, a scale for each key and value follows.
// A latent cache has only the values, which are its rotated keys.
struct BlockLayout {
  Int slots, value_width, key_steps, values, key_scales, value_scales, head_bytes;

  explicit BlockLayout(const AttendCall& call)
      : slots(round_up(call.block_size, kLanes)),
        value_width(round_up(call.head_dim, kLanes)),
        key_steps(call.latent ? 0 : ceil_div(call.head_dim, per_lane(call.format))),
        values(key_steps * slots * lane_bytes(call.format)),
        key_scales(values + call.block_size * value_width * element_bytes(call.format)),
        value_scales(key_scales + (call.format == kInt8 && !call.latent) * 4 * slots),
        head_bytes(value_scales + (call.format == kInt8) * 4 * slots) {}
};

// The angle is rounded to float32, as in training. Its cosine and sine are taken in double precision, since the last
// bit of a vectorized float32 routine could depend on the token's place in the batch.
inline void prepare_rotation(const AttendCall& call) {
  const Int tokens = call.starts[call.sequences], half = call.pairs;
  float& ready = call.rotation[tokens * 2 * half];
  if (ready) return;
  parallel_runs(tokens, 8, [&](Int begin, Int end) {
    for (Int token = begin; token < end; ++token) {
      float* out = call.rotation + token * 2 * half;
      for (Int pair = 0; pair < half; ++pair) {
        const double angle = float(call.positions[token]) * call.frequencies[pair];
        out[pair] = std::cos(angle) * call.rope_scale;
        out[half + pair] = std::sin(angle) * call.rope_scale;
      }
    }
  });
  ready = 1;
}

// Applies rotary positions and `scale` to one head's vector.
INLINE void rotate(const AttendCall& call, Int token, const float* x, float scale, float* out) {
  const Int half = call.pairs, step = call.interleaved ? 2 : 1, partner = call.interleaved ? 1 : half;
  for (Int d = 2 * half; d < call.head_dim; ++d) out[d] = x[d] * scale;
  if (!call.rotation) return;
  const float *cosines = call.rotation + token * 2 * half, *sines = cosines + half;
  Int pair = 0;
  for (; !call.interleaved && pair + kWidth <= half; pair += kWidth) {
    const Floats a = load(x + pair), b = load(x + half + pair), cos = load(cosines + pair), sin = load(sines + pair);
    store(out + pair, (a * cos - b * sin) * scale);
    store(out + half + pair, (b * cos + a * sin) * scale);
  }
  for (; pair < half; ++pair) {
    const Int d = pair * step;
    const float a = x[d], b = x[d + partner];
    out[d] = (a * cosines[pair] - b * sines[pair]) * scale;
    out[d + partner] = (b * cosines[pair] + a * sines[pair]) * scale;
  }
}

// Rounds `count` floats to this format, in place, and pads them with zeros to a multiple of kLanes. In int8 it returns
// their scale, which is NaN if one of them is.
template <Format kFormat>
INLINE float narrow_in_place(float* x, Int count) {
  const Int padded = round_up(count, kLanes);
  for (Int at = count; at < padded; ++at) x[at] = 0;
  float scale = 1;
  if constexpr (kFormat == kInt8) {
    Floats top = splat(kLeastScale * 127);
    for (Int at = 0; at < padded; at += kWidth) top = larger(magnitude(load(x + at)), top);
    scale = lane_max(top) * (1.f / 127) + sum_over(padded, [&](Int at) { return load(x + at) * 0; });
  }
  const float inverse = 1 / scale;
  for (Int at = 0; at < padded; at += kWidth) {
    char* to = reinterpret_cast<char*>(x) + at * element_bytes(kFormat);
    if constexpr (kFormat == kFloat16) store(to, to_float16(load(x + at)));
    if constexpr (kFormat == kBfloat16Pairs) store(to, to_bfloat16(load(x + at)));
    if constexpr (kFormat == kInt8) store(to, low_bytes(rounded(load(x + at) * inverse)));
  }
  return scale;
}

// Copies `count` items of kBytes each to places that are `pitch` items apart.
template <Int kBytes>
INLINE void spread(const void* from, Int count, void* to, Int pitch) {
  for (Int at = 0; at < count; ++at) {
    char* item = static_cast<char*>(to) + at * pitch * kBytes;
    __builtin_memcpy(item, static_cast<const char*>(from) + at * kBytes, kBytes);
  }
}

// Writes those of a sequence's new tokens whose positions lie in [begin, end).
template <Format kFormat>
void store_tokens(const AttendCall& call, Int row, Int head, Int begin, Int end) {
  constexpr Int kLaneBytes = lane_bytes(kFormat);
  const BlockLayout layout(call);
  const Int shift = call.starts[row + 1] - call.lengths[row], width = layout.value_width;
  float* vector = scratch<float>(kTaskScratch, width);
  for (Int position = most(begin, call.starts[row] - shift); position < least(end, call.lengths[row]); ++position) {
    const Int token = position + shift, slot = position % call.block_size;
    char* block = call.table[call.table_starts[row] + position / call.block_size] +
                  (call.layer * call.kv_heads + head) * layout.head_bytes;
    const float* key = call.x + token * call.width + call.key_column + head * call.head_dim;
    rotate(call, token, key, 1, vector);
    if (!call.latent) {
      const float key_scale = narrow_in_place<kFormat>(vector, call.head_dim);
      spread<kLaneBytes>(vector, layout.key_steps, block + slot * kLaneBytes, layout.slots);
      if constexpr (kFormat == kInt8) store(block + layout.key_scales + 4 * slot, key_scale);
      __builtin_memcpy(vector, key + call.kv_heads * call.head_dim, call.head_dim * sizeof(float));
    }
    const float value_scale = narrow_in_place<kFormat>(vector, call.head_dim);
    char* values = block + layout.values + slot / per_lane(kFormat) * width * kLaneBytes;
    if constexpr (kFormat == kBfloat16Pairs) {
      // An even slot clears its partner, whose stale value could be a NaN, which a weight of zero would not hide.
      for (Int d = 0; d < width; d += kWidth) {
        const Words own = __builtin_convertvector(load<Halves>(reinterpret_cast<char*>(vector) + 2 * d), Words);
        store(values + 4 * d, slot % 2 ? (load<Words>(values + 4 * d) & 0xffff) | own << 16 : own);
      }
    } else {
      __builtin_memcpy(values, vector, width * kLaneBytes);
    }
    if constexpr (kFormat == kInt8) store(block + layout.value_scales + 4 * slot, value_scale);
  }
}

// kWidth lanes of the cache: floats, int8 values without their scale, or the bits of bfloat16 pairs.
template <Format kFormat>
INLINE Floats load_cached(const char* at) {
  if constexpr (kFormat == kFloat16) return widen(load<Halves>(at));
  else if constexpr (kFormat == kInt8) return widen(load<Bytes>(at));
  else return load(at);
}
