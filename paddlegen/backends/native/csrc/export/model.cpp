// Verifies and loads packed weights.
#include "model.h"

#include <algorithm>
#include <mutex>

#include "../execute.h"
#include "../threads.h"

namespace paddlegen::exported {
namespace {

constexpr Int kChunkBytes = 1 << 20;

// A bijection of `sum` and of `word`, so that no change of one word goes unnoticed.
uint64_t mixed(uint64_t sum, uint64_t word) {
  sum = (sum ^ word) * 0x9e3779b97f4a7c15;
  return sum ^ sum >> 29;
}

uint64_t chunk_sum(const char* data, Int bytes) {
  uint64_t sums[4] = {1, 2, 3, 4}, words[4];
  for (Int at = 0; at < bytes; at += sizeof words) {
    if (bytes - at >= Int(sizeof words)) std::memcpy(words, data + at, sizeof words);
    else std::memcpy(std::memset(words, 0, sizeof words), data + at, bytes - at);
    for (Int lane = 0; lane < 4; ++lane) sums[lane] = mixed(sums[lane], words[lane]);
  }
  return mixed(mixed(mixed(sums[0], sums[1]), sums[2]), sums[3]);
}

// The head, with addresses in place of offsets.
std::vector<Int> verified_head(Ints weights) {
  const Header* header = reinterpret_cast<const Header*>(weights.data);
  const Int size = weights.size(), unchecked = offsetof(Header, words) / sizeof(Int);
  if (size < Int(sizeof(Header) / sizeof(Int)) || header->magic != kMagic) {
    refuse("The weights file is damaged: it holds no packed weights.");
  }
  if (header->layout != kLayout) {
    refuse("The weights have layout ", header->layout, ", but this library runs layout ", kLayout,
           ". Unless the file is damaged, use the paddlegen that wrote it, or export the model again.");
  }
  if (header->words != size ||
      header->checksum != Int(checksum(weights.data + unchecked, (size - unchecked) * sizeof(Int)))) {
    refuse("The weights file is damaged: its checksum is wrong.");
  }
  const std::string fields = declared_fields();
  if (header->fields != Int(checksum(fields.data(), fields.size()))) {
    refuse("The weights were packed for other kernels than this library has. Export the model again.");
  }
  std::vector<Int> head(weights.data, weights.data + header->head_words);
  for (const Int* place = weights.data + head.size(); place < weights.data + head.size() + header->pointers; ++place) {
    const bool in_head = head[*place] < Int(head.size() * sizeof(Int));
    head[*place] += reinterpret_cast<Int>(in_head ? head.data() : weights.data);
  }
  prefer_huge_pages(weights.data, size * sizeof(Int), true);
  return head;
}

}  // namespace

uint64_t checksum(const void* data, Int bytes) {
  std::vector<uint64_t> sums(ceil_div(bytes, kChunkBytes));
  parallel_for(sums.size(), [&](Int chunk) {
    const Int at = chunk * kChunkBytes;
    sums[chunk] = chunk_sum(static_cast<const char*>(data) + at, least(kChunkBytes, bytes - at));
  });
  uint64_t total = bytes;
  for (const uint64_t sum : sums) total = mixed(total, sum);
  return total;
}

Model::Model(Ints weights)
    : head_(verified_head(weights)), header(*reinterpret_cast<const Header*>(head_.data())), peers(header) {}

std::shared_ptr<Model> model_of(const std::shared_ptr<void>& owner, Ints weights) {
  struct Known {
    std::weak_ptr<void> owner;  // an address alone would not do, since other weights may come to lie there
    const Int* data;
    std::shared_ptr<Model> model;
  };
  static std::mutex mutex;
  static std::vector<Known> known;
  kernels();
  const std::lock_guard<std::mutex> lock(mutex);
  const auto freed = [](const Known& each) { return each.owner.expired(); };
  known.erase(std::remove_if(known.begin(), known.end(), freed), known.end());
  for (const Known& each : known) {
    if (each.data == weights.data) return each.model;
  }
  known.push_back({owner, weights.data, std::make_shared<Model>(weights)});
  return known.back().model;
}

Int vocabulary_of(const Model& model) { return model.header.vocabulary; }

Int checksum_of(const Model& model) { return model.header.checksum; }

}  // namespace paddlegen::exported
