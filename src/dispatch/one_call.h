#pragma once

#include "flexattn/attention.h"

namespace flexattn::detail {

struct OneCall {
  // An empty plan, to be planned and run before the library returns to its caller. A mask mod's
  // tables cannot change in that time, so it does not copy them.
  static Plan plan();
};

}  // namespace flexattn::detail
