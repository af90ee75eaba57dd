// The table of kernels, and the arguments of each. Python reads the same table (see kernels.py), and passes arguments
// by these names. Every field takes eight bytes. Python checks shapes and addresses; the kernels check only indices.
#pragma once

#include <cstdint>

// Declares a struct's fields, and keeps their text for Python.
#define FIELDS(...) \
  __VA_ARGS__       \
  static constexpr const char* kFields = #__VA_ARGS__;

namespace paddlegen {

using Int = int64_t;

// A packed matrix is a series of panels. A panel holds the weights of 32 output columns, as [inputs][32].
constexpr Int kPanel = 32;
// Sums over a row run in this many lanes whatever the register width, so all instruction sets add in one order.
constexpr Int kLanes = 16;
// The int8 group size: this many inputs share a scale. A panel holds each such block as [16][32 columns][4 inputs]
// bytes, and then the columns' scales as a panel row of bfloat16.
constexpr Int kBlock = 64;

// kBfloat16Pairs is for bfloat16 arithmetic: two neighbours in a sum share a 32-bit lane, and are multiplied at once.
enum Format : Int { kFloat32, kFloat16, kBfloat16, kInt8, kBfloat16Pairs, kGrouped };
enum Activation : Int { kIdentity, kRelu, kGelu, kGeluTanh, kSilu };
// EditKind in backends/sampling.py explains these.
enum EditKind : Int { kAdd, kPenalize, kForce, kAllow, kLimit, kMakeFinite, kLogSoftmax };

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }
constexpr Int least(Int a, Int b) { return a < b ? a : b; }
constexpr Int most(Int a, Int b) { return a > b ? a : b; }
constexpr Int element_bytes(Format format) { return format == kFloat32 ? 4 : format == kInt8 ? 1 : 2; }
constexpr Int per_lane(Format format) { return format == kBfloat16Pairs ? 2 : 1; }
constexpr Int lane_bytes(Format format) { return per_lane(format) * element_bytes(format); }
// The bytes that each input adds to a panel.
constexpr Int row_bytes(Format format) { return kPanel * element_bytes(format) + (format == kInt8); }

// What a kernel throws for an index outside [0, count).
struct BadIndex {
  Int index, count;
};

// What an exchange throws when it has waited long for a peer. The same call then goes on where it stopped.
struct Stalled {};

inline void check_indices(const Int* indices, Int size, Int count) {
  for (Int at = 0; at < size; ++at) {
    if (indices[at] < 0 || indices[at] >= count) throw BadIndex{indices[at], count};
  }
}

// The rest of a matrix in kGrouped. GroupedWeight in backends/grouped.py explains the fields. Like the words, each
// array with a row for each output is held as [panel][the rest of its axes][32 columns].
struct Groups {
  FIELDS(
    Int bits, group, span;
    Int halves;  // scales and offsets are float16, not float32
    const char* scales;
    const char* offsets;  // this and the rest may be null
    const int8_t* scale_factors;
    const int8_t* offset_factors;
    const int32_t* order;
    const float* gains;  // the input scales
  )
};

struct Matrix {
  FIELDS(
    char* data;
    Format format;
    Int inputs;
    Int depth;       // the inputs, padded: to kLanes lanes in floats, to kBlock in int8, and to 32 in groups
    float* moments;  // in int8, [2][depth]: the mean of each input's weights, and their standard deviation
    Groups groups;
  )

  Int panel_bytes() const { return depth * row_bytes(format); }

  // Where a column's first element lies. In bfloat16, columns j and j + 16 share a 32-bit word,
  // so that one shift and one mask widen a whole panel row.
  char* column(Int index) const {
    Int lane = index % kPanel;
    if (format == kBfloat16) lane = lane % 16 * 2 + lane / 16;
    return data + index / kPanel * panel_bytes() + lane * (format == kInt8 ? 4 : lane_bytes(format));
  }

  // The bytes from a column's first element to that of this input, in any format but int8.
  static constexpr Int offset(Format format, Int input) {
    return input / per_lane(format) * kPanel * lane_bytes(format) + input % per_lane(format) * element_bytes(format);
  }
};

// A range of memory to prefetch. It is never dereferenced, so it may have been freed.
struct Span {
  Int address, bytes;
};

struct Norm {
  FIELDS(
    const float* weight;  // null: no norm
    const float* bias;    // may be null
    Int centered;         // layer norm, not RMS norm
    double epsilon;
  )
};

struct PackCall {
  FIELDS(
    Matrix matrix;
    char* plain;  // [rows, inputs], with these strides in bytes
    Int rows, row_stride, input_stride;
    const Int* columns;  // the packed column of each row
    Int unpack;
  )
};

