#pragma once

// Results as text.

#include <span>
#include <string>

#include "bench/measure.h"
#include "bench/scaling.h"
#include "bench/simulate.h"
#include "bench/workloads.h"

namespace flexattn::bench {

struct Result {
  Workload workload;
  Fields description;
  Measurement measurement;
};

std::string table_header();
// A neighbour is compared with its listed workload, if that is among `all`.
std::string table_row(const Result& result, std::span<const Result> all);

// A list with one object for each result. A number that is not finite becomes null.
std::string to_json(std::span<const Result> results, const Execution& execution);
std::string to_json(const Fields& fields);

struct Simulated {
  std::string name;
  Simulation simulation;
};

std::string simulation_header();
std::string table_row(const Simulated& result);
std::string to_json(std::span<const Simulated> results);

std::string scaling_header();
std::string table_rows(const Scaling& scaling);
std::string to_json(std::span<const Scaling> results);

// Names, groups, targets and problems: a table, or a JSON list.
std::string list_workloads(std::span<const Workload> workloads, bool json);

}  // namespace flexattn::bench
