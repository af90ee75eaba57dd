// The arguments of each kernel, in the order in which Python passes them.
// Every field takes eight bytes. Python has checked them all, so nothing here does.
#pragma once

#include <cstdint>

namespace paddlegen {

using Int = int64_t;

// A packed matrix is a run of panels. A panel holds 32 output columns, input after input.
constexpr Int kPanel = 32;
// Sums over a row run in this many lanes whatever the register width, so all instruction sets add in one order.
constexpr Int kLanes = 16;
// In int8, this many inputs share a scale. A panel holds each such block as [16][32 columns][4 inputs] bytes, and then
// the columns' scales as a panel row of bfloat16.
constexpr Int kBlock = 64;

enum Format : Int { kFloat32, kFloat16, kBfloat16, kInt8 };
enum Activation : Int { kIdentity, kRelu, kGelu, kGeluTanh, kSilu };

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }
constexpr Int least(Int a, Int b) { return a < b ? a : b; }
constexpr Int most(Int a, Int b) { return a > b ? a : b; }
constexpr Int element_bytes(Format format) { return format == kFloat32 ? 4 : format == kInt8 ? 1 : 2; }
// What each input adds to a panel.
constexpr Int row_bytes(Format format) { return kPanel * element_bytes(format) + (format == kInt8); }

struct Matrix {
  char* data;
  Format format;
  Int inputs;
  float* moments;  // in int8, [2][depth]: the mean of each input's weights, and their spread

  Int depth() const { return round_up(inputs, format == kInt8 ? kBlock : kLanes); }
  Int panel_bytes() const { return depth() * row_bytes(format); }

  // Where a column's first element lies. In bfloat16, columns j and j + 16 share a 32-bit word,
  // so that one shift and one mask widen a whole panel row.
  char* column(Int index) const {
    Int lane = index % kPanel;
    if (format == kBfloat16) lane = lane % 16 * 2 + lane / 16;
    return data + index / kPanel * panel_bytes() + lane * (format == kInt8 ? 4 : element_bytes(format));
  }
};

// Only ever prefetched, so it may be memory that is gone.
struct Span {
  Int address, bytes;
};

struct Norm {
  const float* weight;  // null: no norm
  const float* bias;    // may be null
  Int centered;         // layer norm, not RMS norm
  double epsilon;
};

struct PackCall {
  Matrix matrix;
  char* plain;  // [rows, inputs], with these strides in bytes
  Int rows, row_stride, input_stride;
  const Int* columns;  // the packed column of each row
  Int unpack;
};

struct QuantizeCall {
  Matrix from, to;
  Int panels;
  Int columns;  // those that are not padding
};

struct EmbedCall {
  Matrix matrix;
  const Int* ids;
  Int count;
  float* out;
};

struct LinearCall {
  Matrix matrix;
  Int outputs;
  const float* bias;  // in packed order; may be null
  Int gated;          // a panel holds 16 gate columns, then their 16 partners
  Activation activation;
  Norm norm;
  const Span* next;  // the weights that are likely to be used after these
  const float* x;
  Int rows;
  const float* residual;  // may be null
  float* out;
};

struct NormCall {
  Norm norm;
  Int group, groups;  // the first `groups` runs of `group` columns are normed, and the rest copied
  const float* x;
  Int rows, width;
  float* out;
};

struct AttendCall {
  Int heads, kv_heads, head_dim;
  Int causal, window;  // window 0: none
  double scale;
  const float* bias;  // [heads, 2 * reach + 1] by distance from query to key; may be null
  Int reach;

  Int block_size, rows;
  const Int* starts;        // [rows + 1]: each row's tokens in x
  const Int* lengths;       // [rows]: keys in the cache, those of this call included
  const Int* table_starts;  // [rows]: each row's blocks in `table`
  float* const* table;

  const float* rotation;  // [tokens, head_dim]: cosines, then sines; may be null
  Int interleaved;

  Int layer;
  const float* x;
  Int width;
  Int key_column;  // keys, then values; -1: nothing to store
  float* out;      // null: nothing to read
  float* weights;  // [tokens, heads, weights_width], zeroed; may be null
  Int weights_width;
};

enum Replayed : Int { kLinear, kNorm, kAttend };

// The table's first number is the place of the next call to make. A call is one of Replayed, and then its fields.
struct ReplayCall {
  Int* table;
  Int size;
};

struct Logits {
  const float* data;
  Int rows, width;
};

struct LogSumExpCall {
  Logits logits;
  float* out;
};

struct TopKCall {
  Logits logits;
  Int k;
  float* values;
  Int* indices;
};

struct DrawCall {
  Logits logits;
  double temperature;
  Int top_k;
  double top_p, min_p;
  const Int* keys;
  Int step;
  Int first_id;  // the token id of column 0
  Int* tokens;
  float* logprobs;
};

struct Kernels {
  void (*quantize)(const QuantizeCall&);
  void (*embed)(const EmbedCall&);
  void (*linear)(const LinearCall&);
  void (*norm)(const NormCall&);
  void (*attend)(const AttendCall&);
  void (*logsumexp)(const LogSumExpCall&);
  void (*top_k)(const TopKCall&);
  void (*draw)(const DrawCall&);
};

extern const Kernels kGeneric, kAvx2, kAvx512, kAvx512Vnni;

void pack(const PackCall& call);

}  // namespace paddlegen
