// Runs a call of flexattn.torch at once if it is like an earlier one. flexattn/torch/_repeats.py
// says which calls are remembered.

#include <algorithm>
#include <cstring>
#include <memory>
#include <unordered_map>

#include "python/describer.h"
#include "python/torch_views.h"

namespace flexattn::python {
namespace {

constexpr std::size_t kMostEntries = 256;

// A call: `key` has all that its options and checks follow from but the number of keys, and what
// lies in the tensors of its settings and where.
struct Call {
  TorchView q;
  TorchView k;
  TorchView v;
  bool gradients = is_grad_enabled();
  Description key = {};
  std::vector<TorchView> tensors = {};  // Those of `key`, unchecked.

  std::int64_t kv_len() const { return k.sizes()[2]; }
};

struct Entry {
  // If so, the call holds the memory that the options borrow.
  bool serves(Call& call) const {
    for (std::size_t number = 0; number < layouts.size(); ++number) {
      if (!layouts[number].confirm(call.tensors[number], call.key.tensors[number])) {
        return false;
      }
    }
    const auto is_unchanged = [&](const auto& pair) {
      const std::span now = call.tensors[pair.first].bytes();
      return std::memcmp(now.data(), pair.second.data(), now.size()) == 0;
    };
    return kv_len.value_or(call.kv_len()) == call.kv_len() &&
           std::ranges::all_of(values, is_unchanged);
  }

  AttentionOptions options;
  std::optional<std::int64_t> kv_len;  // Unless any will do.
  std::vector<WeakTorchView> layouts;
  // The tensors whose values the options follow from: their numbers, and those values.
  std::vector<std::pair<std::size_t, std::vector<std::byte>>> values;
  // Each makes a result from the query. The last two may be None.
  nb::object new_out;
  nb::object new_lse;
  nb::object new_max_scores;
};

class Repeats {
 public:
  explicit Repeats(Describer& describer) : describer_(describer) {}

  // The output, or if the call has statistics the three results, or the key of a call that is not
  // known, or None for one that cannot be.
  nb::object run(nb::handle q, nb::handle k, nb::handle v, nb::handle settings) {
    if (operators_are_watched()) {
      return nb::none();
    }
    Call call{TorchView(q), TorchView(k), TorchView(v)};
    if ((call.gradients && std::ranges::any_of(std::array{q, k, v}, requires_grad)) ||
        !describe(call, settings) ||
        (call.gradients && std::ranges::any_of(call.key.tensors, requires_grad))) {
      return nb::none();
    }
    const auto found = entries_.find(call.key.text);
    const std::shared_ptr<const Entry> entry = found != entries_.end() ? found->second : nullptr;
    if (entry == nullptr || !entry->serves(call)) {
      return nb::bytes(call.key.text.data(), call.key.text.size());
    }
    try {
      return attend(call, *entry, q);
    } catch (const Error&) {
      return nb::none();  // The long way fails too, and can say more.
    }
  }

  // `fields` are an Entry's, the `tensors` that its options come from, the `watched` ones of those,
  // the `storages` that the options borrow, and what to call `on_freed`. Does nothing unless the
  // settings have all of these tensors and storages, and the call still has this key.
  void remember(const nb::bytes& key, nb::handle q, nb::handle k, nb::handle v, nb::handle settings,
                const nb::dict& fields) {
    Call call{TorchView(q), TorchView(k), TorchView(v)};
    if (!describe(call, settings) || call.key.text != std::string_view(key.c_str(), key.size())) {
      return;
    }
    auto entry = std::make_shared<Entry>();
    nb::dict options;
    std::vector<nb::object> tensors;
    std::vector<nb::object> watched;
    std::vector<nb::object> storages;
    nb::object on_freed;
    entry->new_lse = entry->new_max_scores = nb::none();
    Fields(fields)
        .read("options", options)
        .read("tensors", tensors)
        .read("watched", watched)
        .read("kv_len", entry->kv_len)
        .read("new_out", entry->new_out)
        .read("new_lse", entry->new_lse)
        .read("new_max_scores", entry->new_max_scores)
        .read("storages", storages)
        .read("on_freed", on_freed)
        .finish();
    const auto number_of = [&](const nb::object& tensor) -> std::size_t {
      const std::vector<nb::object>& all = call.key.tensors;
      return std::ranges::find(all, tensor.ptr(), &nb::object::ptr) - all.begin();
    };
    for (const nb::object& tensor : tensors) {
      if (number_of(tensor) == call.tensors.size()) {
        return;
      }
    }
    for (const nb::object& tensor : call.key.tensors) {
      TorchView view(tensor);
      if (!view.defined()) {
        return;
      }
      std::erase_if(storages, [&](const nb::object& storage) { return view.lies_in(storage); });
      entry->layouts.emplace_back(std::move(view), on_freed);
    }
    if (!storages.empty()) {
      return;
    }
    for (const nb::object& tensor : watched) {
      const std::span bytes = call.tensors.at(number_of(tensor)).bytes();
      entry->values.emplace_back(number_of(tensor), std::vector(bytes.begin(), bytes.end()));
    }
    entry->options = to_attention_options(options);

    // Dropping an entry may run Python, so that waits until the table is in order.
    decltype(entries_) dropped;
    if (entries_.size() >= kMostEntries) {
      dropped.swap(entries_);
    }
    const auto replaced = std::exchange(entries_[call.key.text], std::move(entry));
  }