struct QuantizeCall {
  FIELDS(
    Matrix source, target;
    Int panels;
    Int columns;       // those that are not padding
    Int keep_moments;  // use the target's moments, and do not measure the source's
  )
};

struct RoundCall {
  FIELDS(
    const char* plain;  // [rows, inputs]
    Format format;
    Int rows, inputs;
    float* squares;  // [inputs]. If it is not null, the call only sums each input's squared weights.
    Int bits;
    const float* importance;    // [inputs]: the weight of each one's squared error
    const float* input_scales;  // [inputs], by which the weights are divided first
    uint32_t* words;            // this and the rest are the arrays of a GroupedWeight
    uint16_t* scales;
    uint16_t* offsets;
    int8_t* scale_factors;
    int8_t* offset_factors;
  )
};

struct EmbedCall {
  FIELDS(
    Matrix matrix;
    Int columns, first_id;  // the matrix holds the ids from first_id on; any other id gives zeros
    Int id_count;           // of the whole table
    const Int* ids;
    Int rows;
    float* out;
  )
};

struct LinearCall {
  FIELDS(
    Matrix matrix;
    Int outputs;
    Int first_output, pitch;  // where its outputs start in a row of `out` and `residual`, and such a row's length
    const float* bias;  // in packed order; may be null
    Int gated;          // a panel holds 16 gate columns, then the 16 matching up columns
    Activation activation;
    Norm norm;
    const Span* next;  // the weights that are likely to be used next, to prefetch
    const float* x;
    Int rows;
    const float* residual;  // may be null
    float* out;
  )
};

// Multiplies each head's run of columns by that head's matrix.
struct HeadLinearCall {
  FIELDS(
    const Matrix* matrices;  // [heads]
    Int heads, outputs;      // of each
    const float* x;
    Int rows;
    float* out;
  )
};

// Routing in backends/operations.py explains the fields.
struct RouteCall {
  FIELDS(
    Int experts, top_k, sigmoid, groups, top_groups, renormalize;
    double least_sum, scale;
    const float* bias;  // may be null
    const float* logits;
    Int rows;
    float* out;  // [rows, 2, top_k]: ids, then weights
  )
};

// The matrices of the experts from `first_id` on, of one size.
struct ExpertMatrices {
  FIELDS(
    const Matrix* matrices;
    Int count, first_id, outputs;
    Int gated;  // then all of a token's experts read its row of x, and otherwise each reads its own run of it
    Activation activation;
    const Span* next;
  )
};

struct ExpertLinearCall {
  FIELDS(
    ExpertMatrices experts;
    const float* x;
    Int rows, top_k;
    const float* routes;  // as RouteCall gives them
    float* out;           // [rows, top_k, outputs], with zeros for an expert that is not among these
  )
};

struct CombineCall {
  FIELDS(
    const float* terms;  // [rows, top_k, width]
    Int rows, top_k, width;
    const float* routes;
    const float* residual;  // may be null
    float* out;
  )
};

// Two ExpertLinearCalls and a CombineCall.
struct ExpertsCall {
  FIELDS(
    ExpertMatrices up, down;
    const float* x;
    Int rows, top_k;
    const float* routes;
    const float* residual;
    float* out;
  )
};

struct NormCall {
  FIELDS(
    Norm norm;
    Int group, groups;  // the first `groups` runs of `group` columns are normalized, and the rest copied
    const float* x;
    Int rows, width;
    float* out;
  )
};

// out = x * scale + addend
struct ScaleAddCall {
  FIELDS(
    const float* x;
    double scale;
    const float* addend;  // may be null
    Int rows, width;
    float* out;
  )
};

struct SelectCall {
  FIELDS(
    const float* x;
    Int source_rows, width;
    const Int* indices;
    Int rows;
    float* out;
  )
};

struct ColumnRun {
  Int start, count;
};

struct ColumnsCall {
  FIELDS(
    const float* first;
    const float* second;  // its columns count on from the first's; may be null
    Int first_width, second_width;
    const ColumnRun* runs;
    Int run_count, rows, width;
    float* out;
  )
};

// out = x * sigmoid(gates), or x * silu(gates)
struct GateCall {
  FIELDS(
    const float* x;
    const float* gates;
    Int silu, rows, width;
    Int gate_width;  // `width`, or 1
    float* out;
  )
};

struct SoftCapCall {
  FIELDS(
    const float* x;
    double cap;
    Int rows, width;
    float* out;
  )
};

