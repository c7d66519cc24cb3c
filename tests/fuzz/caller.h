#pragma once

// A caller of the C API that an input steers. Its arguments are right, but for a few "twists" that
// the input places among them. Even then, each buffer is as large as its descriptor says, unless
// that is past a limit of the API, and no larger, so that ASan sees any access outside it.

#include <cstddef>
#include <cstring>
#include <deque>
#include <memory>
#include <type_traits>

#include "flexattn/c_api.h"
#include "fuzz/target.h"
#include "support/random.h"

// Calls a function whose last parameter is the error, and says whether it worked.
#define FLEXATTN_CALL(caller, name, ...) (caller).call(#name, flexattn_##name, __VA_ARGS__)
// The same for one whose last but one takes a new handle, which then replaces `handle`.
#define FLEXATTN_MAKE(caller, handle, name, ...) \
  (caller).make(handle, #name, flexattn_##name __VA_OPT__(, ) __VA_ARGS__)

namespace flexattn::fuzz {

using Numbers = std::vector<std::int64_t>;

template <class T, void (*kFree)(T*)>
struct Freeing {
  void operator()(T* handle) const { kFree(handle); }
};
template <class T, void (*kFree)(T*)>
using Handle = std::unique_ptr<T, Freeing<T, kFree>>;

// What a call may do to a buffer.
enum class Use {
  input,    // Nothing.
  output,   // Write it, unless it fails.
  scratch,  // Anything.
};

class Caller : public Choices {
 public:
  explicit Caller(std::string_view input);
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  // Checks that every owner has been released, so it must outlive the handles.
  ~Caller();

  // Buffers of earlier steps stay alive, but calls no longer check them.
  void begin_step();
  // Whether the argument that is being made is to be wrong.
  bool twist();
  // Whether any has been since the input's start.
  bool twisted() const { return twisted_; }

  // Each gives `right` or, at a twist, something else. A number may be any. A size is small or past
  // what a call accepts, since a large one that is accepted would only be slow. A count of an
  // array's elements is not too high, unless it is past the limit.
  std::int64_t number(std::int64_t right);
  std::int32_t int32(std::int64_t right) { return static_cast<std::int32_t>(number(right)); }
  std::uint32_t uint32(std::int64_t right) { return static_cast<std::uint32_t>(number(right)); }
  std::uint64_t uint64(std::int64_t right) { return static_cast<std::uint64_t>(number(right)); }
  std::int64_t size(std::int64_t right);
  std::int64_t length_of(std::size_t right);
  double real(double right);
  const char* text(const char* right);

  std::uint32_t float_dtype();
  // Seeded values, in a layout that the input picks.
  flexattn_tensor tensor(std::uint32_t dtype, Numbers sizes, Use use = Use::input);
  // One-dimensional by default.
  flexattn_tensor integers(Numbers values, Numbers sizes = {});
  // Notes a tensor that the library described.
  void pass_on() { has_strides_ = true; }
  // Sets the two fields that describe a workspace or other memory.
  void memory(std::uint64_t needed, void*& data, std::uint64_t& bytes);
  const flexattn_execution* execution(std::uint32_t backend = 0);

  template <class T>
  const T* array(const std::vector<T>& items) {
    const auto* first = static_cast<const void*>(items.data());
    return static_cast<T*>(copy(first, items.size() * sizeof(T), Use::input));
  }
  template <class T>
  const T* pointer(const T& value) {
    return static_cast<T*>(copy(&value, sizeof(T), Use::input));
  }
  // A struct that starts with `struct_size`. At a twist it is that of another release.
  template <class T>
  T* tagged(const T& value, Use use = Use::input) {
    return static_cast<T*>(copy_tagged(&value, sizeof(T), 1, use));
  }
  template <class T>
  const T* tagged_array(const std::vector<T>& items) {
    return static_cast<T*>(copy_tagged(items.data(), sizeof(T), items.size(), Use::input));
  }
  // What a call wrote to a tagged struct. The fields that it lacks are zero.
  template <class T>
  static T untagged(const T* given) {
    T value{};
    std::uint64_t bytes = 0;
    std::memcpy(&bytes, given, sizeof(bytes));
    std::memcpy(&value, given, bytes < sizeof(T) ? bytes : sizeof(T));
    return value;
  }
  // Room for a result, which holds neither zeros nor a valid pointer.
  template <class T>
  T* result() {
    return static_cast<T*>(copy(nullptr, sizeof(T), Use::output));  // NOLINT(bugprone-sizeof-*)
  }

  // At a twist, a pointer among the arguments becomes null or misaligned.
  template <class... Parameters, class... Arguments>
  bool call(std::string_view name, flexattn_status (*function)(Parameters...),
            Arguments... arguments) {
    (spoil(arguments), ...);
    flexattn_error* error = begin_call();
    return end_call(name, function(arguments..., error), error);
  }
  template <class T, class Free, class Function, class... Arguments>
  bool make(std::unique_ptr<T, Free>& handle, std::string_view name, Function function,
            Arguments... arguments) {
    T** made = result<T*>();
    const T* const unset = *made;
    const bool worked = call(name, function, arguments..., made);
    if (*made != unset) {
      handle.reset(*made);
    }
    return worked;
  }

 private:
  struct Buffer {
    std::byte* data;
    std::size_t bytes;
    Use use;
    bool holds_tensor = false;
    std::string before = {};
  };

  template <class T>
  void spoil(T& argument) {
    // A void* is a callback's own.
    if constexpr (std::is_pointer_v<T> && !std::is_same_v<T, void*>) {
      if (twist()) {
        constexpr bool kHasAlignment =
            !std::is_same_v<T, const char*> && !std::is_function_v<std::remove_pointer_t<T>>;
        const bool shift = kHasAlignment && argument != nullptr && one_in(2);
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        argument = reinterpret_cast<T>(shift ? reinterpret_cast<std::uintptr_t>(argument) + 1 : 0);
      }
    }
  }

  void place_twist();
  std::int64_t hostile();
  // Without `from`, it is filled with a pattern.
  void* copy(const void* from, std::size_t bytes, Use use);
  void* copy_tagged(const void* from, std::size_t bytes, std::size_t count, Use use);
  void spoil_shape(std::uint32_t& dtype, Numbers& sizes);
  void spoil_descriptor(flexattn_tensor& tensor);
  Numbers lay_out(const Numbers& sizes);
  void* place(std::size_t bytes, std::uint32_t dtype, Use use);
  flexattn_tensor build(std::uint32_t dtype, Numbers sizes, Use use, const Numbers& values);
  flexattn_error* begin_call();
  bool end_call(std::string_view name, flexattn_status status, const flexattn_error* error);

  test::Random random_{1};
  std::deque<Buffer> buffers_;
  std::size_t first_of_step_ = 0;
  int until_twist_ = -1;
  bool twisted_ = false;
  bool has_strides_ = false;
  int live_owners_ = 0;
  std::vector<flexattn_owner*> owners_;
  std::vector<flexattn_pool*> pools_;
  flexattn_error error_{};
};

std::size_t element_bytes(std::uint32_t dtype);

}  // namespace flexattn::fuzz
