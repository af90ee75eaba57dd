// The custom operators of a native export. Only this file depends on Paddle, so it alone is compiled when a model is
// exported, by paddlegen/export/native/library.py. paddlegen/export/native/operators.py calls them.
#include <exception>
#include <stdexcept>

#include "interface.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddlegen::exported {
namespace {

using paddle::Tensor;
using Tensors = std::vector<Tensor>;
using Shapes = std::vector<std::vector<int64_t>>;
using Types = std::vector<phi::DataType>;
constexpr phi::DataType kInts = phi::DataType::INT64, kFloats = phi::DataType::FLOAT32;

// A tensor of at most two axes. One of a single axis is a column.
template <class T>
Array<T> array_of(const Tensor& tensor, const char* name) {
  const std::vector<int64_t> shape = tensor.shape();
  if (tensor.dtype() != (std::is_same_v<T, Int> ? kInts : kFloats) || shape.size() > 2 ||
      (tensor.numel() && !(tensor.initialized() && tensor.is_cpu()))) {
    throw std::runtime_error(std::string(name) + " has the wrong type or shape, or is not on the CPU.");
  }
  T* data = tensor.numel() ? const_cast<T*>(tensor.data<T>()) : nullptr;
  return {data, shape.empty() ? 1 : shape[0], shape.size() < 2 ? 1 : shape[1]};
}

Ints ints(const Tensor& tensor, const char* name = "The state") { return array_of<Int>(tensor, name); }

template <class T>
T scalar(const Tensor& tensor, const char* name) {
  const Array<T> array = array_of<T>(tensor, name);
  if (array.size() != 1) throw std::runtime_error(std::string(name) + " must have one entry.");
  return *array.data;
}

Tensor empty(Int rows, Int columns, phi::DataType type) {
  return paddle::experimental::empty({rows, columns}, type, phi::CPUPlace());
}

std::shared_ptr<Model> model_in(const Tensor& weights) {
  const Ints words = ints(weights, "The weights file is damaged: its tensor");
  return model_of(static_cast<phi::DenseTensor*>(weights.impl().get())->Holder(), words);
}

// Paddle Inference keeps Python's global lock while it runs, which would stall a server's other threads for a whole
// prompt. A host that has such a lock may give these functions.
struct HostLock {
  int (*is_held)();
  void* (*release)();
  void (*restore)(void*);
} host_lock;

// Runs `call(cache, logits)`, and returns the logits and the cache. A part that has not grown is its input, uncopied.
template <class Call>
Tensors with_cache(const Model& model, Int rows, Tensors parts, const Call& call) {
  Cache cache{};
  for (size_t part = 0; part < parts.size(); ++part) cache.parts[part] = ints(parts[part]);
  parts.resize(kParts);
  cache.allocate = [&](Part part, Int count, Int columns) { return ints(parts[part] = empty(count, columns, kInts)); };
  Tensor logits = empty(rows, vocabulary_of(model), kFloats);
  void* const released = host_lock.is_held && host_lock.is_held() ? host_lock.release() : nullptr;
  std::exception_ptr failure;
  try {
    call(cache, array_of<float>(logits, "The logits").data);
  } catch (...) {
    failure = std::current_exception();
  }
  if (released) host_lock.restore(released);
  if (failure) std::rethrow_exception(failure);
  parts.insert(parts.begin(), logits);
  return parts;
}

void require_checksum(Int found, const std::string& wanted) {
  if (std::to_string(found) == wanted) return;
  throw std::runtime_error("The weights file is damaged, or does not belong with this program.");
}

Tensors open_op(const Tensor& weights, const Tensor& input_ids, const Tensor& attention_mask,
                const Tensor& max_new_tokens, const std::string& wanted) {
  const auto model = model_in(weights);
  require_checksum(checksum_of(*model), wanted);
  if (input_ids.shape().size() != 2) throw std::runtime_error("input_ids must have the shape [batch, length].");
  const Ints ids = ints(input_ids, "input_ids"), mask = ints(attention_mask, "attention_mask");
  const Ints limits = ints(max_new_tokens, "max_new_tokens");
  check_prompts(*model, ids, mask, limits);
  uint64_t inputs = 0;
  for (const Ints& each : {ids, mask, limits}) inputs = 3 * inputs + checksum(each.data, each.size() * sizeof(Int));
  Tensor checked = empty(ids.rows, ids.columns, kInts), ticket = empty(1, kTicketSize, kInts);
  std::copy_n(ids.data, ids.size(), ints(checked).data);
  write_ticket(*model, inputs, ints(ticket).data);
  return {checked, ticket};
}

Tensors meet_op(const Tensor& weights, const Tensor& tickets) {
  meet(*model_in(weights), ints(tickets));
  return {tickets};
}

Tensors verify_op(const Tensor& result, const Tensor& weight, const std::string& wanted) {
  require_checksum(checksum(weight.data(), weight.numel() * phi::SizeOf(weight.dtype())), wanted);
  return {result};
}

// The tickets only make Paddle run these two after the checks.
Tensors start_op(const Tensor& weights, const Tensor& /* tickets */, const Tensor& tokens, const Tensor& source,
                 const Tensor& limits, int /* vocabulary */, int width) {
  const auto model = model_in(weights);
  return with_cache(*model, ints(tokens).rows * width, {}, [&](Cache& cache, float* logits) {
    start(*model, ints(tokens), ints(source), ints(limits), width, cache, logits);
  });
}

Tensors step_op(const Tensor& weights, const Tensor& /* tickets */, const Tensor& tokens, const Tensor& parents,
                const Tensor& reasons, const Tensor& table, const Tensor& blocks, const Tensor& states,
                const Tensor& sources, int /* vocabulary */) {
  const auto model = model_in(weights);
  return with_cache(*model, ints(tokens).rows, {table, blocks, states, sources}, [&](Cache& cache, float* logits) {
    step(*model, ints(tokens), ints(parents), ints(reasons), cache, logits);
  });
}

Tensors sampled(const Tensor& logits, Ints keys, Sampling how) {
  const Array<float> rows = array_of<float>(logits, "The logits");
  Tensor ids = empty(rows.rows, 1 + how.top_count, kInts), values = empty(rows.rows, 2 + how.top_count, kFloats);
  sample(rows, keys, how, ints(ids).data, array_of<float>(values, "The logits").data);
  return {ids, values};
}

Tensors draw_op(const Tensor& logits, const Tensor& keys, const Tensor& step, const Tensor& temperature,
                const Tensor& top_k, const Tensor& top_p, float min_p) {
  const Sampling how{scalar<float>(temperature, "temperature"), scalar<Int>(top_k, "top_k"),
                     scalar<float>(top_p, "top_p"), min_p, 0, scalar<Int>(step, "The step")};
  return sampled(logits, ints(keys), how);
}

Tensors best_op(const Tensor& logits, int count) {
  Int key = 0;
  return sampled(logits, {&key, 1, 1}, {0, 0, 1, 0, count, 0});
}

// Paddle keeps the message only of its own kind of exception.
template <paddle::KernelFunc kKernel>
void reporting(paddle::CustomOpKernelContext* context) {
  try {
    kKernel(context);
  } catch (const std::bad_alloc&) {
    PADDLE_THROW(common::errors::ResourceExhausted("There is not enough memory for this batch."));
  } catch (const std::runtime_error& error) {
    PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
  }
}

using Attributes = std::vector<paddle::any>;
#define SHAPES(...) \
  [](const Shapes& in, const std::vector<Shapes>&, const Attributes& attributes) { return Shapes{__VA_ARGS__}; }
#define TYPES(...) [](const Types&, const std::vector<Types>&, const Attributes&) { return Types{__VA_ARGS__}; }
#define FIRST_ATTRIBUTE paddle::any_cast<int>(attributes[0])

paddle::OpMetaInfoBuilder declare(const char* name) { return paddle::OpMetaInfoBuilder(name, 0); }

void declare_forward(paddle::OpMetaInfoBuilder builder) {
  builder.Outputs({"Logits", "NewTable", "NewBlocks", "NewStates", "NewSources"})
      .SetInferShapeFn(SHAPES({-1, FIRST_ATTRIBUTE}, {-1, -1}, {-1, -1}, {-1, -1}, {-1, -1}))
      .SetInferDtypeFn(TYPES(kFloats, kInts, kInts, kInts, kInts));
}

const bool declared = [] {
  // Each export has a copy of this library, and a second declaration would end the process.
  if (paddle::OpMetaInfoMap::Instance().GetMap().count("paddlegen_open")) return false;
  declare("paddlegen_open")
      .Inputs({"Weights", "Ids", "Mask", "Limits"})
      .Attrs({"checksum: std::string"})
      .Outputs({"Checked", "Ticket"})
      .SetKernelFn(reporting<PD_KERNEL(open_op)>)
      .SetInferShapeFn(SHAPES({-1, -1}, {1, kTicketSize}))
      .SetInferDtypeFn(TYPES(kInts, kInts));
  declare("paddlegen_meet")
      .Inputs({"Weights", "Tickets"})
      .Outputs({"Met"})
      .SetKernelFn(reporting<PD_KERNEL(meet_op)>)
      .SetInferShapeFn(SHAPES(in[1]))
      .SetInferDtypeFn(TYPES(kInts));
  declare("paddlegen_verify")
      .Inputs({"Result", "Weight"})
      .Attrs({"checksum: std::string"})
      .Outputs({"Verified"})
      .SetKernelFn(reporting<PD_KERNEL(verify_op)>)
      .SetInferShapeFn(SHAPES(in[0]))
      .SetInferDtypeFn(TYPES(kInts));
  declare_forward(declare("paddlegen_start")
                      .Inputs({"Weights", "Tickets", "Tokens", "Source", "Limits"})
                      .Attrs({"vocabulary: int", "width: int"})
                      .SetKernelFn(reporting<PD_KERNEL(start_op)>));
  declare_forward(
      declare("paddlegen_step")
          .Inputs({"Weights", "Tickets", "Tokens", "Parents", "Reasons", "Table", "Blocks", "States", "Sources"})
          .Attrs({"vocabulary: int"})
          .SetKernelFn(reporting<PD_KERNEL(step_op)>));
  declare("paddlegen_draw")
      .Inputs({"Logits", "Keys", "Step", "Temperature", "TopK", "TopP"})
      .Attrs({"min_p: float"})
      .Outputs({"Ids", "Values"})
      .SetKernelFn(reporting<PD_KERNEL(draw_op)>)
      .SetInferShapeFn(SHAPES({-1, 1}, {-1, 2}))
      .SetInferDtypeFn(TYPES(kInts, kFloats));
  declare("paddlegen_best")
      .Inputs({"Logits"})
      .Attrs({"count: int"})
      .Outputs({"Ids", "Values"})
      .SetKernelFn(reporting<PD_KERNEL(best_op)>)
      .SetInferShapeFn(SHAPES({-1, 1 + FIRST_ATTRIBUTE}, {-1, 2 + FIRST_ATTRIBUTE}))
      .SetInferDtypeFn(TYPES(kInts, kFloats));
  return true;
}();

}  // namespace

// For paddlegen itself, which writes the checksums, and runs an export with the settings of its eager kernels.
extern "C" __attribute__((visibility("default"))) Int paddlegen_checksum(const void* data, Int bytes) {
  return checksum(data, bytes);
}

extern "C" __attribute__((visibility("default"))) void paddlegen_configure(const char* instruction_set, Int threads) {
  use_settings(instruction_set, threads);
}

extern "C" __attribute__((visibility("default"))) void paddlegen_share_lock(const HostLock* lock) { host_lock = *lock; }

}  // namespace paddlegen::exported
