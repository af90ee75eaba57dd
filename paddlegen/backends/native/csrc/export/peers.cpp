// Gives the tensor ranks of one host the shared memory that exchange.cpp needs.
//
// Each rank makes an anonymous file for its region, which the others open through /proc. So nothing is left behind,
// and a rank whose file is no longer there has ended.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <random>

#include "../threads.h"
#include "model.h"

namespace paddlegen::exported {
namespace {

struct Ticket {
  Int process, descriptor, name, run, inputs;
};
static_assert(sizeof(Ticket) == kTicketSize * sizeof(Int));

// After a region comes the number of the last run that its rank has left.
constexpr Int kTailBytes = 64;
constexpr Int kSpinMicroseconds = 1000;

std::string file_name(Int name) { return "paddlegen-" + text(name); }

// The path of a rank's file, or nothing if that process is not here or has no such file.
template <class Peer>
std::string path_of(const Peer& peer) {
  const std::string path = "/proc/" + text(peer.process) + "/fd/" + text(peer.descriptor);
  char target[128] = {};
  const bool found = readlink(path.c_str(), target, sizeof target - 1) > 0;
  return found && target == "/memfd:" + file_name(peer.name) + " (deleted)" ? path : "";
}

}  // namespace

Peers::Peers(const Header& header) : header_(header), peers_(header.ranks), regions_(header.ranks) {}

Peers::~Peers() {
  for (char* region : regions_) {
    if (region) munmap(region, header_.region_bytes + kTailBytes);
  }
  if (peers_[header_.rank].descriptor >= 0) close(peers_[header_.rank].descriptor);
}

void Peers::map(Int rank, int descriptor) {
  const Int bytes = header_.region_bytes + kTailBytes;
  void* region = MAP_FAILED;
  if (descriptor >= 0 && !ftruncate(descriptor, bytes)) {
    region = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  }
  const int error = errno;
  if (descriptor >= 0 && (rank != header_.rank || region == MAP_FAILED)) close(descriptor);
  if (region == MAP_FAILED) refuse("The shared memory of rank ", rank, " cannot be used: ", std::strerror(error), ".");
  if (regions_[rank]) munmap(regions_[rank], bytes);
  regions_[rank] = static_cast<char*>(region);
}

void Peers::write_ticket(Int inputs, Int* ticket) {
  Peer& own = peers_[header_.rank];
  if (header_.ranks > 1 && own.descriptor < 0) {
#ifdef __linux__
    const Int name = std::random_device()();
    const int descriptor = memfd_create(file_name(name).c_str(), MFD_CLOEXEC);
    map(header_.rank, descriptor);
    own = {getpid(), descriptor, name};
    spin_microseconds_ = usable_cores() >= header_.ranks * threads() ? kSpinMicroseconds : 0;
#else
    refuse("A native export runs on several ranks only under Linux.");
#endif
  }
  leave();
  const Ticket written{own.process, own.descriptor, own.name, run_ + 1, inputs};
  std::memcpy(ticket, &written, sizeof written);
}

void Peers::meet(Ints tickets) {
  if (tickets.size() != header_.ranks * kTicketSize) {
    refuse("The program is for ", header_.ranks, " ranks, but this job has ", tickets.size() / kTicketSize, ".");
  }
  const Ticket *all = reinterpret_cast<const Ticket*>(tickets.data), &own = all[header_.rank];
  if (own.process != getpid() || own.name != peers_[header_.rank].name) {
    refuse("This is the program of rank ", header_.rank, ", but another rank runs it.");
  }
  for (Int rank = 0; rank < header_.ranks; ++rank) run_ = most(run_, all[rank].run);
  for (Int rank = 0; rank < header_.ranks; ++rank) {
    const Ticket& ticket = all[rank];
    if (ticket.inputs != own.inputs) refuse("All ranks must get the same inputs, but rank ", rank, " has others.");
    if (regions_[rank] && ticket.name == peers_[rank].name) continue;
    const std::string path = path_of(ticket);
    if (path.empty()) refuse("Rank ", rank, " cannot be reached. A native export needs all its ranks on one host.");
    map(rank, open(path.c_str(), O_RDWR | O_CLOEXEC));
    peers_[rank] = {ticket.process, ticket.descriptor, ticket.name};
  }
  // All ranks have written a ticket, so none is in an exchange.
  restart({regions_[header_.rank], run_});
}

char* const* Peers::regions() const {
  if (std::count(regions_.begin(), regions_.end(), nullptr)) refuse("The ranks have not met.");
  return regions_.data();
}

void Peers::leave() {
  if (regions_[header_.rank]) __atomic_store_n(last_left(header_.rank), run_, __ATOMIC_SEQ_CST);
}

Int Peers::absent() const {
  for (Int rank = 0; rank < header_.ranks; ++rank) {
    if (__atomic_load_n(last_left(rank), __ATOMIC_SEQ_CST) >= run_ || path_of(peers_[rank]).empty()) return rank;
  }
  return -1;
}

void write_ticket(Model& model, Int inputs, Int* ticket) { model.peers.write_ticket(inputs, ticket); }

void meet(Model& model, Ints tickets) { model.peers.meet(tickets); }

}  // namespace paddlegen::exported
