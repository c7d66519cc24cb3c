#include "core/room.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>

#include "core/fork.h"
#include "core/user_pool.h"

namespace flexattn {
namespace {

// Unlike map_memory, it allocates nothing and never throws.
class Mapping {
 public:
  explicit Mapping(std::size_t bytes)
      : bytes_(bytes),
        data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (data() != nullptr) {
      munmap(data_, bytes_);
    }
  }

  void* data() const { return data_ != MAP_FAILED ? data_ : nullptr; }

 private:
  std::size_t bytes_;
  void* data_;
};

// A number and a unit of B, K, M or G, by default K. It is 0 for the system's default.
std::size_t openmp_stack_bytes() {
  for (const char* name : {"OMP_STACKSIZE", "GOMP_STACKSIZE", "OMP_STACKSIZE_ALL"}) {
    if (const char* text = std::getenv(name)) {
      char* unit = nullptr;
      const std::size_t number = std::strtoull(text, &unit, 10);
      while (std::isspace(static_cast<unsigned char>(*unit)) != 0) {
        ++unit;
      }
      const std::size_t power = std::string_view("bkmg").find(
          static_cast<char>(std::tolower(static_cast<unsigned char>(*unit != '\0' ? *unit : 'k'))));
      if (number > 0 && power != std::string_view::npos) {
        return number << (10 * power);
      }
    }
  }
  return 0;
}

struct Probe {
  std::mutex* hold;  // The thread ends once it gets this.
  pthread_t thread = {};
  long id = 0;
};

void* wait_for_release(void* given) {
  Probe& probe = *static_cast<Probe*>(given);
  probe.id = syscall(SYS_gettid);
  const std::scoped_lock released(*probe.hold);
  return nullptr;
}

// A joined thread still counts against the limits on processes until the kernel has reaped it. The
// wait is bounded, since a debugger can put that off.
void wait_until_reaped(const Probe& probe) {
  pthread_join(probe.thread, nullptr);
  for (int tries = 0; tries < 1000 && syscall(SYS_tgkill, getpid(), probe.id, 0) == 0; ++tries) {
    usleep(20);
  }
}

// How many of `wanted` more threads, with OpenMP's stack size, can exist at once. It finds out by
// starting them, since limits on memory, mappings, a user's processes and a cgroup's all count.
int room_for_threads(int wanted) {
  // The heap must still have room for OpenMP's records and each thread's variables.
  const Mapping spare((std::size_t{1} << 20) + wanted * (std::size_t{64} << 10));
  if (spare.data() == nullptr) {
    return 0;
  }
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  if (const std::size_t bytes = openmp_stack_bytes(); bytes > 0) {
    pthread_attr_setstacksize(&attributes, bytes);
  }
  auto* const probes = static_cast<Probe*>(spare.data());
  std::mutex hold;
  int started = 0;
  for (const std::scoped_lock held(hold); started < wanted; ++started) {
    Probe* const probe = std::construct_at(probes + started, Probe{&hold});
    if (pthread_create(&probe->thread, &attributes, wait_for_release, probe) != 0) {
      break;
    }
  }
  pthread_attr_destroy(&attributes);
  std::ranges::for_each(std::span(probes, started), wait_until_reaped);
  return started;
}

}  // namespace

int largest_team() {
  return made_once(
      [] { return std::clamp(static_cast<int>(sysconf(_SC_NPROCESSORS_CONF)), 64, kMaxThreads); });
}

int affordable_team(int size, int wanted) {
  const int possible = size + room_for_threads(wanted - size);
  return possible == wanted ? wanted : std::max(size, (possible + 1) / 2);
}

bool room_for_memory(std::size_t bytes) { return Mapping(bytes).data() != nullptr; }

}  // namespace flexattn
