// A thread's own helpers. They take no lock, so that all can start at the same moment.
#include "kernels/runtime/team.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

namespace opkiln {
namespace {

// Waking an idle core can take a tenth of a millisecond, and calls come in quick succession. So a
// thread spins for about as long as Python takes between two calls, and only then sleeps.
constexpr std::chrono::microseconds kPatience{200};

void wait_while(const std::atomic<int32_t>& word, int32_t value) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (word == value && std::chrono::steady_clock::now() < deadline) _mm_pause();
  while (word == value) syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr);
}

void wake(const std::atomic<int32_t>& word, int32_t sleepers) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, sleepers);
}

class Team {
 public:
  ~Team() {
    vacancies_ = kDisbanded;
    wake(vacancies_, INT32_MAX);
    for (std::thread& helper : helpers_) helper.join();
  }

  void run(uint32_t helpers, const TeamWork& work) {
    follow_caller();
    grow_to(helpers);
    work_ = &work;
    vacancies_ = helpers;
    wake(vacancies_, helpers);
    work(/*is_caller=*/true);
    vacancies_ = 0;
    while (const int32_t working = working_) wait_while(working_, working);
  }

 private:
  static constexpr int32_t kDisbanded = -1;

  // A new thread inherits its creator's cores, so only the present helpers need to be moved.
  void follow_caller() {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof(cores), &cores) != 0 || CPU_EQUAL(&cores, &cores_)) return;
    cores_ = cores;
    for (std::thread& helper : helpers_) {
      pthread_setaffinity_np(helper.native_handle(), sizeof(cores), &cores);
    }
  }

  void grow_to(uint32_t size) {
    try {
      while (helpers_.size() < size) {
        std::thread& helper = helpers_.emplace_back([this] { serve(); });
        pthread_setname_np(helper.native_handle(), "opkiln team");
      }
    } catch (const std::system_error&) {
      // A container may limit threads. Fewer give the same result.
    }
  }

  // A helper counts itself as working before it takes a vacancy, so that the caller, who withdraws
  // the vacancies first, cannot miss it.
  void serve() {
    for (wait_while(vacancies_, 0); vacancies_ != kDisbanded; wait_while(vacancies_, 0)) {
      ++working_;
      if (take_vacancy()) (*work_)(/*is_caller=*/false);
      if (--working_ == 0) wake(working_, 1);
    }
  }

  bool take_vacancy() {
    for (int32_t left = vacancies_; left > 0;) {
      if (vacancies_.compare_exchange_weak(left, left - 1)) return true;
    }
    return false;
  }

  std::vector<std::thread> helpers_;
  cpu_set_t cores_{};
  const TeamWork* work_ = nullptr;
  std::atomic<int32_t> vacancies_ = 0, working_ = 0;
};

thread_local std::unique_ptr<Team> idle_team;

// A forked child has none of the helpers, and would wait for ever to join them.
[[maybe_unused]] const int forgets_team_in_child =
    pthread_atfork(/*prepare=*/nullptr, /*parent=*/nullptr,
                   /*child=*/[] { static_cast<void>(idle_team.release()); });

}  // namespace

void run_on_team(uint32_t threads, const TeamWork& work) {
  if (threads <= 1) return work(/*is_caller=*/true);
  // If `work` calls this again, it finds no idle team and makes another.
  std::unique_ptr<Team> team = idle_team ? std::move(idle_team) : std::make_unique<Team>();
  team->run(threads - 1, work);
  idle_team = std::move(team);
}

}  // namespace opkiln
