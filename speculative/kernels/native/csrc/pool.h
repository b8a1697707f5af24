// A thread pool for jobs of a few microseconds. OpenMP is not used: Apple's compiler lacks it,
// and its barrier stalls a job until every thread has been scheduled.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace speculative {

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int self = 1; self < threads; ++self) std::thread([this, self] { Serve(self); }).detach();
  }

  // Calls task(0) ... task(items - 1). Each thread walks a contiguous share, which keeps its
  // prefetching useful, and then takes what the others have left.
  template <typename Task>
  void Run(int64_t items, const Task& task) {
    const int64_t threads = shares_.size();
    if (items == 1 || threads == 1) {
      for (int64_t item = 0; item < items; ++item) task(item);
      return;
    }
    std::lock_guard<std::mutex> one_job_at_a_time(caller_);
    task_ = &task;
    call_ = [](const void* erased, int64_t item) { (*static_cast<const Task*>(erased))(item); };
    std::fegetenv(&environment_);
    for (int64_t thread = 0; thread < threads; ++thread) {
      shares_[thread].next.store(items * thread / threads, std::memory_order_relaxed);
      shares_[thread].end = items * (thread + 1) / threads;
    }
    ++job_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Drain(0);
    ++job_;
    for (int spins = 0; helpers_ > 0; ++spins) Idle(spins);
  }

 private:
  struct alignas(128) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  // Yielding soon matters when there are fewer free cores than threads.
  static void Idle(int spins) { spins < kSpins ? Pause() : std::this_thread::yield(); }

  void Drain(int self) {
    for (size_t offset = 0; offset < shares_.size(); ++offset) {
      Share& share = shares_[(self + offset) % shares_.size()];
      for (int64_t item; (item = share.next++) < share.end;) call_(task_, item);
    }
  }

  uint64_t AwaitJobAfter(uint64_t last) {
    uint64_t job;
    const auto is_new = [&] { return (job = job_) % 2 == 1 && job != last; };
    const auto bedtime = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
    for (int spins = 0; !is_new(); ++spins) {
      Idle(spins);
      if (spins >= kSpins && std::chrono::steady_clock::now() > bedtime) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        if (!is_new()) wake_.wait(lock);
        --sleepers_;
        break;
      }
    }
    return job_;
  }

  void Serve(int self) {
    for (uint64_t job = 0;;) {
      job = AwaitJobAfter(job);
      ++helpers_;
      if (job % 2 == 1 && job_ == job) {
        // XLA flushes denormals. A result must not depend on the thread that computed it.
        std::fesetenv(&environment_);
        Drain(self);
      }
      --helpers_;
    }
  }

  static constexpr int kSpins = 512;
  std::vector<Share> shares_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  std::fenv_t environment_;
  alignas(128) std::atomic<uint64_t> job_{0};  // Odd while a job is open to helpers.
  alignas(128) std::atomic<int> helpers_{0};
  std::atomic<int> sleepers_{0};
  std::mutex caller_, sleep_;
  std::condition_variable wake_;
};

// Never destroyed: its threads outlive static destructors.
inline Pool* pool = nullptr;

}  // namespace speculative
