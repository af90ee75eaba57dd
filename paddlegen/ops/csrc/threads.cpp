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
#endif

namespace paddlegen {
namespace {

// Long enough to bridge the Python between two decoding steps; waking a sleeper costs about 50 us.
constexpr auto kSpinTime = std::chrono::microseconds(1500);

void relax(Int spins) {
  // Yielding now and then lets a thread with real work have a core that we share with it.
  if (spins % 256 == 255) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A job ends when its tasks have, not when every worker has looked at it, so a sleeping worker delays nothing.
class Pool {
 public:
  void run(Int count, void (*task)(const void*, Int), const void* context) {
    std::lock_guard<std::mutex> one_job(job_mutex_);
    resize(threads() - 1);
    task_ = task;
    context_ = context;
    count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count);
    if (sleepers_.load() > 0) wake();
    drain();
    for (Int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) relax(spins);
    if (out_of_memory_.load(std::memory_order_relaxed)) {
      out_of_memory_.store(false);
      throw std::bad_alloc();
    }
  }

 private:
  void drain() {
    // The job's fields are read only after a claim, which keeps the job alive.
    for (Int left; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0;) {
      try {
        task_(context_, count_ - left);
      } catch (const std::bad_alloc&) {
        out_of_memory_.store(true);
      }
      unfinished_.fetch_sub(1, std::memory_order_release);
    }
  }

  bool wanted() const { return unclaimed_.load() > 0 || stopping_.load(); }

  void work() {
    while (!stopping_.load()) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (Int spins = 0; !wanted(); ++spins) {
        relax(spins);
        if (spins % 64 == 63 && std::chrono::steady_clock::now() > deadline) {
          std::unique_lock<std::mutex> lock(sleep_mutex_);
          ++sleepers_;
          // Woken too late for its job, a worker still spins again: more jobs are about to follow.
          if (!wanted()) alarm_.wait(lock);
          --sleepers_;
          break;
        }
      }
      drain();
    }
  }

  void wake() {
    std::lock_guard<std::mutex> lock(sleep_mutex_);
    alarm_.notify_all();
  }

  void resize(Int workers) {
    if (workers == size_) return;
    stopping_.store(true);
    wake();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_.store(false);
    size_ = workers;
    try {
      while (Int(workers_.size()) < workers) workers_.emplace_back([this] { work(); });
    } catch (const std::system_error&) {
      // The system allows no more threads. Those that started, and the caller, do all the tasks.
    }
  }

  alignas(64) std::atomic<Int> unclaimed_{0};
  void (*task_)(const void*, Int) = nullptr;
  const void* context_ = nullptr;
  Int count_ = 0;
  alignas(64) std::atomic<Int> unfinished_{0};
  alignas(64) std::atomic<Int> sleepers_{0};
  std::atomic<bool> stopping_{false}, out_of_memory_{false};
  alignas(64) std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable alarm_;
  std::vector<std::thread> workers_;
  Int size_ = 0;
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
