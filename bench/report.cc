#include "bench/report.h"

#include <nlohmann/json.hpp>

#include <cstdio>

#include "bench/ceiling.h"
#include "core/threads.h"

namespace flexattn::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::size_t kNameWidth = 26;

std::string number(const char* format, double value) {
  char text[64];
  std::snprintf(text, sizeof text, format, value);
  return text;
}

std::string left(std::string text, std::size_t width) {
  text.resize(std::max(width, text.size() + 1), ' ');
  return text;
}

std::string right(const std::string& text, std::size_t width) {
  return std::string(text.size() < width ? width - text.size() : 1, ' ') + text;
}

std::string duration(double seconds) {
  if (seconds >= 1) {
    return number("%.2f s ", seconds);
  }
  return seconds >= 1e-3 ? number("%.2f ms", seconds * 1e3) : number("%.1f us", seconds * 1e6);
}

void add_fields(Json& object, const Fields& fields) {
  for (const auto& field : fields) {
    std::visit([&](const auto& value) { object[field.first] = value; }, field.second);
  }
}

void add_targets(Json& object, const std::optional<Targets>& targets) {
  object["first"] = targets ? Json(targets->first) : Json();
  object["tuned"] = targets && targets->tuned ? Json(*targets->tuned) : Json();
}

std::string dump(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

// The figures of a case that has no ceiling to show.
std::string notes(const Fields& figures) {
  std::string text;
  for (const auto& [name, value] : figures) {
    const auto* real = std::get_if<double>(&value);
    text += "  " + name + "=" + (real != nullptr ? number("%.3g", *real) : "");
    if (const auto* whole = std::get_if<std::int64_t>(&value)) {
      text += std::to_string(*whole);
    }
  }
  return text;
}

// A neighbour's fraction of its ceiling, over that of its listed workload.
std::optional<double> relative_fraction(const Result& result, std::span<const Result> all) {
  const std::optional<double> own = result.measurement.ceiling_fraction();
  for (const Result& listed : all) {
    const std::optional<double> fraction = listed.measurement.ceiling_fraction();
    if (listed.workload.name == result.workload.neighbour_of && own && fraction) {
      return *own / *fraction;
    }
  }
  return std::nullopt;
}

}  // namespace

std::string table_header() {
  return left("workload", kNameWidth) + right("time", 10) + right("speed", 16) +
         right("ceiling", 9) + right("fraction", 10) + right("error", 9) + "\n";
}

std::string table_row(const Result& result, std::span<const Result> all) {
  const Measurement& m = result.measurement;
  const std::optional<Ceilings> ceilings = m.ceilings();
  std::string speed = "-";
  std::string ceiling = "-";
  if (ceilings && m.memory_bound()) {
    speed = number("%.1f GB/s   ", static_cast<double>(m.work.bytes) / m.seconds() / 1e9);
    ceiling = number("%.1f", ceilings->bytes_per_second / 1e9);
  } else if (ceilings) {
    speed = number("%.1f GFLOP/s", m.work.flops / m.seconds() / 1e9);
    ceiling = number("%.1f", ceilings->flops_per_second / 1e9);
  }
  const std::optional<double> fraction = m.ceiling_fraction();
  const std::optional<double> relative = relative_fraction(result, all);
  const std::optional<double> amx = m.amx_fraction();
  return left(result.workload.name, kNameWidth) + right(duration(m.seconds()), 10) +
         right(speed, 16) + right(ceiling, 9) +
         right(fraction ? number("%.3f", *fraction) : "-", 10) +
         right(m.accuracy.error == 0 ? "0" : number("%.1e", m.accuracy.error), 9) +
         (amx && amx != fraction ? number("  %.2f on AMX", *amx) : "") +
         (relative ? number("  %.2f of ", *relative) + result.workload.neighbour_of : "") +
         (m.accuracy.passed() ? "" : "  WRONG") + (ceilings ? "" : notes(m.extra_figures)) + "\n";
}

std::string to_json(std::span<const Result> results, const Execution& execution) {
  Json list = Json::array();
  for (const Result& result : results) {
    const Measurement& m = result.measurement;
    const std::optional<double> fraction = m.ceiling_fraction();
    const std::optional<Ceilings> ceilings = m.ceilings();
    Json object;
    object["name"] = result.workload.name;
    object["group"] = result.workload.group;
    object["seconds"] = m.seconds();
    object["ceiling_fraction"] = fraction ? Json(*fraction) : Json();
    if (!result.workload.neighbour_of.empty()) {
      const std::optional<double> relative = relative_fraction(result, results);
      object["neighbour_of"] = result.workload.neighbour_of;
      object["relative_fraction"] = relative ? Json(*relative) : Json();
    }
    add_targets(object, result.workload.targets);
    add_fields(object, {{"error", m.accuracy.error}, {"error_limit", m.accuracy.limit}});
    object["correct"] = m.accuracy.passed();
    if (ceilings) {
      add_fields(object, {{"bound", m.memory_bound() ? "memory" : "compute"},
                          {"flops", m.work.flops},
                          {"bytes", m.work.bytes},
                          {"gflops", m.work.flops / m.seconds() / 1e9},
                          {"gbps", static_cast<double>(m.work.bytes) / m.seconds() / 1e9},
                          {"ceiling_gflops", ceilings->flops_per_second / 1e9},
                          {"ceiling_gbps", ceilings->bytes_per_second / 1e9}});
    }
    if (const std::optional<double> amx = m.amx_fraction(); amx && ceilings) {
      add_fields(object,
                 {{"amx_gflops", ceilings->amx_flops_per_second / 1e9}, {"amx_fraction", *amx}});
    }
    add_fields(object, m.extra_figures);
    add_fields(object, {{"runs", m.runs},
                        {"copies", m.copies},
                        {"threads", std::int64_t{thread_count(execution)}},
                        {"isa", std::string(to_string(isa_in_use(execution)))},
                        {"gemm", std::string(to_string(gemm_in_use(execution)))}});
    add_fields(object["problem"], result.description);
    list.push_back(std::move(object));
  }
  return dump(list);
}

