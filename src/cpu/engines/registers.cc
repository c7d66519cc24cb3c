#include "cpu/engines/registers.h"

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

const Registers kAmxRegisters{[] {
                                asm volatile("ldtilecfg %0" : : "m"(kWholeTiles));
                              },
                              [] { asm volatile("tilerelease"); }};

}  // namespace flexattn::cpu
#endif
