// With either macro defined, this must not compile, and the message must say what to write instead.

#include "flexattn/mods.h"

flexattn::MaskMod mask() {
  return [](auto, auto, auto q, auto kv) {
#if defined(MISUSE_IF)
    if (q < kv) {
      kv = q;
    }
#elif defined(MISUSE_DIVIDE)
    kv = (q - kv) / 2;
#endif
    return q >= kv;
  };
}
