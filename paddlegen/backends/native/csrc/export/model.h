// The packed weights of an export: encoded forward passes, and all that their calls point to.
//
// They are 64-bit words: the head, the places of its pointers, and the data. The head starts with `Header`, and has
// all that holds a pointer, which is stored as a byte offset from the start. Loading copies the head and turns those
// into addresses. The data is used where it lies. paddlegen/export/native/packing.py writes all this.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "../calls.h"
#include "interface.h"

namespace paddlegen::exported {

constexpr Int kMagic = 0x4e45474c44444150;  // "PADDLGEN"
// The version of this file's structs, and of the kernels' calls and layouts.
constexpr Int kLayout = 1;

enum Role : Int { kDecoder, kCross, kEncoder, kRoles };

// What a place of the frame is filled with.
enum class Fill : Int {
  kValue, kTokens, kOutputs, kIds, kPositions, kOutputRows, kLogits, kScratch, kSequences, kStarts, kLengths,
  kTableStarts, kTable, kRotation, kStateSources, kSaveStarts, kSaves, kRegions, kSpin
};

struct Slot {
  Fill fill;
  Role role;
  Int value;  // kScratch: an offset in floats a row; kTable: one in a block, in bytes; kRotation: a Rope's address
};

// Rope in backends/attention.py explains the fields.
struct Rope {
  Int pairs;
  double scale, growth;
  const float* frequencies;
  const float* long_frequencies;  // may be null
};

struct Program {
  const Int* code;  // null for the encoder of a model that has none
  Int code_size;
  const Slot* slots;
  Int slot_count, scratch_width;
};

struct Header {
  Int magic, layout;
  Int checksum;  // of all that follows
  Int words, head_words, pointers;
  Int fields;  // the checksum of the kernels' declarations
  Int vocabulary, context, long_after, dynamic_after;  // the last three are 0 for none
  Int block_size, chunk;
  Int ranks, rank, region_bytes;
  Int block_words[kRoles], state_words;
  Program decoder, encoder;
};

// This rank's shared memory for exchanges, and its view of the other ranks'.
class Peers {
 public:
  explicit Peers(const Header& header);
  ~Peers();
  Peers(const Peers&) = delete;

  void write_ticket(Int inputs, Int* ticket);
  void meet(Ints tickets);
  char* const* regions() const;
  Int spin_microseconds() const { return spin_microseconds_; }
  // Tells the others that this rank makes no more exchanges in this run.
  void leave();
  // A rank that has ended or left this run, or -1.
  Int absent() const;

 private:
  struct Peer {
    Int process = 0, descriptor = -1, name = 0;
  };

  void map(Int rank, int descriptor);
  Int* last_left(Int rank) const { return reinterpret_cast<Int*>(regions_[rank] + header_.region_bytes); }

  const Header& header_;
  std::vector<Peer> peers_;
  std::vector<char*> regions_;
  Int run_ = 0, spin_microseconds_ = 0;
};

class Model {
 public:
  explicit Model(Ints weights);

 private:
  std::vector<Int> head_;

 public:
  const Header& header;
  Peers peers;
};

// The kernels of the chosen instruction set. The first call also sets the number of threads.
const Kernels& kernels();
Int usable_cores();

// Asks for huge pages, which spare a matrix product many TLB misses. `filled` memory is moved to them at once.
void prefer_huge_pages(const void* data, Int bytes, bool filled);

inline std::string text(const std::string& part) { return part; }
inline std::string text(Int part) { return std::to_string(part); }

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::runtime_error((text(parts) + ...));
}

}  // namespace paddlegen::exported
