// The forward pass of an export, and its paged cache.
//
// The cache's table has a row for each sequence: the fields of `Sequence`, and then its block numbers. The other
// parts have a row for each block, each recurrent state, and each block of cross-attention. A block holds all of the
// decoder's pools, one after another. Only the table is written anew at each step. Beams reorder its rows and share
// what those name, until one of them writes to it.
#include <algorithm>
#include <cstring>

#include "pass.h"

namespace paddlegen::exported {
namespace {

constexpr Int kNone = -1;
// Room is made at the start for so many new tokens. Memory that nothing writes to costs nothing.
constexpr Int kReservedTokens = 512;

struct Sequence {
  Int length = 0, state = kNone, first_source_block = 0, source_length = 0;
  std::vector<Int> blocks;
};
constexpr Int kFields = 4;

// Tokens that a sequence has yet to compute.
struct Work {
  Sequence* sequence;
  const Int* ids;
  Int count;
};

Work unpadded(Sequence* sequence, Ints tokens, Int row) {
  const Int *end = tokens.row(row + 1), *first = end;
  while (first > tokens.row(row) && first[-1] != kNone) --first;
  if (first == end) refuse("Row ", row, " has no token.");
  return {sequence, first, end - first};
}

// The rows of one part of the cache, and how many sequences hold each.
class Pool {
 public:
  Pool(Cache& cache, Part part, Int words) : cache_(cache), part_(part), words_(words), holders_(array().rows) {
    if (!holders_.empty() && array().columns != most(words, 1)) refuse("The cache is not from this program.");
  }

  void hold(Int index) {
    if (index < 0 || index >= array().rows) refuse("The cache is damaged: its table names a row that it lacks.");
    ++holders_[index];
  }

  void release(Int index) { --holders_[index]; }
  bool is_shared(Int index) const { return holders_[index] > 1; }

  // The index of a free row. It may lie beyond the memory, until `provide` is called.
  Int take() {
    while (next_ < Int(holders_.size()) && holders_[next_]) ++next_;
    if (next_ == Int(holders_.size())) holders_.push_back(0);
    ++holders_[next_];
    return next_++;
  }

  // Makes room for all rows that were taken. Doubling keeps the copying to a constant for each token.
  void provide(Int spare = 0) {
    const Ints old = array();
    if (old.rows >= most(holders_.size(), 1)) return;
    const Ints grown = cache_.allocate(part_, most(most(holders_.size() + spare, 2 * old.rows), 1), most(words_, 1));
    prefer_huge_pages(grown.data, grown.size() * sizeof(Int), false);
    std::copy_n(old.data, old.size(), grown.data);
    cache_.parts[part_] = grown;
  }

  char* operator[](Int index) const { return reinterpret_cast<char*>(array().row(index)); }

 private:
  const Ints& array() const { return cache_.parts[part_]; }

  Cache& cache_;
  Part part_;
  Int words_, next_ = 0;
  std::vector<Int> holders_;
};

class Forward {
 public:
  Forward(Model& model, Cache& cache)
      : model_(model),
        header_(model.header),
        cache_(cache),
        blocks_(cache, kBlocks, header_.block_words[kDecoder]),
        states_(cache, kStates, header_.state_words),
        sources_(cache, kSources, header_.block_words[kCross]) {}

  Int blocks_for(Int tokens) const { return ceil_div(tokens, header_.block_size); }

  // A row of the table, which a caller may have changed.
  Sequence read(Int index) {
    const Ints table = cache_.parts[kTable];
    if (index < 0 || index >= table.rows) refuse("The cache has ", table.rows, " rows, and no row ", index, ".");
    const Int *row = table.row(index), source_tokens = cache_.parts[kSources].rows * header_.block_size;
    const auto within = [](Int value, Int low, Int high) { return low <= value && value <= high; };
    if (table.columns <= kFields || !within(row[0], 1, (table.columns - kFields) * header_.block_size) ||
        !within(row[2], 0, cache_.parts[kSources].rows) ||
        !within(row[3], header_.encoder.code != nullptr, source_tokens - row[2] * header_.block_size)) {
      refuse("The cache is damaged: its table has a length that it cannot hold.");
    }
    Sequence sequence{row[0], row[1], row[2], row[3], {row + kFields, row + kFields + blocks_for(row[0])}};
    for (const Int block : sequence.blocks) blocks_.hold(block);
    states_.hold(sequence.state);
    return sequence;
  }

  void write(const std::vector<Sequence>& sequences, Int repeats) {
    Int widest = 0;
    for (const Sequence& each : sequences) widest = most(widest, each.blocks.size());
    const Ints table = cache_.parts[kTable] = cache_.allocate(kTable, sequences.size() * repeats, kFields + widest);
    std::fill_n(table.data, table.size(), kNone);
    for (Int index = 0; index < table.rows; ++index) {
      const Sequence& each = sequences[index / repeats];
      const Int fields[kFields] = {each.length, each.state, each.first_source_block, each.source_length};
      std::copy(each.blocks.begin(), each.blocks.end(), std::copy_n(fields, kFields, table.row(index)));
    }
  }

