#include "mask/indices.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/scalar.h"
#include "mask/grid.h"

namespace flexattn::mask {
namespace {

constexpr std::int64_t kMaxExportedEntries = std::int64_t{1} << 28;  // In each tensor.

// The partial or the full blocks of every row.
struct BlockLists {
  const Tensor& counts;
  const Tensor& indices;
  std::string_view counts_name;
  std::string_view indices_name;
  bool full;

  bool absent() const { return full && !counts.defined() && !indices.defined(); }
};

std::array<BlockLists, 2> lists_of(const BlockIndices& all) {
  return {{{all.kv_num_blocks, all.kv_indices, "kv_num_blocks", "kv_indices", false},
           {all.full_kv_num_blocks, all.full_kv_indices, "full_kv_num_blocks", "full_kv_indices",
            true}}};
}

// A size of 1 broadcasts; the first other size sets `size`, unless the caller did.
void merge_size(const Tensor& tensor, std::string_view name, int dim,
                std::optional<std::int64_t>& size, std::int64_t& planes) {
  if (tensor.size(dim) == 1) {
    return;
  }
  planes = size.value_or(tensor.size(dim));
  require(planes == tensor.size(dim), name, " has sizes ", tensor.sizes(), ", but the mask has ",
          planes, dim == 0 ? " batch entries" : " heads");
  size = planes;
}

void import_shape(const Tensor& tensor, std::string_view name, int rank, BlockMaskData& mask) {
  require(tensor.defined(), name, " is missing");
  require(tensor.device().type == DeviceType::cpu, name, " must be on the host, but is on ",
          tensor.device());
  require(is_integer(tensor.dtype()), name, " must hold integers, not ", tensor.dtype());
  require(tensor.rank() == rank, name, " must be [batch, heads, rows",
          rank == 4 ? ", columns]" : "]", ", but has sizes ", tensor.sizes());
  require(tensor.size(2) == mask.q_blocks(), name, " has sizes ", tensor.sizes(), ", but ",
          mask.q_len, " queries in blocks of ", mask.q_block, " make ", mask.q_blocks(), " rows");
  merge_size(tensor, name, 0, mask.batch, mask.batch_planes);
  merge_size(tensor, name, 1, mask.heads, mask.head_planes);
}

// `row` is a batch entry, a head and a row.
std::int64_t offset_of(const Tensor& tensor, const Dims& row) {
  std::int64_t offset = 0;
  for (int dim = 0; dim < row.size(); ++dim) {
    offset += tensor.sizes()[dim] == 1 ? 0 : row[dim] * tensor.strides()[dim];
  }
  return offset;
}

void read_row(const BlockLists& lists, const Dims& row, const BlockMaskData& mask,
              std::vector<Run>& blocks) {
  const Tensor& indices = lists.indices;
  const std::int64_t count =
      load_int(lists.counts.data(), lists.counts.dtype(), offset_of(lists.counts, row));
  require(count >= 0 && count <= indices.size(3), lists.counts_name, row, " is ", count, ", but ",
          lists.indices_name, " has ", indices.size(3), " columns");
  const std::int64_t start = offset_of(indices, row);
  const std::int64_t columns = mask.kv_blocks();
  // One block more than the grid has is enough to find a repeat.
  for (std::int64_t i = 0; i < count && std::ssize(blocks) <= columns; ++i) {
    const std::int64_t block =
        load_int(indices.data(), indices.dtype(), start + i * indices.strides()[3]);
    if (block != -1) {
      require(block >= 0 && block < columns, lists.indices_name, row, " lists block ", block,
              ", but ", mask.kv_len, " keys in blocks of ", mask.kv_block, " make ", columns,
              " blocks");
      blocks.push_back(run_of({block, block + 1}, lists.full));
    }
  }
}

// One plane's classes, row-major.
void fill_grid(const BlockMaskData& mask, std::int64_t b, std::int64_t h,
               std::vector<std::uint8_t>& grid) {
  std::ranges::fill(grid, static_cast<std::uint8_t>(BlockKind::empty));
  for (std::int64_t row = 0; row < mask.q_blocks(); ++row) {
    for (const Run& run : mask.row(b, h, row)) {
      std::fill_n(grid.begin() + row * mask.kv_blocks() + run.begin, run.end - run.begin,
                  static_cast<std::uint8_t>(run.full ? BlockKind::full : BlockKind::partial));
    }
  }
}

// Lists each line's blocks of one kind in order, and then the others in order, as PyTorch does.
void write_plane(const std::vector<std::uint8_t>& grid, BlockKind kind, bool transposed,
                 std::int64_t plane, const Tensor& counts, const Tensor& indices) {
  const std::int64_t lines = indices.size(2);
  const std::int64_t length = indices.size(3);
  const std::int64_t line_step = transposed ? 1 : length;
  const std::int64_t step = transposed ? lines : 1;
  std::int32_t* const count_of = counts.data_as<std::int32_t>() + plane * lines;
  std::int32_t* const lists = indices.data_as<std::int32_t>() + plane * lines * length;
  for (std::int64_t line = 0; line < lines; ++line) {
    std::int32_t* const list = lists + line * length;
    std::int32_t listed = 0;
    std::int64_t rest = length;
    for (std::int32_t i = 0; i < length; ++i) {
      const bool match = grid[line * line_step + i * step] == static_cast<std::uint8_t>(kind);
      list[match ? listed++ : --rest] = i;
    }
    std::reverse(list + listed, list + length);
    count_of[line] = listed;
  }
}

}  // namespace

void import_planes(const BlockIndices& indices, BlockMaskData& mask) {
  for (const BlockLists& lists : lists_of(indices)) {
    if (!lists.absent()) {
      import_shape(lists.counts, lists.counts_name, 3, mask);
      import_shape(lists.indices, lists.indices_name, 4, mask);
    }
  }
}

RunRows import_rows(const BlockIndices& indices, const BlockMaskData& mask) {
  RunRows rows;
  std::vector<Run> blocks;
  const std::int64_t q_blocks = mask.q_blocks();
  for (std::int64_t index = 0; index < mask.planes() * q_blocks; ++index) {
    const std::int64_t plane = index / q_blocks;
    const Dims row{plane / mask.head_planes, plane % mask.head_planes, index % q_blocks};
    blocks.clear();
    for (const BlockLists& lists : lists_of(indices)) {
      if (!lists.absent()) {
        read_row(lists, row, mask, blocks);
      }
    }
    std::ranges::sort(blocks, {}, &Run::begin);
    std::int32_t previous = -1;
    for (const Run& block : blocks) {
      require(block.begin != previous, "block ", block.begin, " is listed twice in row ", row);
      previous = block.begin;
      rows.append(block);
    }
    rows.end_row();
    check_run_count(rows.runs());
  }
  return rows;
}

BlockIndices export_indices(const BlockMaskData& mask) {
  const std::int64_t batch = mask.batch.value_or(1);
  const std::int64_t heads = mask.heads.value_or(1);
  const std::int64_t rows = mask.q_blocks();
  const std::int64_t columns = mask.kv_blocks();
  double entries = 1;
  for (const std::int64_t size : {batch, heads, rows, columns}) {
    entries *= static_cast<double>(std::max<std::int64_t>(size, 1));
  }
  if (entries > kMaxExportedEntries) {
    fail(ErrorCode::limit_exceeded, "index tensors of sizes ", Dims{batch, heads, rows, columns},
         " are past the limit of ", kMaxExportedEntries, " entries each");
  }

  BlockIndices all;
  struct Output {
    Tensor& counts;
    Tensor& indices;
    BlockKind kind;
    bool transposed;
  };
  const std::array<Output, 4> outputs{{
      {all.kv_num_blocks, all.kv_indices, BlockKind::partial, false},
      {all.full_kv_num_blocks, all.full_kv_indices, BlockKind::full, false},
      {all.q_num_blocks, all.q_indices, BlockKind::partial, true},
      {all.full_q_num_blocks, all.full_q_indices, BlockKind::full, true},
  }};
  for (const Output& output : outputs) {
    const std::int64_t lines = output.transposed ? columns : rows;
    output.counts = Tensor::zeros(DType::i32, {batch, heads, lines});
    output.indices =
        Tensor::empty(DType::i32, {batch, heads, lines, output.transposed ? rows : columns});
  }
  std::vector<std::uint8_t> grid(rows * columns);
  for (std::int64_t plane = 0; plane < batch * heads && !grid.empty(); ++plane) {
    fill_grid(mask, plane / heads, plane % heads, grid);
    for (const Output& output : outputs) {
      write_plane(grid, output.kind, output.transposed, plane, output.counts, output.indices);
    }
  }
  return all;
}

}  // namespace flexattn::mask
