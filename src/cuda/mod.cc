#include "cuda/mod.h"

#include <algorithm>

#include "core/attachments.h"
#include "cuda/resident.h"
#include "expr/evaluate.h"
#include "plan/box.h"

namespace flexattn::cuda {
namespace {

// A host table's elements, broadcast ones once.
Tensor elements_of(const expr::Table& table) {
  Dims sizes = table.sizes;
  for (int dim = 0; dim < sizes.size(); ++dim) {
    sizes[dim] = table.strides[dim] == 0 ? std::min<std::int64_t>(sizes[dim], 1) : sizes[dim];
  }
  return {table.data, table.dtype, sizes, {.strides = table.strides}};
}

std::span<const std::byte> bytes_of(const Tensor& tensor) {
  return {static_cast<const std::byte*>(tensor.data()), tensor.numel() * size_of(tensor.dtype())};
}

// `table`, as it is in a copy of `elements`.
expr::Table moved(expr::Table table, const Tensor& elements, const Buffer& copy) {
  std::int64_t stride = 1;
  for (int dim = elements.rank() - 1; dim >= 0; --dim) {
    table.strides[dim] = elements.size(dim) > 1 ? stride : 0;
    stride *= elements.size(dim);
  }
  table.data = copy.data();
  table.summary = nullptr;
  return table;
}

bool is_live(const plan::Problem& problem) {
  return (problem.blocks() != nullptr ? *problem.blocks()->snapshot : problem.mask_snapshot).live();
}

}  // namespace

struct Mod::Snapshot {
  std::vector<Buffer> buffers;
  std::vector<expr::Table> tables;
};

std::shared_ptr<const Mod::Snapshot> Mod::upload_snapshot(const plan::Problem& problem) {
  const int device = problem.device.index;
  const auto upload_tables = [&] {
    auto copy = std::make_shared<Snapshot>();
    for (const expr::Table& table : problem.mask_tables()) {
      const Tensor view = elements_of(table);
      const Tensor elements = view.is_contiguous() ? view : view.to(table.dtype);
      copy->buffers.push_back(Buffer::copy_of(device, bytes_of(elements)));
      copy->tables.push_back(moved(table, elements, copy->buffers.back()));
    }
    return copy;
  };
  return problem.blocks() != nullptr
             ? attached<Snapshot>(problem.blocks()->snapshot, context_key(device), upload_tables)
             : upload_tables();
}

void Mod::prepare(const plan::Problem& problem, ModKind kind, const expr::Derivative* derivative) {
  problem_ = &problem;
  kind_ = kind;
  snapshot_.reset();
  const expr::Graph* graph = kind == ModKind::score ? problem.score_graph() : problem.mask_graph();
  std::vector<expr::Table> tables;
  if (graph != nullptr && kind == ModKind::score) {
    tables = expr::live_tables(*graph);
  } else if (graph != nullptr) {
    tables.assign(problem.mask_tables().begin(), problem.mask_tables().end());
  }
  code_ = generate({kind, derivative != nullptr ? &derivative->graph : graph, tables,
                    plan::box_of(problem), problem.dtype, derivative});
  spilled_ =
      code_.spilled.empty()
          ? nullptr
          : std::make_shared<const Buffer>(Buffer::copy_of(problem.device.index, code_.spilled));
  if (kind == ModKind::mask && !tables.empty() && !is_live(problem)) {
    snapshot_ = upload_snapshot(problem);
  }
}

ModArgument Mod::bind(const plan::Arguments& arguments) const {
  ModArgument argument;
  const bool scores = kind_ == ModKind::score;
  const expr::Graph* graph = scores ? problem_->score_graph() : problem_->mask_graph();
  std::span<const expr::Table> tables;
  std::vector<expr::Table> changed;
  if (snapshot_ != nullptr) {
    tables = snapshot_->tables;
  } else if (graph != nullptr) {
    tables = scores ? arguments.score_tables : problem_->mask_tables();
    for (std::size_t index = 0; index < tables.size(); ++index) {
      if (graph->captures[index].values().device().type != DeviceType::cpu) {
        continue;
      }
      if (changed.empty()) {
        changed.assign(tables.begin(), tables.end());
        tables = changed;
      }
      // Always a copy: the caller's memory may be pinned, and the GPU would then read it only after
      // the run has returned.
      const Tensor elements = elements_of(tables[index]).to(tables[index].dtype);
      const Buffer& copy = argument.uploads_.emplace_back(
          Buffer::temporary(problem_->device.index, bytes_of(elements).size(), arguments.stream));
      upload(copy.data(), bytes_of(elements), arguments.stream);
      changed[index] = moved(tables[index], elements, copy);
    }
  }
  if ((snapshot_ != nullptr || spilled_ != nullptr) && is_capturing(arguments.stream)) {
    keep_for_good(snapshot_);
    keep_for_good(spilled_);
  }
  code_.write(tables, spilled_ != nullptr ? spilled_->data() : nullptr, argument.bytes_.data());
  return argument;
}

}  // namespace flexattn::cuda