std::string to_json(const Fields& fields) {
  Json object = Json::object();
  add_fields(object, fields);
  return dump(object);
}

std::string simulation_header() {
  return left("workload", kNameWidth) + right("threads", 8) + right("used", 6) + right("items", 7) +
         right("time", 11) + right("serial", 11) + right("balance", 9) + right("work", 7) +
         right("speed-up", 10) + right("by memory", 11) + right("real time", 11) + "\n";
}

std::string table_row(const Simulated& result) {
  const Simulation& s = result.simulation;
  return left(result.name, kNameWidth) + right(std::to_string(s.threads), 8) +
         right(std::to_string(s.threads_used), 6) + right(std::to_string(s.items), 7) +
         right(duration(s.seconds()), 11) + right(duration(s.serial), 11) +
         right(number("%.3f", s.balance()), 9) + right(number("%.2f", s.growth()), 7) +
         right(number("%.1f", s.speedup()), 10) +
         right(number("%.1f", s.speedup_with_bandwidth()), 11) +
         right(s.measured ? duration(*s.measured) : "-", 11) +
         (s.accuracy.passed() ? "\n" : "  WRONG\n");
}

std::string to_json(std::span<const Simulated> results) {
  Json list = Json::array();
  for (const auto& [name, s] : results) {
    Json object;
    add_fields(object, {{"name", name},
                        {"threads", std::int64_t{s.threads}},
                        {"threads_used", std::int64_t{s.threads_used}},
                        {"items", s.items},
                        {"seconds", s.seconds()},
                        {"makespan_seconds", s.makespan},
                        {"balance", s.balance()},
                        {"work", s.growth()},
                        {"speedup", s.speedup()},
                        {"speedup_with_bandwidth", s.speedup_with_bandwidth()},
                        {"planning_seconds", s.serial},
                        {"hop_seconds", s.hop},
                        {"error", s.accuracy.error}});
    if (s.measured) {
      add_fields(object, {{"measured_seconds", *s.measured}});
    }
    object["correct"] = s.accuracy.passed();
    list.push_back(std::move(object));
  }
  return dump(list);
}

std::string scaling_header() {
  return left("workload", kNameWidth) + right("threads", 8) + right("time", 11) +
         right("speed-up", 10) + right("99% within", 12) + "\n";
}

std::string table_rows(const Scaling& scaling) {
  std::string text;
  for (const Scaling::Point& point : scaling.points) {
    text += left(scaling.name, kNameWidth) + right(std::to_string(point.threads), 8) +
            right(duration(point.seconds), 11) + right(number("%.2f", point.speedup), 10) +
            right(duration(point.slow_seconds), 12) +
            (scaling.accuracy.passed() ? "\n" : "  WRONG\n");
  }
  return text;
}

std::string to_json(std::span<const Scaling> results) {
  Json list = Json::array();
  for (const Scaling& scaling : results) {
    for (const Scaling::Point& point : scaling.points) {
      Json object;
      add_fields(object, {{"name", scaling.name},
                          {"threads", std::int64_t{point.threads}},
                          {"seconds", point.seconds},
                          {"speedup", point.speedup},
                          {"p99_seconds", point.slow_seconds},
                          {"error", scaling.accuracy.error}});
      list.push_back(std::move(object));
    }
  }
  return dump(list);
}

std::string list_workloads(std::span<const Workload> workloads, bool json) {
  Json list = Json::array();
  std::string table = left("workload", kNameWidth) + left("group", 9) +
                      "  batch, heads/KV heads, queries x keys, head size, dtype; mods\n";
  for (const Workload& workload : workloads) {
    Json object;
    add_fields(object,
               {{"name", workload.name}, {"group", workload.group}, {"summary", workload.summary}});
    add_targets(object, workload.targets);
    object["paged"] = workload.paged;
    list.push_back(std::move(object));
    table +=
        left(workload.name, kNameWidth) + left(workload.group, 9) + "  " + workload.summary + "\n";
  }
  return json ? dump(list) : table;
}

}  // namespace flexattn::bench
