// The sampler of an export. The program's own operators have edited the logits.
#include <cmath>

#include "model.h"

namespace paddlegen::exported {
namespace {

// The hash of noise.py. In Paddle's operators a step's key would be a third of the loop.
uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

}  // namespace

void sample(Array<float> logits, Ints keys, Sampling how, Int* ids, float* values) {
  if (!(how.temperature >= 0 && std::isfinite(how.temperature))) refuse("temperature must be a number from 0 up.");
  if (!(how.top_p >= 0 && how.top_p <= 1)) refuse("top_p must be a number from 0 to 1.");
  if (how.top_k < 0) refuse("top_k must be 0 or more, not ", how.top_k, ".");
  if (logits.columns < most(how.top_count, 1)) refuse("The logits have only ", logits.columns, " columns.");
  if (keys.size() != 1 && keys.size() != logits.rows) refuse("seed must have one entry, or one for each prompt.");
  std::vector<SamplerRow> rows;
  for (Int row = 0; row < logits.rows; ++row) {
    const Int key = mix(keys.data[keys.size() > 1 ? row : 0] ^ mix(how.step));
    rows.push_back({row, 0, 0, how.temperature, how.top_k, how.top_p, how.min_p, key, how.top_count});
  }
  SampleCall call{};
  call.logits = logits.data, call.width = logits.columns, call.parameters = rows.data(), call.rows = logits.rows;
  call.pitch = 3 + 2 * how.top_count;
  std::vector<double> results(call.rows * call.pitch);
  call.out = results.data();
  kernels().sample(call);
  for (const double* out = call.out; out < call.out + results.size(); out += call.pitch) {
    *ids++ = out[0], *values++ = out[2], *values++ = out[1];
    for (Int at = 3; at < 3 + how.top_count; ++at) *ids++ = out[at], *values++ = out[at + how.top_count];
  }
}

}  // namespace paddlegen::exported
