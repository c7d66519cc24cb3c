#include "cli/commands.h"
#include "cli/tables.h"
#include "core/check.h"
#include "io/file.h"
#include "mask/drawing.h"

namespace flexattn::cli {

std::string mask_command(const MaskArguments& arguments) {
  const auto q_len = arguments.q_len ? arguments.q_len : arguments.len;
  const auto kv_len = arguments.kv_len ? arguments.kv_len : arguments.len;
  require(q_len && kv_len, "give --len, or both --q-len and --kv-len");
  std::optional<SafetensorsFile> file;
  if (arguments.tables) {
    file = SafetensorsFile::open(*arguments.tables);
    require_no_input(*file, arguments.svg.value_or(""));
  }

  Tables tables(file, arguments.aliases);
  const MaskMod mod = tables.parse_mask(arguments.mask);
  // With the batch entry and head as constants, no other one is built.
  const MaskMod shown([&](auto /*b*/, auto /*h*/, auto q, auto kv) {
    return mod(arguments.batch, arguments.head, q + arguments.q_offset, kv);
  });
  const auto mask =
      BlockMask::create(shown, {.q_len = *q_len,
                                .kv_len = *kv_len,
                                .q_block = arguments.q_block.value_or(arguments.block),
                                .kv_block = arguments.kv_block.value_or(arguments.block)});

  // 32 cells of two characters fit a terminal of 80 columns.
  const auto picture = mask::picture_of(mask, arguments.cells.value_or(arguments.svg ? 256 : 32));
  if (!arguments.svg) {
    return draw_text(picture);
  }
  io::OutputFile svg(*arguments.svg);
  svg.write(draw_svg(picture, arguments.mask));
  svg.commit();
  return concat(picture.caption[0], "\n", picture.caption[1], "\n");
}

}  // namespace flexattn::cli
