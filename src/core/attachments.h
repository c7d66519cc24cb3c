#pragma once

// Lets a backend keep its own form of a shared, immutable object for as long as the object lives.

#include <map>
#include <memory>
#include <mutex>
#include <utility>

namespace flexattn {

// Rides in the control block of a shared pointer, as its deleter.
class Attachments {
 public:
  template <class T>
  void operator()(const T* object) {
    state_.reset();
    delete object;
  }

  template <class Make>
  std::shared_ptr<const void> get(int key, const Make& make) {
    const std::scoped_lock lock(state_->mutex);
    std::shared_ptr<const void>& held = state_->held[key];
    if (held == nullptr) {
      held = make();
    }
    return held;
  }

 private:
  struct State {
    std::mutex mutex;
    std::map<int, std::shared_ptr<const void>> held;
  };

  std::unique_ptr<State> state_ = std::make_unique<State>();
};

// As std::make_shared.
template <class T, class... Arguments>
std::shared_ptr<T> make_attachable(Arguments&&... arguments) {
  Attachments attachments;
  return {new T(std::forward<Arguments>(arguments)...), std::move(attachments)};
}

// What `make` returned when it was first called for this object and key. An object that is not from
// make_attachable keeps nothing.
template <class Attachment, class T, class Make>
std::shared_ptr<const Attachment> attached(const std::shared_ptr<T>& object, int key,
                                           const Make& make) {
  auto* attachments = std::get_deleter<Attachments>(object);
  if (attachments == nullptr) {
    return make();
  }
  return std::static_pointer_cast<const Attachment>(attachments->get(key, make));
}

}  // namespace flexattn
