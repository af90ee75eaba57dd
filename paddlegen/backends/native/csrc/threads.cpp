#include "threads.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <pthread.h>
#include <sched.h>
#endif

namespace paddlegen {
namespace {

// Idle workers spin long enough to cover the Python between two decoding steps, since waking one costs about 50 us.
constexpr auto kSpinTime = std::chrono::microseconds(1500);

// After this many spins the caller yields, since the worker that it waits for has probably been descheduled.
constexpr Int kPatience = 16384;

// Returns zero where the system cannot tell, so that all threads seem to share a core.
int current_core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return 0;
#endif
}

// One thread's tasks, for work stealing. The owner takes them from the front, and idle threads steal from the back.
class alignas(64) TaskQueue {
 public:
  void deal(uint64_t begin, uint64_t end) { range_.store(begin << 32 | end, std::memory_order_release); }

  // Claims a task and returns its index, or -1 if none is left.
  Int take(bool front) {
    for (uint64_t range = range_.load(std::memory_order_relaxed);;) {
      const Int begin = range >> 32, end = range & 0xffffffff;
      if (begin == end) return -1;
      const uint64_t rest = front ? range + (1ull << 32) : range - 1;
      if (range_.compare_exchange_weak(range, rest)) return front ? begin : end - 1;
    }
  }

 private:
  std::atomic<uint64_t> range_{0};
};

// A job ends when its tasks have, not when every worker has looked at it, so a sleeping worker delays nothing.
class Pool {
 public:
  void run(Int count, void (*task)(const void*, Int), const void* context) {
    std::lock_guard<std::mutex> one_job(job_mutex_);
    resize(threads());
    task_ = task;
    context_ = context;
    callers_core_.store(current_core(), std::memory_order_relaxed);
    unfinished_.store(count, std::memory_order_relaxed);
    for (Int way = 0; way < ways_; ++way) queues_[way].deal(way * count / ways_, (way + 1) * count / ways_);
    ++jobs_;
    if (sleepers_.load() > 0) wake();
    drain(0);
    for (Int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) relax(spins > kPatience);
    if (out_of_memory_.load(std::memory_order_relaxed)) {
      out_of_memory_.store(false);
      throw std::bad_alloc();
    }
  }

  void expect(Span span) {
    expected_bytes_.store(span.bytes, std::memory_order_relaxed);
    expected_.store(span.address, std::memory_order_relaxed);
  }

  Span expected() const {
    return {expected_.load(std::memory_order_relaxed), expected_bytes_.load(std::memory_order_relaxed)};
  }

 private:
  void drain(Int way) {
    for (Int turn = 0; turn < ways_ && unfinished_.load(std::memory_order_relaxed) > 0; ++turn) {
      Int done = 0;
      // task_ and context_ are read only after claiming a task, since the job cannot end before that task does.
      for (Int index; (index = queues_[(way + turn) % ways_].take(turn == 0)) >= 0; ++done) {
        try {
          task_(context_, index);
        } catch (const std::bad_alloc&) {
          out_of_memory_.store(true);
        }
      }
      if (done) unfinished_.fetch_sub(done, std::memory_order_release);
    }
  }

  void work(Int way) {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "paddlegen");
#endif
    Int seen = 0, fetching = 0, at = 0, end = 0;
    const auto wanted = [&] { return jobs_.load() != seen || stopping_.load(); };
    while (!stopping_.load()) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (Int spins = 0; !wanted(); ++spins) {
        if (const Int expected = expected_.load(std::memory_order_relaxed); expected != fetching) {
          const Int share = expected_bytes_.load(std::memory_order_relaxed) / ways_;
          fetching = expected, at = expected + way * share, end = at + least(share, kFetchBytes);
        }
        if (at < end) {
          for (Int line = 0; line < 16; ++line, at += 64) prefetch(reinterpret_cast<const char*>(at));
          continue;
        }
        relax(spins % 64 == 63 && current_core() == callers_core_.load(std::memory_order_relaxed));
        if (spins % 64 == 63 && std::chrono::steady_clock::now() > deadline) {
          std::unique_lock<std::mutex> lock(sleep_mutex_);
          ++sleepers_;
          // A worker that wakes too late for a job still goes back to spinning, since more jobs will follow.
          if (!wanted()) alarm_.wait(lock);
          --sleepers_;
          break;
        }
      }
      seen = jobs_.load();
      drain(way);
    }
  }

  void wake() {
    std::lock_guard<std::mutex> lock(sleep_mutex_);
    alarm_.notify_all();
  }

  void resize(Int ways) {
    if (ways == ways_) return;
    stopping_.store(true);
    wake();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_.store(false);
    queues_.reset(new TaskQueue[ways]);
    ways_ = ways;
    try {
      for (Int way = 1; way < ways; ++way) workers_.emplace_back([this, way] { work(way); });
    } catch (const std::system_error&) {
      // The system allows no more threads. Those that started, and the caller, do all the tasks.
    }
  }

  alignas(64) std::atomic<Int> jobs_{0};
  void (*task_)(const void*, Int) = nullptr;
  const void* context_ = nullptr;
  std::atomic<Int> expected_{0}, expected_bytes_{0};
  std::atomic<int> callers_core_{0};
  alignas(64) std::atomic<Int> unfinished_{0};
  alignas(64) std::atomic<Int> sleepers_{0};
  std::atomic<bool> stopping_{false}, out_of_memory_{false};
  alignas(64) std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable alarm_;
  std::vector<std::thread> workers_;
  alignas(64) std::unique_ptr<TaskQueue[]> queues_;
  Int ways_ = 0;
};

std::atomic<Int> thread_count{1};

// Never destroyed: its workers may still be spinning when the process exits.
Pool* pool = [] {
#ifndef _WIN32
  // A forked child has none of the workers, and the locks may be held, so it starts afresh.
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif
  return new Pool;
}();

struct alignas(64) Line {
  char bytes[64];
};

}  // namespace

void set_threads(Int count) { thread_count.store(count); }

Int threads() { return thread_count.load(std::memory_order_relaxed); }

void run_tasks(Int count, void (*task)(const void*, Int), const void* context) {
  if (count > 1 && threads() > 1) return pool->run(count, task, context);
  for (Int index = 0; index < count; ++index) task(context, index);
}

void expect(Span span) { pool->expect(span); }

Span expected() { return pool->expected(); }

void relax(bool yield) {
  if (yield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void* scratch_bytes(Scratch kind, Int bytes) {
  thread_local struct {
    std::unique_ptr<Line[]> lines;
    Int count = 0;
  } buffers[kScratchKinds];
  auto& buffer = buffers[kind];
  const Int lines = ceil_div(bytes, sizeof(Line));
  if (lines > buffer.count) {
    buffer = {};
    buffer.lines.reset(new Line[lines + lines / 4]);
    buffer.count = lines + lines / 4;
  }
  return buffer.lines.get();
}

}  // namespace paddlegen
