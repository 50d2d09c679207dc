// A thread pool for jobs of tens of microseconds.
//
// Each thread works through its own share of a job's tasks, so that it reads memory in one stream,
// and then helps with the others'. A job never waits for a thread that has not joined it, so a
// core that is busy with another process costs its share of the speed and no more.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace eagle {

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int thread = 1; thread < threads; thread++)
      std::thread([this, thread] { serve(thread); }).detach();
  }

  int64_t threads() const { return shares_.size(); }

  // The first task after those that begin with the same thread as this one.
  int64_t end_of_share(int64_t task, int64_t count) const {
    const int64_t thread = ((task + 1) * threads() - 1) / count;
    return count * (thread + 1) / threads();
  }

  // Calls `task(i)` once for each i below `count`.
  template <class Task>
  void run(int64_t count, const Task& task) {
    std::unique_lock<std::mutex> only_job(job_mutex_, std::try_to_lock);
    const int64_t threads = shares_.size();
    if (count < 2 || threads < 2 || !only_job) {
      for (int64_t i = 0; i < count; i++) task(i);
      return;
    }
    task_ = &task;
    call_ = [](const void* erased, int64_t i) { (*static_cast<const Task*>(erased))(i); };
    for (int64_t thread = 0; thread < threads; thread++) {
      shares_[thread].next.store(count * thread / threads, std::memory_order_relaxed);
      shares_[thread].end = count * (thread + 1) / threads;
    }
    open_job_ = ++jobs_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      wake_.notify_all();
    }
    work(0);
    open_job_ = 0;
    for (int spins = 0; joined_ > 0; spins++) relax(spins);
  }

 private:
  // Long enough to bridge the Python between two passes, short enough to free the core for the
  // router between two bursts of steps.
  static constexpr std::chrono::microseconds kSpinTime{1000};

  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  static void relax(int spins) {
    if (spins % 256 == 255) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void work(size_t thread) {
    for (size_t offset = 0; offset < shares_.size(); offset++) {
      Share& share = shares_[(thread + offset) % shares_.size()];
      for (int64_t i; (i = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;)
        call_(task_, i);
    }
  }

  uint64_t await_job_after(uint64_t finished) {
    uint64_t job;
    const auto arrived = [&] { return (job = open_job_) > finished; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 0; spins % 64 || std::chrono::steady_clock::now() < deadline; spins++) {
      if (arrived()) return job;
      relax(spins);
    }
    std::unique_lock<std::mutex> lock(sleep_mutex_);
    sleepers_++;
    // Any wake-up means that jobs are flowing again, even if this one is already over.
    if (!arrived()) wake_.wait(lock);
    sleepers_--;
    return open_job_;
  }

  void serve(size_t thread) {
    for (uint64_t finished = 0;;) {
      const uint64_t job = await_job_after(finished);
      if (job <= finished) continue;
      joined_++;
      if (open_job_ == job) work(thread);  // else it ended before this thread was counted in
      joined_--;
      finished = job;
    }
  }

  std::vector<Share> shares_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  uint64_t jobs_ = 0;
  std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable wake_;
  alignas(64) std::atomic<uint64_t> open_job_{0};
  alignas(64) std::atomic<int> joined_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace eagle
