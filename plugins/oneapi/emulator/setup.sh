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
  mkdir -p "$1"
  (cd "$1" && apt-get download -qq "$2" 2>/dev/null && dpkg -x ./*.deb . && rm ./*.deb) ||
    fail "Level Zero's headers are missing. Install them, as $2, or run apt-get update."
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
  export STANDIN_REPORTS=$reports
  export STANDIN_ONEDNN=$kit/standin/libdnnl_standin.so # for TENON_ONEDNN
}

faults() {
  find "$reports" -name '*.misuse' -exec cat {} +
  find "$reports" -name '*.leaks' -exec grep -h 'LEAK' {} + || true
}
