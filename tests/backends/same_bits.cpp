// Runs each kernel on seeded inputs, in each instruction set of the processor, and prints "set case hash" lines.
// It needs no Python, so that it can be cross-compiled and emulated; see tools/check_arm.py.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "instruction_sets.h"
#include "threads.h"

using namespace paddlegen;
using Floats = std::vector<float>;

namespace {

const char* set_name;
uint32_t state;

Floats noise(Int count) {
  Floats values(count);
  for (float& value : values) value = int32_t(state = state * 1664525 + 1013904223) * 0x1p-31f;
  return values;
}

template <class T>
void report(const std::string& name, const std::vector<T>& values) {
  uint64_t hash = 0;
  for (T value : values) {
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    hash = hash * 1099511628211 + bits;
  }
  bool finite = true;
  for (T value : values) finite &= std::isfinite(value);
  std::printf("%s %s %llx\n", set_name, name.c_str(), finite ? static_cast<unsigned long long>(hash) : 0);
}

struct Weights {
  std::vector<char> bytes;
  Floats moments;
  Matrix matrix;

  Weights(Format format, Int inputs, Int columns)
      : matrix{nullptr, format, inputs, round_up(inputs, format == kInt8 ? kBlock : kLanes * per_lane(format)),
               nullptr, {}} {
    bytes.resize(matrix.panel_bytes() * columns / kPanel), moments.resize(2 * matrix.depth);
    matrix.data = bytes.data(), matrix.moments = moments.data();
  }
};

constexpr Int kInputs = 801, kColumns = 7 * kPanel;

// The down matrices are in float32, so that a set and its base share the call.
void check_experts(const Kernels& kernels, const std::string& name, const Matrix& matrix) {
  constexpr Int kExperts = 21, kTop = 3, kHeld = 9, kOutputs = 59;
  Weights plain(kFloat32, kColumns / 2, 2 * kPanel);
  std::memcpy(plain.bytes.data(), noise(plain.bytes.size() / 4).data(), plain.bytes.size());
  const std::vector<Matrix> up(kHeld, matrix), down(kHeld, plain.matrix);
  for (Int rows : {1, 2, 60}) {
    const Floats logits = noise(rows * kExperts), bias = noise(kExperts), x = noise(rows * kInputs);
    Floats routes(rows * 2 * kTop), out(rows * kOutputs);
    kernels.route({kExperts, kTop, rows == 2, 3, 2, true, 1e-20, 2.5, bias.data(), logits.data(), rows, routes.data()});
    const Span next{};
    kernels.experts({{up.data(), kHeld, 6, kColumns / 2, true, kSilu, &next},
                     {down.data(), kHeld, 6, kOutputs, false, kIdentity, &next},
                     x.data(), rows, kTop, routes.data(), x.data(), out.data()});
    report("route-" + name + "-" + std::to_string(rows), routes);
    report("experts-" + name + "-" + std::to_string(rows), out);
  }
}

void check_products(const Kernels& kernels, const std::string& name, const Matrix& matrix) {
  std::vector<Int> columns(kColumns);
  for (Int at = 0; at < kColumns; ++at) columns[at] = at;
  Floats embedded(kColumns * kInputs);
  kernels.embed({matrix, kColumns, 0, kColumns, columns.data(), kColumns, embedded.data()});
  report("embed-" + name, embedded);
  for (Int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 29}) {
    const bool gated = rows % 2;
    const Int outputs = (gated ? kColumns / 2 : kColumns) - 3;
    const Floats x = noise(rows * kInputs), bias = noise(kColumns), scale = noise(kInputs);
    const Floats added = noise(rows * outputs);
    Floats out(rows * outputs);
    const Span next{};
    kernels.linear({matrix, outputs, 0, outputs, bias.data(), gated, Activation(rows % 5),
                    {scale.data(), nullptr, rows % 3, 1e-5}, &next, x.data(), rows, added.data(), out.data()});
    report("linear-" + name + "-" + std::to_string(rows), out);
  }
  const Matrix heads[] = {matrix, matrix};
  const Floats x = noise(3 * 2 * kInputs);
  Floats out(3 * 2 * kColumns);
  kernels.head_linear({heads, 2, kColumns, x.data(), 3, out.data()});
  report("heads-" + name, out);
  check_experts(kernels, name, matrix);
}

void check_linear(const Kernels& kernels, Format format) {
  Weights plain(format == kInt8 ? kFloat32 : format, kInputs, kColumns), quantized(kInt8, kInputs, kColumns);
  // A 16-bit format reads each float's high half, which is finite in float16 too.
  Floats source = noise(kColumns * kInputs);
  std::vector<Int> columns(kColumns);
  for (Int at = 0; at < kColumns; ++at) columns[at] = at;
  char* first = reinterpret_cast<char*>(source.data()) + 4 - element_bytes(plain.matrix.format);
  kernels.pack({plain.matrix, first, kColumns, 4 * kInputs, 4, columns.data(), false});
  if (format == kInt8) kernels.quantize({plain.matrix, quantized.matrix, kColumns / kPanel, kColumns, false});
  check_products(kernels, std::to_string(format), format == kInt8 ? quantized.matrix : plain.matrix);
}

