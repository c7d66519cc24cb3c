# shellcheck shell=bash
# What the emulated runs share. Each builds in a folder of its own, and needs Debian's packages.

set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$here/../.." && pwd)

# The tests that are quick enough on an emulator.
export small_tests='Dispatch.*:Accuracy.TileEdges:Accuracy.SmallProblemsWithMods'
small_tests+=':Mods.EveryFloatOperation:Mods.IntegersFollowPythonIn64Bits'
small_tests+=':Accuracy.WeighingOverlaps*:Ragged.DecodesTheHeads*'
small_tests+=':Ragged.IgnoresUnusedSlotsAndFreedPages:DearMods.KeysAndValues*'
export small_gradient_tests='Gradients.TileEdges*:Gradients.KnownValues:Gradients.EmptyRows*:Dropout.Matches*'

# need GROUP: installs that group of packages as `make test` does.
need() { bash "$root/third_party/install_packages.sh" build test "$1"; }

# unpack ARCH FOLDER PACKAGE...: downloads Debian packages and unpacks them into FOLDER, once. A
# metapackage stands for its first dependency. The package lists are private to the download, so
# the system needs no foreign architecture.
unpack() {
  local arch=$1 folder=$2 package
  shift 2
  [[ -d $folder ]] && return
  local temp=$folder.partial
  rm -rf "$temp"
  mkdir -p "$temp/lists/partial"
  local apt=(-o "APT::Architecture=$arch" -o "APT::Architectures=$arch" -o APT::Sandbox::User=
    -o "Dir::State::Lists=$temp/lists" -o "Dir::Cache=$temp" -o Dir::State::status=/dev/null)
  # An unrelated source that fails must not stop this; a missing package still does.
  apt-get "${apt[@]}" -qq update || true
  for package in "$@"; do
    if apt-cache "${apt[@]}" show "$package" | grep -E '^Description.*meta-?package' >/dev/null; then
      package=$(apt-cache "${apt[@]}" depends "$package" | awk '/Depends:/ && !n++ { print $2 }')
    fi
    (cd "$temp" && apt-get "${apt[@]}" -qq download "$package")
  done
  for package in "$temp"/*.deb; do
    dpkg-deb -x "$package" "$temp/files"
  done
  mv "$temp/files" "$folder"
  rm -rf "$temp"
}

# build FOLDER CMAKE_OPTION...: builds the test programs of the kernels under FOLDER/tests.
build() {
  local folder=$1
  shift
  cmake -S "$root" -B "$folder" -G Ninja --log-level=WARNING -DFLEXATTN_BUILD_TESTS=ON \
    -DFLEXATTN_BUILD_TOOL=OFF -DFLEXATTN_WITH_ONEDNN=OFF -DFLEXATTN_WITH_HWLOC=OFF "$@"
  cmake --build "$folder" --target core_test cpu_test dispatch_test gradients_test linear_test layer_test
}
