#pragma once

// A function that is passed as a mod is traced in every call. Simplifying its expression again
// would cost as much as the tracing, so the graphs of recent expressions are remembered.

#include "flexattn/mods.h"

namespace flexattn::python {

// The MaskMod or ScoreMod whose function returns `result`. The caller holds the GIL.
template <class Mod>
Mod mod_of(const Expr& result);

}  // namespace flexattn::python