  void forget(Sequence& sequence) {
    for (const Int block : sequence.blocks) blocks_.release(block);
    sequence.blocks.clear(), sequence.length = 0;
  }

  // Fills the cross-attention cache. An input cannot be cut, as each of its tokens sees all others.
  void encode(const std::vector<Work>& sources) {
    for (const auto& [sequence, ids, count] : sources) {
      sequence->first_source_block = sources_.take(), sequence->source_length = count;
      for (Int block = 1; block < blocks_for(count); ++block) sources_.take();
    }
    sources_.provide();
    for (auto source = sources.begin(); source != sources.end();) {
      Pass pass;
      for (; source != sources.end() && Int(pass.ids.size()) < header_.chunk; ++source) {
        add_tokens(pass, source->ids, 0, source->count, 0);
        add_source(pass, *source->sequence);
      }
      // The encoder needs its own keys and values only during this pass.
      Pass::Tables& own = pass.tables[kEncoder] = pass.tables[kCross];
      const Int bytes = header_.block_words[kEncoder] * sizeof(Int);
      const std::unique_ptr<char[]> memory(new char[own.blocks.size() * bytes]);
      for (size_t block = 0; block < own.blocks.size(); ++block) own.blocks[block] = memory.get() + block * bytes;
      run(model_, header_.encoder, pass, nullptr);
    }
  }

  // Writes a row of logits for each piece of work, after its last token.
  void decode(const std::vector<Work>& works, Int spare_blocks, float* logits) {
    std::vector<Int> states_before = make_room(works, spare_blocks);
    Pass pass;
    const auto flush = [&] {
      run(model_, header_.decoder, pass, logits);
      logits += pass.output_rows.size() * header_.vocabulary;
      pass = {};
    };
    for (size_t index = 0; index < works.size(); ++index) {
      Sequence& sequence = *works[index].sequence;
      const Int end = sequence.length + works[index].count;
      for (const Int* ids = works[index].ids; sequence.length < end;) {
        const Int count = least(end - sequence.length, header_.chunk - pass.ids.size());
        add_tokens(pass, ids, sequence.length, count, excess_at(end));
        add_source(pass, sequence);
        const char* before = sequence.length ? states_[states_before[index]] : nullptr;
        pass.state_sources.push_back(reinterpret_cast<const float*>(before));
        pass.saves.push_back({count, reinterpret_cast<float*>(states_[states_before[index] = sequence.state])});
        ids += count, sequence.length += count;
        Pass::Tables& own = pass.tables[kDecoder];
        own.lengths.push_back(sequence.length), own.starts.push_back(own.blocks.size());
        for (const Int block : sequence.blocks) own.blocks.push_back(blocks_[block]);
        if (sequence.length == end) pass.output_rows.push_back(pass.ids.size() - 1);
        if (Int(pass.ids.size()) == header_.chunk) flush();
      }
    }
    if (!pass.ids.empty()) flush();
  }

 private:
  // Gives each sequence blocks and a state that it alone writes to. Returns the states that they start from.
  std::vector<Int> make_room(const std::vector<Work>& works, Int spare_blocks) {
    std::vector<Int> states_before;
    std::vector<std::pair<Int, Int>> copies;
    for (const auto& [sequence, ids, count] : works) {
      std::vector<Int>& own = sequence->blocks;
      if (sequence->length % header_.block_size && blocks_.is_shared(own.back())) {
        blocks_.release(own.back());
        own.back() = copies.emplace_back(own.back(), blocks_.take()).second;
      }
      while (Int(own.size()) < blocks_for(sequence->length + count)) own.push_back(blocks_.take());
      // A shared state stays held, since other rows of this pass read it.
      states_before.push_back(sequence->state);
      if (sequence->state == kNone || states_.is_shared(sequence->state)) sequence->state = states_.take();
    }
    blocks_.provide(spare_blocks), states_.provide();
    for (const auto& [from, to] : copies) {
      std::memcpy(blocks_[to], blocks_[from], header_.block_words[kDecoder] * sizeof(Int));
    }
    return states_before;
  }

  Int excess_at(Int length) const {
    if (header_.dynamic_after) return most(length - header_.dynamic_after, 0);
    return header_.long_after && length > header_.long_after;
  }

  static void add_tokens(Pass& pass, const Int* ids, Int position, Int count, Int excess) {
    pass.ids.insert(pass.ids.end(), ids, ids + count);
    pass.excesses.insert(pass.excesses.end(), count, excess);
    for (Int at = 0; at < count; ++at) pass.positions.push_back(position + at);
    pass.starts.push_back(pass.ids.size());
  }

