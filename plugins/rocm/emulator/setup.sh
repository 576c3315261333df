# The ROCm stand-in, for tools/emulate: a libamdhip64 over an emulator of gfx942 and gfx950.

# The emulator needs LLVM's disassembler, and its tests the assembler and the linker.
llvm_packages=(libllvm22 llvm-22 lld-22)

# Unpacks what the machine lacks of some Debian packages. It needs no root and changes nothing else.
install_debian() {
  command -v apt-get >/dev/null || fail "LLVM 22 is missing. On Debian its packages are ${*:2}."
  local apt=(apt-get -qq -o Dir::State::Lists="$1/apt" -o Dir::Cache="$1/apt" -o Debug::NoLocking=1)
  mkdir -p "$1"/apt/{partial,archives/partial}
  quietly "${apt[@]}" update
  quietly "${apt[@]}" install --yes --reinstall --download-only --no-install-recommends "${@:2}"
  for package in "$1"/apt/archives/*.deb; do dpkg -x "$package" "$1"; done
  rm -r "$1/apt"
}

prepare() {
  grep -qw avx2 /proc/cpuinfo || fail "The ROCm stand-in needs an x86-64 machine with AVX2."
  [[ -x /usr/bin/llvm-mc-22 && -x /usr/bin/ld.lld-22 ]] ||
    provide "$kit/llvm" install_debian "${llvm_packages[@]}"
  [[ -f $kit/standin/build.ninja ]] || quietly cmake -S "$sources" -B "$kit/standin" -G Ninja
  quietly ninja -C "$kit/standin" -j "$(nproc)"
  # Programs that are running keep the library that they loaded.
  install -CD "$kit/standin/libamdhip64.so.7" "$kit/lib/libamdhip64.so.7"
  mkdir -p "$kit/rccl"
  [[ -L $kit/rccl/librccl.so.1 ]] || ln -s ../lib/libamdhip64.so.7 "$kit/rccl/librccl.so.1"
}

activate() {
  export LD_LIBRARY_PATH=$kit/lib:$kit/llvm/usr/lib/x86_64-linux-gnu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export PATH=$PATH:$kit/llvm/usr/bin
  export STANDIN_REPORTS=$reports
  [[ ${STANDIN_RCCL-} == 0 ]] || LD_LIBRARY_PATH=$kit/rccl:$LD_LIBRARY_PATH
  export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME-lo}
}

faults() {
  [[ ! -f $reports/faults ]] || head -n 40 "$reports/faults"
}
