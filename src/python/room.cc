// Appends to the keys or values of a transformers cache, in the room that follows them.

#include <utility>

#include "python/torch_views.h"

namespace flexattn::python {
namespace {

// Describes a row-major `[batch, heads, capacity, dim]` tensor, which it does not keep alive. Its
// used tokens never change, so a view that somebody has kept stays right.
class Room {
 public:
  Room(nb::handle tensor, std::int64_t used) : used_(used) {
    const TorchView view(tensor);
    if (view.defined() && view.sizes().size() == 4 && view.borrowed().is_contiguous()) {
      memory_ = view.borrowed();
    }
  }

  // A view with the values of `torch.cat((old, added), 2)`. None unless `old` is the last used
  // tokens, `added` fits behind them, and PyTorch need not hear of the call.
  nb::object extend(nb::handle old, nb::handle added) {
    static const nb::handle as_strided = interned("as_strided");
    if (!memory_.defined() || is_grad_enabled() || operators_are_recorded()) {
      return nb::none();
    }
    const TorchView before(old);
    const TorchView tokens(added);
    if (!is_of_its_kind(before) || !is_of_its_kind(tokens)) {
      return nb::none();
    }
    const std::int64_t first = used_ - before.sizes()[2];
    const std::int64_t end = used_ + tokens.sizes()[2];
    if (first < 0 || end > memory_.size(2) || before.strides() != memory_.strides() ||
        before.bytes().data() != memory_.slice(2, first, used_).data()) {
      return nb::none();
    }
    const Tensor place = memory_.slice(2, std::exchange(used_, end), end);
    // This comes first, as it fails if the storage has been shrunk.
    nb::object whole = nb::getattr(old, as_strided)(tuple_of(memory_.slice(2, first, end).sizes()),
                                                    tuple_of(memory_.strides()));
    place.copy_from(tokens.borrowed());
    return whole;
  }

 private:
  bool is_of_its_kind(const TorchView& view) const {
    const Dims& sizes = view.sizes();
    return view.defined() && view.dtype() == memory_.dtype() && sizes.size() == 4 &&
           sizes[0] == memory_.size(0) && sizes[1] == memory_.size(1) &&
           sizes[3] == memory_.size(3);
  }

  Tensor memory_;
  std::int64_t used_;
};

}  // namespace

void bind_room(nb::module_& module) {
  nb::class_<Room>(module, "Room")
      .def(nb::init<nb::handle, std::int64_t>())
      .def("extend", &Room::extend);
}

}  // namespace flexattn::python
