# The oneAPI stand-in, for tools/emulate: the real Level Zero loader and its validation layer, over a
# test driver that runs SPIR-V on Intel's OpenCL runtime for CPUs.

conda_packages=(level-zero=1.33 opencl-headers)
opencl_wheels=(intel-opencl-rt==2026.2.1 intel-cmplr-lib-rt==2026.2.1)

# conda-forge has the loader without its headers.
install_headers() {
  if [[ -f /usr/include/level_zero/ze_ddi.h ]]; then
    mkdir -p "$1/usr/include"
    ln -s /usr/include/level_zero "$1/usr/include/"
    return
  fi
  command -v apt-get >/dev/null || fail "Level Zero's headers are missing from /usr/include/level_zero."
  # With package lists of its own, apt needs no root and changes nothing on the machine.
  local apt=(apt-get -qq -o Dir::State::Lists="$1/lists" -o Dir::Cache="$1/lists")
  mkdir -p "$1/lists/partial"
  quietly "${apt[@]}" update
  quietly env --chdir="$1" "${apt[@]}" download "$2"
  dpkg -x "$1"/*.deb "$1"
  rm -r "$1"/*.deb "$1/lists"
}

prepare() {
  [[ $(uname -m) == x86_64 ]] || fail "Intel's OpenCL runtime needs an x86-64 machine."
  provide "$kit/conda" install_conda "${conda_packages[@]}"
  provide "$kit/opencl" install_wheels "${opencl_wheels[@]}"
  provide "$kit/onednn" install_conda onednn=3.13
  provide "$kit/headers" install_headers libze-dev
  [[ -f $kit/standin/build.ninja ]] || quietly cmake -S "$sources" -B "$kit/standin" -G Ninja -DKIT="$kit"
  quietly ninja -C "$kit/standin"
}

activate() {
  export LD_LIBRARY_PATH=$kit/conda/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export ZE_ENABLE_ALT_DRIVERS=$kit/standin/libze_standin.so
  export ZE_ENABLE_VALIDATION_LAYER=1 ZE_ENABLE_PARAMETER_VALIDATION=1 ZEL_ENABLE_BASIC_LEAK_CHECKER=1
  # The layer logs what it rejects only at this level.
  export ZEL_ENABLE_LOADER_LOGGING=1 ZEL_LOADER_LOGGING_LEVEL=trace ZEL_LOADER_LOG_PATTERN=%v
  export ZEL_LOADER_LOG_DIR=$reports
  export STANDIN_REPORTS=$reports
  export STANDIN_ONEDNN=$kit/standin/libdnnl_standin.so # for TENON_ONEDNN
}

faults() {
  # What a device may answer to a correct call. Any other error is the caller's.
  local fair='DEVICE_LOST|OUT_OF_|BUILD_FAILURE|NATIVE_BINARY|GROUP_SIZE|UNAVAILABLE|UNINITIALIZED'
  cd "$reports"
  grep -sh '^ERROR (ZE_RESULT_ERROR' ze_loader.log | grep -Ev "^ERROR \([A-Z_]*($fair)" | head -n 20 || true
  grep -sh '' ./*.misuse || true
  grep -sh LEAK ./*.leaks || true
}
