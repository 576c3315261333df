# The TPU stand-in, for tools/emulate: the forwarding code over Tenon's own CPU library, with the
# kernels in Pallas's interpret mode. STANDIN_TPU names the chip whose tiles they take.

prepare() { :; }

activate() {
  export STANDIN_TPU=${STANDIN_TPU:-7x}
}

faults() { :; }
