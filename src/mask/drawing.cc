#include "mask/drawing.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/access.h"
#include "core/check.h"
#include "core/math.h"
#include "io/printable.h"
#include "mask/block_mask_data.h"

namespace flexattn::mask {
namespace {

struct Style {
  std::string_view name;
  std::string_view glyph;
  std::string_view colour;
};

// By BlockKind.
constexpr std::array<Style, 3> kStyles = {
    {{"empty", "· ", "#eef1f5"}, {"partial", "░░", "#f2b04c"}, {"full", "██", "#25599c"}}};

const Style& style_of(BlockKind kind) { return kStyles[static_cast<std::size_t>(kind)]; }

double rounded(double value) { return std::round(value * 100) / 100; }

// The cells of the query blocks `rows`, `width` key blocks each. Also counts their blocks.
std::vector<BlockKind> row_of_cells(const BlockMask& mask, Plane plane, Span rows,
                                    std::int64_t width,
                                    std::array<std::int64_t, 2>& partial_and_full) {
  const std::int64_t count = ceil_div(mask.kv_blocks(), width);
  const auto columns_of = [&](std::int64_t cell) {
    return Span{cell * width, std::min((cell + 1) * width, mask.kv_blocks())};
  };
  std::vector<BlockKind> cells(count, BlockKind::empty);
  std::vector<std::int64_t> full(count);
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    for (const auto& run : detail::Access::data(mask)->row(plane.b, plane.h, row)) {
      partial_and_full[run.full ? 1 : 0] += run.end - run.begin;
      for (std::int64_t cell = run.begin / width; cell * width < run.end; ++cell) {
        const Span columns = columns_of(cell);
        full[cell] += run.full ? columns.intersect({run.begin, run.end}).size() : 0;
        cells[cell] =
            full[cell] == rows.size() * columns.size() ? BlockKind::full : BlockKind::partial;
      }
    }
  }
  return cells;
}

std::string escape_xml(std::string_view text) {
  std::string result;
  for (const char c : io::printable(text)) {
    result += c == '&' ? "&amp;" : c == '<' ? "&lt;" : c == '>' ? "&gt;" : std::string(1, c);
  }
  return result;
}

std::string svg_text(double x, double y, std::string_view text, std::string_view attributes = "") {
  return concat("<text x='", rounded(x), "' y='", rounded(y), "'", attributes, ">",
                escape_xml(text), "</text>\n");
}

std::string svg_rect(double x, double y, double width, double height, std::string_view colour) {
  return concat("<rect x='", rounded(x), "' y='", rounded(y), "' width='", rounded(width),
                "' height='", rounded(height), "' fill='", colour, "'/>\n");
}

// Where an axis lies in the SVG.
struct Ruler {
  Picture::Axis axis;
  double start = 0;
  double size = 0;

  double edge(std::int64_t cell) const {
    const auto position = static_cast<double>(std::min(cell * axis.step, axis.length));
    return rounded(start + size * position / static_cast<double>(axis.length));
  }
  double end() const { return start + size; }
  // Lines between smaller cells would hide them.
  bool has_lines() const { return edge(1) - edge(0) >= 6; }
};

std::string svg_grid(const Picture& picture, const Ruler& x, const Ruler& y) {
  std::string svg = "<g shape-rendering='crispEdges'>\n";
  svg += svg_rect(x.start, y.start, x.size, y.size, style_of(BlockKind::empty).colour);
  for (std::int64_t row = 0; row < y.axis.cells; ++row) {
    const auto& cells = picture.rows[row];
    for (std::int64_t begin = 0, end = 0; begin < x.axis.cells; begin = end) {
      while (end < x.axis.cells && cells[end] == cells[begin]) {
        ++end;
      }
      if (cells[begin] != BlockKind::empty) {
        svg += svg_rect(x.edge(begin), y.edge(row), x.edge(end) - x.edge(begin),
                        y.edge(row + 1) - y.edge(row), style_of(cells[begin]).colour);
      }
    }
  }
  std::string lines;
  for (std::int64_t i = 1; x.has_lines() && i < x.axis.cells; ++i) {
    lines += concat("M", x.edge(i), " ", y.start, "v", y.size);
  }
  for (std::int64_t i = 1; y.has_lines() && i < y.axis.cells; ++i) {
    lines += concat("M", x.start, " ", y.edge(i), "h", x.size);
  }
  return concat(svg, "<path d='", lines, "' stroke='white' fill='none'/>\n</g>\n");
}

}  // namespace

