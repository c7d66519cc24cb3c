#pragma once

// Access to AMX's tile registers.

namespace flexattn::cpu {

// Whether the CPU multiplies tiles of bf16, and Linux lets this process do so. The first call asks
// for that, which makes the whole process's signal frames larger.
bool amx_is_granted();

// If `wanted`, the thread has eight tiles of 16 x 64 bytes while this lives. Other libraries shape
// theirs as they like, so nothing is assumed before or left after.
class AmxRegisters {
 public:
  explicit AmxRegisters(bool wanted);
  ~AmxRegisters();
  AmxRegisters(const AmxRegisters&) = delete;
  AmxRegisters& operator=(const AmxRegisters&) = delete;

 private:
  [[maybe_unused]] bool held_;
};

}  // namespace flexattn::cpu