  void forget(const nb::bytes& key) {
    const auto dropped = entries_.extract(std::string(key.c_str(), key.size()));
  }

 private:
  bool describe(Call& call, nb::handle settings) {
    const auto is_usable = [](const TorchView* x) {
      return x->defined() && x->sizes().size() == 4 && !x->bytes().empty();
    };
    const std::array inputs = {&call.q, &call.k, &call.v};
    if (!std::ranges::all_of(inputs, is_usable) || call.v.sizes()[2] != call.kv_len() ||
        !describer_.describe(settings, call.key)) {
      return false;
    }
    for (const TorchView* x : inputs) {
      for (const std::int64_t word : {static_cast<std::int64_t>(x->dtype()), x->sizes()[0],
                                      x->sizes()[1], x->sizes()[3], x->strides()[3]}) {
        call.key.add(word);
      }
    }
    for (const std::int64_t word :
         {call.q.sizes()[2], call.q.strides()[0], call.q.strides()[1], call.q.strides()[2]}) {
      call.key.add(word);
    }
    call.key.add(call.gradients ? 1 : 0);
    call.key.add(get_default_dtype_());
    call.key.add(torch_threads());
    call.tensors.reserve(call.key.tensors.size());
    for (const nb::object& tensor : call.key.tensors) {
      call.key.add(tensor);
      if (const TorchView& view = call.tensors.emplace_back(TorchView::unchecked(tensor));
          !view.defined() || view.bytes().empty()) {
        return false;
      }
    }
    return true;
  }

  static nb::object attend(const Call& call, const Entry& entry, nb::handle q) {
    const auto make = [&](nb::handle new_result, Tensor& view) -> nb::object {
      if (new_result.is_none()) {
        return nb::none();
      }
      nb::object result = new_result(q);
      const TorchView made = TorchView::unchecked(result);
      require(made.defined(), "the result is no plain tensor");
      view = made.borrowed();
      return result;
    };
    Tensor output;
    nb::object out = make(entry.new_out, output);
    const auto run = [&](const AttentionOptions& options) {
      const WithoutGil released;
      attention(call.q.borrowed(), call.k.borrowed(), call.v.borrowed(), output, options);
    };
    if (entry.new_lse.is_none() && entry.new_max_scores.is_none()) {
      run(entry.options);
      return out;
    }
    AttentionOptions options = entry.options;
    const nb::object lse = make(entry.new_lse, options.lse);
    const nb::object max_scores = make(entry.new_max_scores, options.max_scores);
    run(options);
    return nb::make_tuple(out, lse, max_scores);
  }

  Describer& describer_;
  nb::object get_default_dtype_ = nb::module_::import_("torch").attr("get_default_dtype");
  std::unordered_map<std::string, std::shared_ptr<const Entry>> entries_;
};

}  // namespace

void bind_repeats(nb::module_& module) {
  nb::class_<Repeats>(module, "Repeats")
      .def(nb::init<Describer&>(), nb::keep_alive<1, 2>())
      .def("run", &Repeats::run)
      .def("remember", &Repeats::remember)
      .def("forget", &Repeats::forget);
}

}  // namespace flexattn::python
