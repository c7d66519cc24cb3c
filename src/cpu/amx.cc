#include "cpu/amx.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdint>

#include "core/fork.h"

namespace flexattn::cpu {
namespace {

bool request_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;  // In EDX of CPUID's leaf 7.
  constexpr int kRequestPermission = 0x1023;               // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;                            // XFEATURE_XTILEDATA
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

struct alignas(64) TileShapes {
  std::array<std::uint8_t, 16> palette;
  std::array<std::uint16_t, 16> row_bytes;
  std::array<std::uint8_t, 16> rows;
};

constexpr TileShapes kWholeTiles{
    {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

}  // namespace

bool amx_is_granted() {
  return made_once([] { return request_amx(); });
}

AmxRegisters::AmxRegisters(bool wanted) : held_(wanted) {
  if (held_) {
    asm volatile("ldtilecfg %0" : : "m"(kWholeTiles));
  }
}

AmxRegisters::~AmxRegisters() {
  if (held_) {
    asm volatile("tilerelease");
  }
}

}  // namespace flexattn::cpu

#else

namespace flexattn::cpu {

bool amx_is_granted() { return false; }
AmxRegisters::AmxRegisters(bool /*wanted*/) : held_(false) {}
AmxRegisters::~AmxRegisters() = default;

}  // namespace flexattn::cpu

#endif
