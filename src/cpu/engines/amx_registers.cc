#include "cpu/engines/amx_registers.h"

#if defined(__x86_64__)
#include <array>
#include <cstdint>

namespace flexattn::cpu {
namespace {

struct alignas(64) TileShapes {
  std::array<std::uint8_t, 16> palette;
  std::array<std::uint16_t, 16> row_bytes;
  std::array<std::uint8_t, 16> rows;
};

constexpr TileShapes kWholeTiles{
    {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

}  // namespace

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

AmxRegisters::AmxRegisters(bool /*wanted*/) : held_(false) {}
AmxRegisters::~AmxRegisters() = default;

}  // namespace flexattn::cpu

#endif
