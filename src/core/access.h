#pragma once

namespace flexattn::detail {

// The library's way into the private part of the public handles.
struct Access {
  // The graph of a MaskMod or ScoreMod, as a shared pointer; null if it is not defined.
  template <class Mod>
  static auto& graph(Mod& mod) {
    return mod.graph_;
  }

  // What a BlockMask or FrozenWeight shares between its copies; null if it is not defined.
  template <class Handle>
  static auto& data(Handle& handle) {
    return handle.data_;
  }
};

}  // namespace flexattn::detail
