#pragma once

#include <cstdint>
#include <optional>

#include "flexattn/ragged.h"
#include "plan/checks.h"

namespace flexattn::plan {

// A batch's page table, with what its rows leave out. It views the batch.
class PageTable {
 public:
  PageTable(const RaggedBatch& batch, std::int64_t requests, std::int64_t pages,
            std::int64_t page_size);

  // The page that holds a request's keys from `number * page_size` on. Throws if it has none.
  std::int64_t page(std::int64_t request, std::int64_t number) const;

 private:
  const RaggedBatch& batch_;
  std::int64_t pages_;
  std::int64_t page_size_;
  std::optional<Integers> first_positions_;
  std::optional<Integers> skipped_pages_;
};

}  // namespace flexattn::plan
