// What the Paddle operators in operators.cc call. All of it is compiled at install, and knows neither Paddle nor
// Python. Each function checks its arguments, and throws a std::exception that says what is wrong.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace paddlegen::exported {

using Int = int64_t;

template <class T>
struct Array {
  T* data;
  Int rows, columns;

  T* row(Int index) const { return data + index * columns; }
  Int size() const { return rows * columns; }
};
using Ints = Array<Int>;

// The cache is four arrays, which the program carries from step to step. forward.cpp describes them.
enum Part { kTable, kBlocks, kStates, kSources, kParts };

struct Cache {
  Ints parts[kParts];
  // New, uninitialized memory for a part. The old stays valid until the call returns.
  std::function<Ints(Part, Int rows, Int columns)> allocate;
};

class Model;

// The model in these packed weights. They are verified once, and remembered for as long as `owner` lives.
std::shared_ptr<Model> model_of(const std::shared_ptr<void>& owner, Ints weights);
Int vocabulary_of(const Model& model);
Int checksum_of(const Model& model);

uint64_t checksum(const void* data, Int bytes);

// In place of the environment's PADDLEGEN_INSTRUCTION_SET and PADDLEGEN_NUM_THREADS.
void use_settings(const char* instruction_set, Int threads);

void check_prompts(const Model& model, Ints ids, Ints mask, Ints limits);

// At the start of each run, tensor ranks write a ticket each, gather them, and meet. `inputs` is a hash of the run's.
constexpr Int kTicketSize = 5;
void write_ticket(Model& model, Int inputs, Int* ticket);
void meet(Model& model, Ints tickets);

// Tokens are padded on the left with -1. `source` is an encoder's input. Logits and cache get `width` rows a prompt.
void start(Model& model, Ints tokens, Ints source, Ints limits, Int width, Cache& cache, float* logits);
// Row i continues the cache of row `parents[i]` with its last token. Unless its `reasons` is 0, its logits are zeros.
void step(Model& model, Ints tokens, Ints parents, Ints reasons, Cache& cache, float* logits);

struct Sampling {
  double temperature;
  Int top_k;
  double top_p, min_p;
  Int top_count, step;
};

// `keys` are those of the rows' random streams.
// For each row, `ids` gets the drawn token and the best ones, and `values` the log-sum-exp and the logits of `ids`.
void sample(Array<float> logits, Ints keys, Sampling how, Int* ids, float* values);

}  // namespace paddlegen::exported
