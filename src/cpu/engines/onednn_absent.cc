// Stands in for onednn_matmul.cc in a build without oneDNN.

#include "core/check.h"
#include "cpu/engines/onednn_matmul.h"

namespace flexattn::cpu::onednn {

bool available() { return false; }

bool has_amx() { return false; }

void check_room_to_run(int /*threads*/) {}

std::shared_ptr<const Matmul> Matmul::find(const Shape& /*shape*/) {
  fail(ErrorCode::unsupported, "this build of flexattn has no oneDNN");
}

}  // namespace flexattn::cpu::onednn
