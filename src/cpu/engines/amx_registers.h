#pragma once

// Access to AMX's tile registers.

namespace flexattn::cpu {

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
