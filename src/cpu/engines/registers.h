#pragma once

namespace flexattn::cpu {

// Registers that a thread must set up before some kernels run. Other libraries shape them as they
// like, so nothing is assumed before or left after.
struct Registers {
  void (*take)();
  void (*release)();
};

// Holds them while it lives. Null stands for none.
class HeldRegisters {
 public:
  explicit HeldRegisters(const Registers* registers) : registers_(registers) {
    if (registers_ != nullptr) {
      registers_->take();
    }
  }
  // Takes none if `other` has the same.
  HeldRegisters(const Registers* registers, const HeldRegisters& other)
      : HeldRegisters(registers == other.registers_ ? nullptr : registers) {}
  ~HeldRegisters() {
    if (registers_ != nullptr) {
      registers_->release();
    }
  }
  HeldRegisters(const HeldRegisters&) = delete;
  HeldRegisters& operator=(const HeldRegisters&) = delete;

 private:
  const Registers* registers_;
};

// Eight tiles of 16 x 64 bytes, on x86-64.
extern const Registers kAmxRegisters;

}  // namespace flexattn::cpu