  void add_source(Pass& pass, const Sequence& sequence) const {
    Pass::Tables& own = pass.tables[kCross];
    own.lengths.push_back(sequence.source_length), own.starts.push_back(own.blocks.size());
    for (Int block = 0; block < blocks_for(sequence.source_length); ++block) {
      own.blocks.push_back(sources_[sequence.first_source_block + block]);
    }
  }

  Model& model_;
  const Header& header_;
  Cache& cache_;
  Pool blocks_, states_, sources_;
};

// Moves the logits from the front to their rows. Row i gets those of `origins[i]`, which is at most i, or zeros.
void spread(float* logits, Int width, const std::vector<Int>& origins) {
  for (Int row = origins.size() - 1; row >= 0; --row) {
    if (origins[row] == kNone) std::fill_n(logits + row * width, width, 0.f);
    else if (origins[row] != row) std::copy_n(logits + origins[row] * width, width, logits + row * width);
  }
}

// Tells the other ranks if this one fails, or they would wait for it.
template <class Task>
void together(Model& model, const Task& task) {
  try {
    task();
  } catch (...) {
    model.peers.leave();
    throw;
  }
}

}  // namespace

void check_prompts(const Model& model, Ints ids, Ints mask, Ints limits) {
  const Header& header = model.header;
  if (!ids.size()) refuse("input_ids is empty.");
  if (mask.rows != ids.rows || mask.columns != ids.columns) {
    refuse("attention_mask has the shape [", mask.rows, ", ", mask.columns, "], but input_ids has [", ids.rows, ", ",
           ids.columns, "].");
  }
  if (limits.size() != 1 && limits.size() != ids.rows) {
    refuse("max_new_tokens has ", limits.size(), " entries, but there are ", ids.rows, " prompts.");
  }
  for (Int row = 0; row < ids.rows; ++row) {
    Int length = 0;
    for (Int at = 0; at < ids.columns; ++at) {
      if (!mask.row(row)[at]) continue;
      if (const Int id = ids.row(row)[at]; id < 0 || id >= header.vocabulary) {
        refuse("Prompt ", row, " has the id ", id, ", which is outside the vocabulary of ", header.vocabulary, ".");
      }
      ++length;
    }
    if (!length) refuse("Prompt ", row, " is empty.");
    if (header.context && length > header.context) {
      refuse("Prompt ", row, " has ", length, " tokens, but the model's context holds ", header.context, ".");
    }
  }
}

void start(Model& model, Ints tokens, Ints source, Ints limits, Int width, Cache& cache, float* logits) {
  together(model, [&] {
    if (source.rows != tokens.rows || limits.size() != tokens.rows) refuse("The inputs differ in their rows.");
    Forward forward(model, cache);
    std::vector<Sequence> sequences(tokens.rows);
    std::vector<Work> prompts, sources;
    std::vector<Int> origins;
    Int spare_blocks = 0;
    for (Int row = 0; row < tokens.rows; ++row) {
      prompts.push_back(unpadded(&sequences[row], tokens, row));
      if (model.header.encoder.code) sources.push_back(unpadded(&sequences[row], source, row));
      spare_blocks += width * (1 + forward.blocks_for(std::clamp<Int>(limits.data[row], 0, kReservedTokens)));
      origins.insert(origins.end(), width, row);
    }
    forward.encode(sources);
    forward.decode(prompts, spare_blocks, logits);
    forward.write(sequences, width);
    spread(logits, model.header.vocabulary, origins);
  });
}

void step(Model& model, Ints tokens, Ints parents, Ints reasons, Cache& cache, float* logits) {
  together(model, [&] {
    if (!tokens.size() || parents.size() != tokens.rows || reasons.size() != tokens.rows) {
      refuse("The state's tensors differ in their rows.");
    }
    Forward forward(model, cache);
    std::vector<Sequence> sequences;
    for (Int row = 0; row < tokens.rows; ++row) sequences.push_back(forward.read(parents.data[row]));
    std::vector<Work> works;
    std::vector<Int> origins;
    for (Int row = 0; row < tokens.rows; ++row) {
      origins.push_back(reasons.data[row] ? kNone : Int(works.size()));
      if (reasons.data[row]) continue;
      Sequence& sequence = sequences[row];
      // Under longrope, a sequence that has just become long is computed again with the long frequencies.
      const bool anew = sequence.length == model.header.long_after;
      works.push_back(anew ? unpadded(&sequence, tokens, row) : Work{&sequence, tokens.row(row + 1) - 1, 1});
      if (anew) forward.forget(sequence);
    }
    forward.decode(works, 0, logits);
    forward.write(sequences, 1);
    spread(logits, model.header.vocabulary, origins);
  });
}

}  // namespace paddlegen::exported
