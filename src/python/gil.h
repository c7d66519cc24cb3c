#pragma once

// Letting go of the interpreter's lock, and of Python's objects.
//
// One order keeps this free of deadlock: a thread may take the GIL while it holds an object's
// mutex, and never waits for such a mutex while it holds the GIL.

#include <Python.h>

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "core/fork.h"

namespace flexattn::python {

// Other Python threads run during its life. Unlike nanobind's guard, it does not end the process
// if a daemon thread comes back while the interpreter is shutting down.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

// os.fork waits until this is gone, so that its child finds no object half changed. They may nest.
class ObjectUse {
 public:
  ObjectUse();
  ObjectUse(const ObjectUse&) = delete;
  ObjectUse& operator=(const ObjectUse&) = delete;
  ~ObjectUse();
};

// For os.register_at_fork. A handler of pthread_atfork would wait with the GIL held.
void before_fork();
void after_fork();

// An object whose non-const calls need it to themselves. The functions run without the GIL, so
// they must not touch Python's objects, and must return copies.
template <class T>
class Shared {
 public:
  Shared() = default;
  explicit Shared(T value) : value_(std::move(value)) {}

  template <class Function>
  auto read(const Function& function) const {
    const WithoutGil released;
    return read_released(function);
  }
  template <class Function>
  auto write(const Function& function) {
    const WithoutGil released;
    return write_released(function);
  }

  // The same for a caller that has released the GIL.
  template <class Function>
  auto read_released(const Function& function) const {
    const ObjectUse use;
    const std::shared_lock lock(mutex_);
    return function(value_);
  }
  template <class Function>
  auto write_released(const Function& function) {
    const ObjectUse use;
    const std::lock_guard lock(mutex_);
    return function(value_);
  }

 private:
  T value_;
  mutable SharedMutex mutex_;
};

// An owner whose last copy calls `release(object)` with the GIL, on whichever thread drops it.
std::shared_ptr<const void> owner_of(void* object, void (*release)(void*));

// Called as the interpreter exits. From then on owners leave their objects to the system.
void stop_releasing();

}  // namespace flexattn::python
