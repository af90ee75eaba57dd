// The thread pool, and each thread's working memory.
#pragma once

#include "calls.h"

namespace paddlegen {

void set_threads(Int count);
Int threads();

// Runs task(context, 0) to task(context, count - 1) on the pool, the caller included, and returns when all are done.
// Each thread starts with an equal range of them, and then steals from the others.
void run_tasks(Int count, void (*task)(const void*, Int), const void* context);

template <class Task>
void parallel_for(Int count, const Task& task) {
  run_tasks(count, [](const void* context, Int index) { (*static_cast<const Task*>(context))(index); }, &task);
}

// Calls task(begin, end) on runs of at most `grain` items.
template <class Task>
void parallel_runs(Int items, Int grain, const Task& task) {
  parallel_for(ceil_div(items, grain), [&](Int index) { task(index * grain, least(items, (index + 1) * grain)); });
}

// Prefetches into the L2 cache. Any address is allowed.
inline __attribute__((always_inline)) void prefetch(const void* at) { __builtin_prefetch(at, 0, 2); }

// Announces memory that the next job will read in order. Each idle worker prefetches the start of its own part.
void expect(Span span);
Span expected();
// The most that an idle thread prefetches, so that it stays in its L2 cache.
constexpr Int kFetchBytes = 384 << 10;

// A spin-wait pause. Yielding gives any background process a whole time slice, so it is only for when one of our own
// threads may be waiting for this core.
void relax(bool yield);

// Kinds of scratch buffer. The kCall ones are for data that must outlive one task. The rest are filled by the calling
// thread for several parallel regions, whose tasks may use all the other kinds.
enum Scratch {
  kCallScratch, kCallIndex, kTaskScratch, kTaskIndex, kSharedScratch, kSharedIndex, kProducts, kScratchKinds
};

// This thread's buffer of that kind, aligned to a cache line. Its contents last until the next request for it.
void* scratch_bytes(Scratch kind, Int bytes);

template <class T>
T* scratch(Scratch kind, Int count) {
  return static_cast<T*>(scratch_bytes(kind, count * Int(sizeof(T))));
}

}  // namespace paddlegen
