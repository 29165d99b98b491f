#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "kernel_set.h"
#include "pages.h"

namespace impasto {

// Threads take tasks one at a time from a shared counter, so fast cores do more of them than slow ones, and a thread
// that is not scheduled holds nobody up. The caller is one of the threads. Each has kScratchBytes of its own.
class ThreadPool {
 public:
  explicit ThreadPool(Index threads);
  ~ThreadPool();

  Index threads() const { return threads_; }

  // Returns when tasks 0 to count - 1 are done. Allocates nothing. Callers from several threads take turns.
  void run(Index count, TaskFunction function, const void* context);

 private:
  void serve(Index thread);
  void take_tasks(Index thread);
  void stop();
  template <class Ready>
  void wait_until(std::condition_variable& signal, Ready ready);
  void notify(std::condition_variable& signal);

  const Index threads_;
  Pages scratch_;

  // The job. A thread reads it only after claiming a task, and it cannot change until that task is done.
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  Index count_ = 0;

  std::atomic<Index> unclaimed_{0}, unfinished_{0};
  std::atomic<bool> stopping_{false};
  std::mutex turn_, sleep_;
  std::condition_variable posted_, finished_;
  std::vector<std::thread> workers_;
};

}  // namespace impasto