// The rounded arrays are taken for panels as they are, which makes a shuffled matrix that is just as good a test.
void check_groups(const Kernels& kernels, Int bits) {
  constexpr Int kGroups = ceil_div(kInputs, 32), kSpans = ceil_div(kInputs, 512);
  const Floats source = noise(kColumns * kInputs), ones(kInputs, 1);
  std::vector<uint32_t> words(kColumns * kGroups * bits);
  std::vector<uint16_t> scales(kColumns * kSpans), offsets(scales);
  std::vector<int8_t> factors(2 * kColumns * kGroups);
  kernels.round_groups({reinterpret_cast<const char*>(source.data()), kFloat32, kColumns, kInputs, nullptr,
                        least(bits, 6), ones.data(), ones.data(), words.data(), scales.data(), offsets.data(),
                        factors.data(), factors.data() + kColumns * kGroups});
  report("round-" + std::to_string(bits), words);
  const Groups groups{bits, bits == 6 ? 16 : 32, 512, true, reinterpret_cast<char*>(scales.data()),
                      reinterpret_cast<char*>(offsets.data()), factors.data(), factors.data(), nullptr, source.data()};
  const Matrix matrix{reinterpret_cast<char*>(words.data()), kGrouped, kInputs, 32 * kGroups, nullptr, groups};
  check_products(kernels, "groups-" + std::to_string(bits), matrix);
}

// A latent cache also gets a soft cap, and rotates only a part of each head.
void check_attention(const Kernels& kernels, Format format, Int head_dim, bool latent) {
  constexpr Int kSlots = 16, kBlocks = 25, kBlockBytes = 1 << 14;
  std::vector<char> cache(kBlocks * kBlockBytes);
  std::vector<char*> table;
  for (Int block = 0; block < kBlocks; ++block) table.push_back(cache.data() + block * kBlockBytes);
  const Floats frequencies = noise(head_dim / (latent ? 3 : 2));
  Int length = 0;
  for (Int count : {290, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}) {
    std::vector<Int> positions;
    for (Int at = 0; at < count; ++at) positions.push_back(length++);
    const Int starts[] = {0, count}, table_start = 0;
    const Floats x = noise(count * 3 * head_dim);
    Floats rotation(count * head_dim + 1), out(count * head_dim);
    kernels.attend({1, 1, head_dim, true, 0, 0.5, latent * 1.5, nullptr, 0, format, latent, kSlots, 1, starts, &length,
                    &table_start, table.data(), positions.data(), frequencies.data(), Int(frequencies.size()), 1.0,
                    false, rotation.data(), 0, x.data(), 3 * head_dim, head_dim, out.data(), nullptr, 0});
    const std::string name = (latent ? "latent-" : "attend-") + std::to_string(format);
    report(name + "-" + std::to_string(head_dim) + "-" + std::to_string(count), out);
  }
}

void check_linear_attention(const Kernels& kernels) {
  constexpr Int kKey = 21, kValue = 45, kChannels = 2 * kKey + 2 * kValue, kTaps = 4;
  const Floats convolution = noise(kTaps * kChannels), rates{0.1f, 1.5f}, biases = noise(2);
  Floats slot = noise(2 * kKey * 2 * kPanel + kTaps * kChannels);
  for (Int count : {1, 2, 19}) {
    const Int starts[] = {0, count}, save_starts[] = {0, 1};
    const StateSave save{count, slot.data()};
    const Floats x = noise(count * (kChannels + 4));
    Floats out(count * 2 * kValue);
    kernels.recur({1, 2, kKey, kValue, kTaps, convolution.data(), rates.data(), biases.data(), 1, starts, &save.slot,
                   save_starts, &save, 0, x.data(), out.data()});
    report("recur-" + std::to_string(count), out);
  }
}

void check_elementwise(const Kernels& kernels) {
  const Floats x = noise(3 * 37), gates = noise(3 * 37);
  Floats out(3 * 37);
  for (Int silu : {0, 1}) {
    kernels.gate({x.data(), gates.data(), silu, 3, 37, silu ? 37 : 1, out.data()});
    report("gate-" + std::to_string(silu), out);
  }
  kernels.soft_cap({x.data(), 0.7, 3, 37, out.data()});
  report("soft-cap", out);
}

void check_sampler(const Kernels& kernels) {
  constexpr Int kTokens = 1003, kRows = 8, kPitch = 3 + 2 * 2;
  const Floats logits = noise(kRows * kTokens);
  std::vector<SamplerRow> rows;
  for (Int row = 0; row < kRows; ++row) {
    rows.push_back({row, 0, 0, 0.1 * row, row % 3 * 20, 1 - row % 2 * 0.3, 0, row, 2});
  }
  std::vector<double> out(kRows * kPitch);
  kernels.sample({logits.data(), kTokens, 0, rows.data(), kRows, nullptr, nullptr, nullptr, nullptr, out.data(),
                  kPitch});
  report("sample", out);
}

}  // namespace

int main() {
  set_threads(2);
  for (const auto& [name, kernels] : usable_instruction_sets()) {
    set_name = name, state = 1;
    for (Format format : {kFloat32, kFloat16, kBfloat16, kInt8, kBfloat16Pairs}) {
      check_linear(*kernels, format);
      for (Int head_dim : {6, 80}) {
        for (bool latent : {false, true}) {
          if (format != kBfloat16) check_attention(*kernels, format, head_dim, latent);
        }
      }
    }
    for (Int bits : {4, 5, 6, 8}) check_groups(*kernels, bits);
    check_linear_attention(*kernels);
    check_elementwise(*kernels);
    check_sampler(*kernels);
  }
}
