#!/usr/bin/env bash
# Usage: installed.sh static|shared
#
# Installs, moves the prefix, builds consumers against it in every way, and checks cpack's packages.
# shellcheck source=tests/package/common.sh
source "$(dirname "$0")/common.sh"

kind=$1
shared=0
[[ $kind == static ]] || shared=1

tree=$BUILD
tool=$TOOL
if [[ $shared != "$SHARED" ]]; then
  tree=$work/tree
  tool=0
  configure -S "$root" -B "$tree" "-DBUILD_SHARED_LIBS=$shared" "-DCMAKE_BUILD_TYPE=$CONFIG" \
    -DFLEXATTN_BUILD_TOOL=OFF "${library_options[@]}"
  quietly cmake --build "$tree" --config "$CONFIG"
fi
quietly cmake --install "$tree" --config "$CONFIG" --prefix "$work/first"
mv first moved
prefix=$work/moved
lib=$prefix/$LIBDIR

reject "the package" "$(cat "$lib"/cmake/flexattn/* "$lib"/pkgconfig/*)" \
  "$work|$root/(include|src)|$BUILD"
quietly diff -r "$root/include/flexattn" "$prefix/include/flexattn"
if ((tool)); then
  expect "the tool's version" "$("$prefix/bin/flexattn" --version)" "$VERSION"
fi

if ((shared)); then
  soname=libflexattn.so.${VERSION%%.*}
  [[ $VERSION != 0.* ]] || soname=libflexattn.so.${VERSION%.*}
  expect "the library" "$(readelf -d "$lib/$soname")" "SONAME.*\[$soname\]"

  # Each is a C function, or lies in the namespace flexattn but in none of its private parts.
  symbols=$(nm -D --defined-only --format=posix "$lib/$soname" | cut -d' ' -f1 | sort)
  reject "the exports" "$(grep -vE '^(flexattn_|_Z(N|NK|T[ISV]N)8flexattn)' <<<"$symbols")" .
  private='core|io|expr|mask|cache|plan|cpu|cuda|reference|dispatch|weights|capi|N_[A-Z0-9_]+'
  reject "the exports" "$(c++filt <<<"$symbols" | sed 's/(.*//')" "flexattn::($private|\w+::State)::"
  declared=$(grep -ohE 'FLEXATTN_API [^(]*' "$prefix"/include/flexattn/c/*.h | grep -oE '\w+$')
  quietly diff <(sort <<<"$declared") <(grep '^flexattn_' <<<"$symbols")
fi

for language in CXX C; do
  configure -S consumer -B "by-cmake-$language" "-DLANGUAGE=$language" -DMETHOD=find_package \
    "-Dflexattn_ROOT=$prefix"
  quietly cmake --build "by-cmake-$language"
  check_consumer "$language" "$(find "by-cmake-$language" -type f -name server)"
done

export PKG_CONFIG_PATH=$lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
expect "pkg-config's version" "$(pkg-config --modversion flexattn)" "^$VERSION$"
read -ra cflags <<<"$(pkg-config --cflags flexattn)"
quietly "$CXX" -std=c++20 -c consumer/main.cc -o CXX.o "${cflags[@]}"
quietly "${CC:-cc}" -std=c99 -c consumer/main.c -o C.o "${cflags[@]}"
for form in --libs "--libs --static"; do
  # shellcheck disable=SC2086  # The form is one or two words.
  read -ra libs <<<"$(pkg-config $form flexattn) -Wl,-rpath,$lib"
  quietly "$CXX" CXX.o -o by-pkg-config "${libs[@]}"
  check_consumer CXX ./by-pkg-config
  quietly "${CC:-cc}" C.o -o by-pkg-config "${libs[@]}"
  check_consumer C ./by-pkg-config
done
needed=$(readelf -d by-pkg-config)
if ((shared)); then
  expect "the consumer" "$needed" "NEEDED.*\[$soname\]"
else
  reject "the consumer" "$needed" "NEEDED.*libflexattn"
  # The commands of docs/installing.md.
  cp consumer/main.cc server.cc
  cp consumer/main.c server.c
  script=$(<"$BUILD/tests/docs/blocks/installing_2.sh")
  quietly bash -ec "${script//\/opt\/flexattn\/lib\/pkgconfig/$PKG_CONFIG_PATH}"
  check_consumer C ./a.out
fi

# Each package holds what was installed.
files() { (cd "$1" && find . ! -type d | sort); }
quietly cpack --config "$tree/CPackConfig.cmake" -C "$CONFIG" -B packages
mkdir tarball
tar -xf packages/flexattn-"$VERSION"-*.tar.gz -C tarball --strip-components=1
quietly diff <(files "$prefix") <(files tarball)

if ! command -v dpkg-shlibdeps >/dev/null; then
  echo "Without dpkg-shlibdeps, no .deb was made"
  exit 0
fi
deb=$(echo packages/flexattn_"$VERSION"_*.deb)
dpkg-deb -x "$deb" deb
quietly diff <(files "$prefix") <(files deb/usr)
depends=$(dpkg-deb -f "$deb" Depends)
wanted=()
if ((shared || tool)); then
  wanted+=('libc6 \(>=' 'libstdc\+\+6' 'libg?omp[0-9]')
fi
if ((shared)); then
  expect "the package's postinst" "$(dpkg-deb -I "$deb" postinst)" ldconfig
  ((!ONEDNN)) || wanted+=('libdnnl[0-9]')
else
  wanted+=(libhwy-dev 'libstdc\+\+[-0-9]*-dev')
  ((!ONEDNN)) || wanted+=(libdnnl-dev)
fi
for package in "${wanted[@]}"; do
  expect Depends "$depends" "$package"
done
