// Sums and gathers between the ranks of one host, through shared memory.
//
// Each rank has a region: a header and two buffers. In step n it copies a piece to buffer n % 2, publishes n, waits
// until every peer has, and reads their buffers. So no rank is ever more than one step ahead of another, and a buffer
// is written again only after all have read it.
#include <atomic>
#include <chrono>
#include <climits>
#include <cstring>
#include <thread>

#include "threads.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace paddlegen {
namespace {

using Clock = std::chrono::steady_clock;

// After this long a wait returns to Python, which checks that the peers are alive.
constexpr auto kPatience = std::chrono::milliseconds(50);
constexpr Int kTaskFloats = 1 << 13;

struct Header {
  alignas(64) std::atomic<uint64_t> published;
  std::atomic<uint32_t> signal;  // changes with `published`, since a futex has only 32 bits
  alignas(64) std::atomic<uint32_t> sleepers;
  // Only the owner uses these: its last finished step, and the finished pieces of a call that has stalled.
  alignas(64) uint64_t step;
  Int pieces;
};
static_assert(std::atomic<uint64_t>::is_always_lock_free, "processes share these");

// Returns once the signal differs from `seen`, or sooner.
void sleep_on([[maybe_unused]] Header& header, [[maybe_unused]] uint32_t seen, [[maybe_unused]] Clock::duration most) {
#ifdef __linux__
  const timespec timeout{0, long(std::chrono::nanoseconds(most).count())};
  syscall(SYS_futex, &header.signal, FUTEX_WAIT, seen, &timeout, nullptr, 0);
#else
  std::this_thread::yield();
#endif
}

void publish(Header& header, uint64_t step) {
  header.published.store(step);
  ++header.signal;
#ifdef __linux__
  if (header.sleepers.load() > 0) syscall(SYS_futex, &header.signal, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
}

void wait_for(Header& peer, uint64_t step, Clock::duration spin) {
  const auto arrived = [&] { return peer.published.load() - step <= 1; };
  if (arrived()) return;
  const Span next = expected();
  const Clock::time_point start = Clock::now();
  for (Int fetched = 0; !arrived();) {
    const Clock::duration waited = Clock::now() - start;
    if (waited >= kPatience) throw Stalled{};
    if (waited >= spin) {
      ++peer.sleepers;
      const uint32_t seen = peer.signal.load();
      if (!arrived()) sleep_on(peer, seen, kPatience - waited);
      --peer.sleepers;
    } else if (fetched < least(next.bytes, kFetchBytes)) {
      for (Int line = 0; line < 8; ++line, fetched += 64) prefetch(reinterpret_cast<char*>(next.address + fetched));
    } else {
      relax(false);
    }
  }
}

// A call, cut into pieces that fit a buffer. A sum counts as one long row.
class Exchange {
 public:
  explicit Exchange(const ExchangeCall& call) : call_(call), rows_(call.widths ? call.rows * call.runs : 1) {
    for (Int rank = 0; rank < call.ranks; ++rank) widest_ = most(widest_, width(rank)), joined_ += width(rank);
    buffer_floats_ = (call.region_bytes - Int(sizeof(Header))) / 2 / 64 * kLanes;
    piece_width_ = least(widest_, buffer_floats_), piece_rows_ = buffer_floats_ / piece_width_;
  }

  void run() const {
    Header& own = header(call_.rank);
    const Int across = ceil_div(widest_, piece_width_);
    for (; own.pieces < ceil_div(rows_, piece_rows_) * across; ++own.pieces, ++own.step) {
      const Piece piece{own.step + 1, own.pieces / across * piece_rows_, own.pieces % across * piece_width_};
      if (own.published.load() != piece.step) {
        for_each_run(piece, [&](Int row, Int column, Int count) {
          const Int rank = call_.rank;
          copy(in_buffer(rank, piece, row, column), part(rank, piece, row, column), rank, column, count);
        });
        publish(own, piece.step);
      }
      for (Int rank = 0; rank < call_.ranks; ++rank) {
        wait_for(header(rank), piece.step, std::chrono::microseconds(call_.spin_microseconds));
      }
      for_each_run(piece, [&](Int row, Int column, Int count) {
        if (call_.widths) join(piece, row, column, count);
        else sum(piece, column, count);
      });
    }
    own.pieces = 0;
  }

 private:
  struct Piece {
    uint64_t step;
    Int row, column;
  };

  Header& header(Int rank) const { return *reinterpret_cast<Header*>(call_.regions[rank]); }
  Int width(Int rank) const { return call_.widths ? call_.widths[rank] : call_.rows * call_.runs; }

  float* in_buffer(Int rank, Piece piece, Int row, Int column) const {
    float* buffer = reinterpret_cast<float*>(&header(rank) + 1) + piece.step % 2 * buffer_floats_;
    return buffer + (row - piece.row) * piece_width_ + (column - piece.column);
  }

  const float* part(Int rank, Piece piece, Int row, Int column) const {
    return rank == call_.rank ? call_.x + row * width(rank) + column : in_buffer(rank, piece, row, column);
  }

  // Copies those of `count` columns that this rank has.
  void copy(float* to, const float* from, Int rank, Int column, Int count) const {
    if (column < width(rank)) std::memcpy(to, from, least(count, width(rank) - column) * sizeof(float));
  }

  // Calls task(row, column, count) for runs of columns that cover a piece.
  template <class Task>
  void for_each_run(Piece piece, const Task& task) const {
    const Int columns = least(piece_width_, widest_ - piece.column), across = ceil_div(columns, kTaskFloats);
    const Int runs = least(piece_rows_, rows_ - piece.row) * across;
    parallel_runs(runs, ceil_div(2 * kTaskFloats, least(columns, kTaskFloats)), [&](Int begin, Int end) {
      for (Int run = begin; run < end; ++run) {
        const Int at = run % across * kTaskFloats;
        task(piece.row + run / across, piece.column + at, least(kTaskFloats, columns - at));
      }
    });
  }

  void join(Piece piece, Int row, Int column, Int count) const {
    float* out = call_.out + row * joined_ + column;
    for (Int rank = 0; rank < call_.ranks; out += width(rank++)) {
      copy(out, part(rank, piece, row, column), rank, column, count);
    }
  }

  // In the order of the ranks, so that all of them get the same bits.
  void sum(Piece piece, Int column, Int count) const {
    float* out = call_.out + column;
    const float* so_far = part(0, piece, 0, column);
    if (call_.ranks == 1) copy(out, so_far, 0, column, count);
    for (Int rank = 1; rank < call_.ranks; ++rank, so_far = out) {
      const float* term = part(rank, piece, 0, column);
      for (Int at = 0; at < count; ++at) out[at] = so_far[at] + term[at];
    }
  }

  const ExchangeCall& call_;
  Int rows_, widest_ = 0, joined_ = 0, buffer_floats_, piece_width_, piece_rows_;
};

}  // namespace

void exchange(const ExchangeCall& call) { Exchange(call).run(); }

void restart(const RestartCall& call) {
  Header& own = *reinterpret_cast<Header*>(call.region);
  own.step = uint64_t(call.number) << 32, own.pieces = 0;
  own.published.store(own.step);
}

}  // namespace paddlegen
