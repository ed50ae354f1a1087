// The coroutine in which an algorithm is written. It never blocks: where it needs a peer, it awaits
// a Wait, and whichever thread makes progress resumes it.
//
// A task starts when it is called, and until it first suspends is an ordinary function. Destroying
// a suspended one unwinds it, and all that it awaits. Arguments that are references must outlive
// it.
#pragma once

#include <coroutine>
#include <cstddef>
#include <exception>
#include <utility>

namespace xla_coll::comm {

// Each thread keeps a few frames of each size, so that a steady series of calls allocates nothing.
void* TakeFrame(size_t bytes);
void ReturnFrame(void* frame, size_t bytes) noexcept;

// The language fixes the names of these members.
// NOLINTBEGIN(readability-identifier-naming, readability-convert-member-functions-to-static)
template <typename Result>
struct TaskResult {
  void return_value(Result result) { value = result; }
  Result Get() const { return value; }
  Result value{};
};

template <>
struct TaskResult<void> {
  void return_void() {}
  void Get() const {}
};

template <typename Result = void>
class [[nodiscard]] Task {
 public:
  struct promise_type : TaskResult<Result> {
    struct ResumeCaller : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().caller;
      }
    };

    // NOLINTNEXTLINE(misc-new-delete-overloads): the pool needs the size
    static void* operator new(size_t bytes) { return TakeFrame(bytes); }
    static void operator delete(void* frame, size_t bytes) noexcept { ReturnFrame(frame, bytes); }

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_never initial_suspend() noexcept { return {}; }
    ResumeCaller final_suspend() noexcept { return {}; }
    void unhandled_exception() { error = std::current_exception(); }

    std::coroutine_handle<> caller = std::noop_coroutine();
    std::exception_ptr error;
  };

  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  explicit operator bool() const { return static_cast<bool>(handle_); }
  bool done() const { return handle_.done(); }
  // Of a task that is done. Throws what it threw.
  Result Get() const {
    if (handle_.promise().error) std::rethrow_exception(handle_.promise().error);
    return handle_.promise().Get();
  }

  bool await_ready() const { return done(); }
  void await_suspend(std::coroutine_handle<> caller) const { handle_.promise().caller = caller; }
  Result await_resume() const { return Get(); }

 private:
  using Handle = std::coroutine_handle<promise_type>;
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};
// NOLINTEND(readability-identifier-naming, readability-convert-member-functions-to-static)

}  // namespace xla_coll::comm