struct AttendCall {
  FIELDS(
    Int heads, kv_heads, head_dim;
    Int causal, window;  // window 0: none
    double scale;
    double softcap;     // 0: none
    const float* bias;  // [heads, 2 * reach + 1] by distance from query to key; may be null
    Int reach;

    Format format;  // of the cache; kBfloat16Pairs needs an even block_size
    Int latent;     // the keys serve as the values
    Int block_size, sequences;
    const Int* starts;        // [sequences + 1]: where each sequence's tokens start in x
    const Int* lengths;       // [sequences]: keys in the cache, those of this call included
    const Int* table_starts;  // [sequences]: where each sequence's blocks start in `table`
    char* const* table;
    const Int* positions;  // [tokens]

    const float* frequencies;
    Int pairs;  // as many as frequencies; a head's later columns are not rotated
    double rope_scale;
    Int interleaved;
    // [tokens, 2, pairs] cosines and sines, and then a flag that the first layer sets when it has computed them.
    // Null without rotary positions.
    float* rotation;

    Int layer;
    const float* x;
    Int width;
    Int key_column;  // where keys and then values start in x; -1: nothing to store
    float* out;      // null: only store
    float* weights;  // [tokens, heads, weights_width], zeroed; may be null
    Int weights_width;
  )
};

// The state after so many of a sequence's new tokens goes to this slot.
struct StateSave {
  Int after;
  float* slot;
};

// LinearAttention in backends/operations.py has the mathematics.
struct RecurCall {
  FIELDS(
    Int key_heads, value_heads, key_dim, value_dim, taps;
    const float* convolution;  // [taps, channels]
    const float* rates;
    const float* step_biases;

    Int sequences;
    const Int* starts;            // [sequences + 1]: where each sequence's tokens start in x
    const float* const* sources;  // [sequences]: the slot that it starts from, or null
    const Int* save_starts;       // [sequences + 1]: where its saves start
    const StateSave* saves;

    Int layer_offset;  // in a slot, in floats
    const float* x;
    float* out;
  )
};

struct ExchangeCall {
  FIELDS(
    char* const* regions;  // [ranks], in shared memory
    Int region_bytes, ranks, rank, spin_microseconds;
    // [ranks]: each one's columns in a run, which are joined. Null: a run is one number, and the ranks' are summed.
    const Int* widths;
    const float* x;
    Int rows, runs;  // a row has so many runs
    float* out;
  )
};

// Makes a rank's next exchange the first of the series with this number.
struct RestartCall {
  FIELDS(
    char* region;
    Int number;
  )
};

struct LogitEdit {
  FIELDS(
    EditKind kind;
    Int first_id, id_count;        // in SampleCall's ids
    Int first_value, value_count;  // in SampleCall's values
  )
};

struct SamplerRow {
  FIELDS(
    Int source;  // its row of the logits
    Int first_edit, edit_count;
    double temperature;
    Int top_k;
    double top_p, min_p;
    Int key;
    Int top_count;
  )
};

struct SampleCall {
  FIELDS(
    const float* logits;
    Int width;
    Int first_id;  // the token id of column 0
    const SamplerRow* parameters;
    Int rows;
    const LogitEdit* edits;
    const Int* ids;
    const float* values;
    float* edited;  // [rows, width]. If it is not null, the call only applies the edits.
    // For each row, `pitch` numbers: the token, its logit, the log-sum-exp, the top ids, and the top logits.
    double* out;
    Int pitch;
  )
};

#define FOR_EACH_KERNEL(X)           \
  X(pack, PackCall)                  \
  X(quantize, QuantizeCall)          \
  X(round_groups, RoundCall)         \
  X(embed, EmbedCall)                \
  X(linear, LinearCall)              \
  X(head_linear, HeadLinearCall)     \
  X(route, RouteCall)                \
  X(expert_linear, ExpertLinearCall) \
  X(combine, CombineCall)            \
  X(experts, ExpertsCall)            \
  X(norm, NormCall)                  \
  X(scale_add, ScaleAddCall)         \
  X(select_rows, SelectCall)         \
  X(select_columns, ColumnsCall)     \
  X(gate, GateCall)                  \
  X(soft_cap, SoftCapCall)           \
  X(attend, AttendCall)              \
  X(recur, RecurCall)                \
  X(exchange, ExchangeCall)          \
  X(restart, RestartCall)            \
  X(sample, SampleCall)

// The other structs that Python fills.
#define FOR_EACH_STRUCT(X) X(Groups) X(Matrix) X(ExpertMatrices) X(Norm) X(LogitEdit) X(SamplerRow)

struct Product;

struct Kernels {
#define X(name, Call) void (*name)(const Call&);
  FOR_EACH_KERNEL(X)
#undef X
  void (*multiply)(const Product&, Int task);  // for a set that builds on this one
};

// These are bound by memory, so one version serves all instruction sets.
void pack(const PackCall& call);
void exchange(const ExchangeCall& call);
void restart(const RestartCall& call);

}  // namespace paddlegen