Picture picture_of(const BlockMask& mask, std::int64_t max_cells, Plane plane) {
  const std::int64_t height = ceil_div(mask.q_blocks(), max_cells);
  const std::int64_t width = ceil_div(mask.kv_blocks(), max_cells);
  Picture picture;
  picture.q = {mask.q_len(), height * mask.q_block(), ceil_div(mask.q_blocks(), height)};
  picture.kv = {mask.kv_len(), width * mask.kv_block(), ceil_div(mask.kv_blocks(), width)};

  std::array<std::int64_t, 2> partial_and_full = {};
  for (std::int64_t row = 0; row < mask.q_blocks(); row += height) {
    const Span rows = {row, std::min(row + height, mask.q_blocks())};
    picture.rows.push_back(row_of_cells(mask, plane, rows, width, partial_and_full));
  }

  const auto [partial, full] = partial_and_full;
  picture.caption = {concat(mask.q_len(), " queries (down) x ", mask.kv_len(),
                            " keys (across), blocks of ", mask.q_block(), " x ", mask.kv_block()),
                     concat(full, " full, ", partial, " partial and ",
                            mask.q_blocks() * mask.kv_blocks() - full - partial,
                            " empty blocks; sparsity ", rounded(mask.sparsity()), "%")};
  if (detail::Access::data(mask)->planes() > 1) {
    picture.caption.push_back(
        concat("batch entry ", plane.b, ", head ", plane.h, "; the sparsity is that of them all"));
  }
  if (height > 1 || width > 1) {
    picture.caption.push_back(
        concat("a cell is ", height, " x ", width, " blocks, and is partial if they differ"));
  }
  return picture;
}

std::string draw_text(const Picture& picture) {
  const std::size_t margin = concat((picture.q.cells - 1) * picture.q.step).size();
  std::string text;
  for (std::int64_t row = 0; row < picture.q.cells; ++row) {
    const std::string position = concat(row * picture.q.step);
    text += concat(std::string(margin - position.size(), ' '), position, " ");
    for (const BlockKind cell : picture.rows[row]) {
      text += style_of(cell).glyph;
    }
    text += '\n';
  }
  text += '\n';
  for (const Style& style : kStyles) {
    text += concat(style.glyph, " ", style.name, &style == &kStyles.back() ? "\n" : "   ");
  }
  for (const std::string& line : picture.caption) {
    text += line + '\n';
  }
  return text;
}

std::string draw_svg(const Picture& picture, std::string_view title) {
  constexpr double kSide = 640;
  constexpr double kMargin = 96;
  constexpr double kLine = 20;
  constexpr std::size_t kTitleColumns = 80;
  constexpr std::size_t kTitleLines = 4;

  std::string body;
  double top = kLine / 2;
  for (std::size_t i = 0; i < kTitleLines && i * kTitleColumns < title.size(); ++i) {
    const bool cut = i + 1 == kTitleLines && title.size() > kTitleLines * kTitleColumns;
    top += kLine;
    body += svg_text(kMargin, top,
                     concat(title.substr(i * kTitleColumns, kTitleColumns), cut ? "..." : ""),
                     " font-family='monospace' font-weight='bold'");
  }

  // To scale, but a few queries against many keys must stay visible.
  const auto longest = static_cast<double>(std::max(picture.q.length, picture.kv.length));
  const auto size_of_axis = [&](const Picture::Axis& axis) {
    return std::round(std::max(kSide * static_cast<double>(axis.length) / longest, 4 * kLine));
  };
  const Ruler x = {picture.kv, kMargin, size_of_axis(picture.kv)};
  const Ruler y = {picture.q, top + 2 * kLine, size_of_axis(picture.q)};
  constexpr std::string_view kRight = " text-anchor='end'";
  body += svg_grid(picture, x, y);
  body += svg_text(x.start, y.start - 6, "kv 0");
  body += svg_text(x.end(), y.start - 6, concat(picture.kv.length - 1), kRight);
  body += svg_text(x.start - 6, y.start + 12, "q 0", kRight);
  body += svg_text(x.start - 6, y.end(), concat(picture.q.length - 1), kRight);

  double bottom = y.end() + 1.5 * kLine;
  double left = kMargin;
  for (const Style& style : kStyles) {
    body += svg_rect(left, bottom - 12, 14, 14, style.colour);
    body += svg_text(left + kLine, bottom, style.name);
    left += 4.5 * kLine;
  }
  for (const std::string& line : picture.caption) {
    bottom += kLine;
    body += svg_text(kMargin, bottom, line);
  }

  const double width = kSide + 1.5 * kMargin;
  const double height = bottom + kLine;
  return concat("<svg xmlns='http://www.w3.org/2000/svg' width='", width, "' height='", height,
                "' viewBox='0 0 ", width, " ", height,
                "' font-family='sans-serif' font-size='13' fill='#222'>\n<title>",
                escape_xml(title), "</title>\n", svg_rect(0, 0, width, height, "white"), body,
                "</svg>\n");
}

}  // namespace flexattn::mask
