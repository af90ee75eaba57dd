// What an export uses of the machine on which it runs: its instruction set, its cores and its huge pages.
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <set>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

#include "../instruction_sets.h"
#include "../threads.h"
#include "model.h"

namespace paddlegen::exported {
namespace {

constexpr Int kMostThreads = 1024, kHugePage = 2 << 20;
std::atomic<const Kernels*> chosen{nullptr};

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// As default_threads in runtime.py, but of the control groups it reads only a container's own.
Int default_threads() {
  if (const std::string given = variable("PADDLEGEN_NUM_THREADS"); !given.empty()) {
    const bool digits = given.find_first_not_of("0123456789 ") == given.npos;
    const Int count = digits ? std::strtol(given.c_str(), nullptr, 10) : 0;
    if (count >= 1 && count <= kMostThreads) return count;
    refuse("PADDLEGEN_NUM_THREADS must be a whole number from 1 to ", kMostThreads, ", not '", given, "'.");
  }
  const Int ranks = most(1, std::strtol(variable("PADDLE_LOCAL_SIZE").c_str(), nullptr, 10));
  return most(1, least(kMostThreads, usable_cores() / ranks));
}

}  // namespace

void use_settings(const char* instruction_set, Int count) {
  const std::string name = instruction_set;
  std::string known;
  for (const InstructionSet& set : usable_instruction_sets()) {
    if (name.empty() || name == set.name) return set_threads(count), chosen.store(set.kernels);
    known += (known.empty() ? "" : ", ") + std::string(set.name);
  }
  refuse("This processor runs the instruction sets ", known, ", not '", name, "'.");
}

Int usable_cores() {
  Int cores = std::thread::hardware_concurrency();
#ifdef __linux__
  if (cpu_set_t usable; !sched_getaffinity(0, sizeof usable, &usable)) {
    std::set<std::string> physical;
    for (Int index = 0; index < CPU_SETSIZE; ++index) {
      if (!CPU_ISSET(index, &usable)) continue;
      std::string siblings = text(index);
      std::ifstream("/sys/devices/system/cpu/cpu" + text(index) + "/topology/thread_siblings_list") >> siblings;
      physical.insert(siblings);
    }
    cores = most(physical.size(), least(CPU_COUNT(&usable), 2));
  }
  Int quota = 0, period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) cores = least(cores, quota / period);
#endif
  return cores;
}

const Kernels& kernels() {
  if (!chosen.load()) use_settings(variable("PADDLEGEN_INSTRUCTION_SET").c_str(), default_threads());
  return *chosen.load();
}

void prefer_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] Int bytes, [[maybe_unused]] bool filled) {
#ifdef __linux__
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1. An older one gets there in the background.
  const Int start = round_up(reinterpret_cast<Int>(data), kHugePage);
  const Int size = (reinterpret_cast<Int>(data) + bytes - start) / kHugePage * kHugePage;
  if (size <= 0) return;
  madvise(reinterpret_cast<void*>(start), size, MADV_HUGEPAGE);
  if (filled) madvise(reinterpret_cast<void*>(start), size, kCollapse);
#endif
}

}  // namespace paddlegen::exported
