#include "thread_pool.h"

#include <chrono>

namespace impasto {
namespace {

// Long enough to bridge the gap between two ops, short enough to cost nothing between two steps.
constexpr std::chrono::microseconds kSpin{500};

}  // namespace

ThreadPool::ThreadPool(Index threads) : threads_(threads), scratch_(std::size_t(threads * kScratchBytes)) {
  try {
    for (Index thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  notify(posted_);
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(Index count, TaskFunction function, const void* context) {
  const std::lock_guard<std::mutex> turn(turn_);
  function_ = function;
  context_ = context;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  if (count > 1) notify(posted_);
  take_tasks(0);
  wait_until(finished_, [this] { return unfinished_ == 0; });
}

void ThreadPool::serve(Index thread) {
  while (!stopping_) {
    take_tasks(thread);
    wait_until(posted_, [this] { return unclaimed_ > 0 || stopping_; });
  }
}

void ThreadPool::take_tasks(Index thread) {
  float* scratch = reinterpret_cast<float*>(scratch_.data() + thread * kScratchBytes);
  for (Index left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    function_(context_, count_ - left, scratch);
    if (--unfinished_ == 0 && thread != 0) notify(finished_);
    left = unclaimed_;
  }
}

template <class Ready>
void ThreadPool::wait_until(std::condition_variable& signal, Ready ready) {
  const auto give_up = std::chrono::steady_clock::now() + kSpin;
  while (!ready()) {
    if (std::chrono::steady_clock::now() > give_up) {
      std::unique_lock<std::mutex> lock(sleep_);
      signal.wait(lock, ready);
      return;
    }
    std::this_thread::yield();
  }
}

void ThreadPool::notify(std::condition_variable& signal) {
  const std::lock_guard<std::mutex> lock(sleep_);  // or a thread between its check and its sleep would miss the signal
  signal.notify_all();
}

void run_tasks(ThreadPool& pool, Index count, TaskFunction function, const void* context) {
  pool.run(count, function, context);
}

Index thread_count(const ThreadPool& pool) { return pool.threads(); }

}  // namespace impasto
