// The thread pool behind parallel_for(), with guided scheduling.
#include "kernels/runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "kernels/runtime/mapped_library.h"

namespace opkiln {
namespace {

class Job {
 public:
  Job(uint32_t threads, uint32_t count, const RangeFunction& function)
      : threads_(threads), count_(count), function_(function) {}

  // Threads take long ranges first, for the prefetchers, and short ones last, so that all finish
  // together even if one starts late or shares its core.
  void work() {
    uint32_t begin = next_.load();
    while (begin < count_) {
      const uint32_t end = begin + std::max(1u, (count_ - begin) / (4 * threads_));
      if (!next_.compare_exchange_weak(begin, end)) continue;
      function_(begin, end);
      begin = next_.load();
    }
  }

 private:
  const uint32_t threads_, count_;
  const RangeFunction& function_;
  std::atomic<uint32_t> next_ = 0;
};

// Under OMP_PROC_BIND and its kin, OpenMP ties the main thread to one core, and every thread that
// it starts would inherit that core. Ours get all the cores that OpenMP was given.
void spread_over_openmp_places(std::thread& thread) {
  for (const char* name : {"libgomp", "libiomp", "libomp"}) {
    const MappedLibrary openmp(name);
    Entry<> count_places{"omp_get_num_places"}, binding{"omp_get_proc_bind"};
    Entry<int> count_cores{"omp_get_place_num_procs"};
    if (!openmp.found() || openmp.resolve(count_places, binding, count_cores).failed()) continue;
    const auto list_cores =
        reinterpret_cast<void (*)(int, int*)>(openmp.symbol("omp_get_place_proc_ids"));
    if (list_cores == nullptr || binding.function() == 0) continue;

    cpu_set_t allowed{};
    for (int place = 0; place < count_places.function(); ++place) {
      std::vector<int> cores(count_cores.function(place));
      list_cores(place, cores.data());
      for (const int core : cores) CPU_SET(core, &allowed);
    }
    pthread_setaffinity_np(thread.native_handle(), sizeof(allowed), &allowed);
    return;
  }
}

class Pool {
 public:
  void run(uint32_t helpers, Job& job) {
    const std::lock_guard turn(turn_);
    grow_to(helpers);
    {
      const std::lock_guard lock(mutex_);
      job_ = &job;
      vacancies_ = helpers;
    }
    for (uint32_t i = 0; i < helpers; ++i) offered_.notify_one();
    job.work();

    // The caller waits only for the threads that did join the job.
    std::unique_lock lock(mutex_);
    vacancies_ = 0;
    finished_.wait(lock, [&] { return working_ == 0; });
  }

 private:
  void grow_to(uint32_t size) {
    try {
      for (; size_ < size; ++size_) {
        std::thread thread([this] { serve(); });
        pthread_setname_np(thread.native_handle(), "opkiln");
        spread_over_openmp_places(thread);
        thread.detach();
      }
    } catch (const std::system_error&) {
      // A container may limit threads. Fewer give the same result.
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      offered_.wait(lock, [&] { return vacancies_ > 0; });
      --vacancies_;
      ++working_;
      Job& job = *job_;
      lock.unlock();
      job.work();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::mutex turn_;
  uint32_t size_ = 0;

  std::mutex mutex_;  // It guards all the members below.
  std::condition_variable offered_, finished_;
  Job* job_ = nullptr;
  uint32_t vacancies_ = 0, working_ = 0;
};

// The pool is never destroyed, as its threads outlive main(). A forked child has none of those
// threads, and may have inherited a held lock, so it starts a new pool.
Pool* pool = [] {
  pthread_atfork(/*prepare=*/nullptr, /*parent=*/nullptr, /*child=*/[] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void parallel_for(uint32_t threads, uint32_t count, const RangeFunction& function) {
  threads = std::min(threads, count);
  if (threads <= 1) return function(0, count);
  Job job(threads, count, function);
  pool->run(threads - 1, job);
}

}  // namespace opkiln
