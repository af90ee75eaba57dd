// Drives the thread pool and the ranks' exchange for `python -m tools.sanitize`, since Python and Paddle do not run
// under ThreadSanitizer.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <thread>
#include <vector>

#include "threads.h"

using namespace paddlegen;

void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", fault);
  std::exit(1);
}

void call_often(Int caller) {
  for (Int round = 0; round < 2000; ++round) {
    const Int count = 1 + (round * 7 + caller) % 40;
    Int* given = scratch<Int>(kCallScratch, count);
    for (Int index = 0; index < count; ++index) given[index] = round + index;
    std::vector<Int> results(count);
    parallel_for(count, [&](Int index) { results[index] += *scratch<Int>(kTaskScratch, 1 + index) = given[index]; });
    for (Int index = 0; index < count; ++index) require(results[index] == round + index, "A task did not run once.");
    expect({reinterpret_cast<Int>(results.data()), count * 1000});

    if (round % 100 != 0) continue;
    bool raised = false;
    try {
      parallel_for(8, [](Int index) {
        if (index == 6) throw std::bad_alloc();
      });
    } catch (const std::bad_alloc&) {
      raised = true;
    }
    require(raised, "A task's failure was lost.");
    set_threads(1 + (round / 100 + caller) % 5);
    // Long enough for the workers to fall asleep.
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

constexpr Int kRanks = 3;
alignas(64) char regions[kRanks][1 << 17];

// A thread stands for each rank.
void exchange_often(Int rank) {
  char* const all[] = {regions[0], regions[1], regions[2]};
  for (Int round = 0; round < 300; ++round) {
    const Int count = 1 + round * round % 40000;
    const std::vector<float> x(count, rank + round);
    std::vector<float> out(count);
    if (round % 100 == rank) std::this_thread::sleep_for(std::chrono::milliseconds(60));
    for (bool done = false; !done;) {
      try {
        exchange({all, sizeof regions[0], kRanks, rank, round % 2 * 50, nullptr, x.data(), 1, count, out.data()});
        done = true;
      } catch (const Stalled&) {
      }
    }
    require(out == std::vector<float>(count, 3 + 3 * round), "A sum is wrong.");
  }
}

int main() {
  std::vector<std::thread> callers;
  for (Int caller = 0; caller < 3; ++caller) callers.emplace_back(call_often, caller);
  for (auto& caller : callers) caller.join();
  call_often(0);
  std::vector<std::thread> ranks;
  for (Int rank = 0; rank < kRanks; ++rank) ranks.emplace_back(exchange_often, rank);
  for (auto& rank : ranks) rank.join();
}
