#include "pass.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "../execute.h"

namespace paddlegen::exported {
namespace {

// This thread's memory for a program's inner buffers. It is kept, since fresh pages are slow to get.
char* scratch_for(Int bytes) {
  thread_local std::unique_ptr<char[]> memory;
  thread_local Int size = 0;
  if (bytes > size) {
    size = 0, memory.reset();
    memory.reset(new char[bytes + 64]);
    size = bytes;
    prefer_huge_pages(memory.get(), bytes, false);
  }
  return reinterpret_cast<char*>(round_up(reinterpret_cast<Int>(memory.get()), 64));
}

// The attention kernel fills the table by itself, unless a token has an excess. Then this does, as Rope.angles.
std::vector<float> rotation_table(const Rope& rope, const Pass& pass) {
  std::vector<float> table(2 * pass.ids.size() * rope.pairs + 1);
  if (!*std::max_element(pass.excesses.begin(), pass.excesses.end())) return table;
  for (size_t token = 0; token < pass.ids.size(); ++token) {
    const Int excess = pass.excesses[token];
    float* out = table.data() + 2 * token * rope.pairs;
    for (Int pair = 0; pair < rope.pairs; ++pair) {
      const double exponent = pair ? pair * (-1.0 / (rope.pairs - 1)) : 0;
      const float frequency = excess && rope.long_frequencies
                                  ? rope.long_frequencies[pair]
                                  : float(rope.frequencies[pair] * std::pow(1 + rope.growth * excess, exponent));
      const double angle = float(pass.positions[token]) * frequency;
      out[pair] = std::cos(angle) * rope.scale;
      out[rope.pairs + pair] = std::sin(angle) * rope.scale;
    }
  }
  table.back() = 1;
  return table;
}

void execute_all(const Peers& peers, const Program& program, const Int* frame) {
  const Kernels& chosen = kernels();
  for (Int at = 0, absent = -1; at < program.code_size;) {
    try {
      at += execute(chosen, program.code + at, frame);
      absent = -1;
    } catch (const Stalled&) {
      // A rank may have done its part just before it left, so it counts only if the next wait is in vain too.
      if (absent >= 0) refuse("Rank ", absent, " has ended or failed, and the others cannot go on without it.");
      absent = peers.absent();
    } catch (const BadIndex& error) {
      refuse("A table of ", error.count, " rows has no row ", error.index, ".");
    }
  }
}

}  // namespace

void run(Model& model, const Program& program, const Pass& pass, float* logits) {
  static const Int kFirstRow = 0;  // a pass in the middle of a prompt has no outputs, but the program needs one
  const Int tokens = pass.ids.size(), sequences = pass.starts.size() - 1, pitch = tokens * sizeof(float);
  char* scratch = scratch_for(pitch * program.scratch_width);
  std::vector<Int> save_starts(sequences + 1);
  std::iota(save_starts.begin(), save_starts.end(), 0);
  std::vector<std::vector<char*>> tables;
  std::vector<std::vector<float>> rotations;

  const auto address = [](const void* pointer) { return reinterpret_cast<Int>(pointer); };
  const auto filled = [&](const Slot& slot) -> Int {
    const Pass::Tables& own = pass.tables[slot.role];
    switch (slot.fill) {
      case Fill::kValue: break;
      case Fill::kTokens: return tokens;
      case Fill::kOutputs: return most(pass.output_rows.size(), 1);
      case Fill::kIds: return address(pass.ids.data());
      case Fill::kPositions: return address(pass.positions.data());
      case Fill::kOutputRows: return address(pass.output_rows.empty() ? &kFirstRow : pass.output_rows.data());
      case Fill::kLogits: return address(logits);
      case Fill::kScratch: return address(scratch + pitch * slot.value);
      case Fill::kSequences: return sequences;
      case Fill::kStarts: return address(pass.starts.data());
      case Fill::kLengths: return address(own.lengths.data());
      case Fill::kTableStarts: return address(own.starts.data());
      case Fill::kTable:
        for (char*& block : tables.emplace_back(own.blocks)) block += slot.value;
        return address(tables.back().data());
      case Fill::kRotation:
        return address(rotations.emplace_back(rotation_table(*reinterpret_cast<const Rope*>(slot.value), pass)).data());
      case Fill::kStateSources: return address(pass.state_sources.data());
      case Fill::kSaveStarts: return address(save_starts.data());
      case Fill::kSaves: return address(pass.saves.data());
      case Fill::kRegions: return address(model.peers.regions());
      case Fill::kSpin: return model.peers.spin_microseconds();
    }
    return slot.value;
  };
  std::vector<Int> frame(program.slot_count);
  std::transform(program.slots, program.slots + program.slot_count, frame.begin(), filled);
  execute_all(model.peers, program, frame.data());
}

}  // namespace paddlegen::exported
