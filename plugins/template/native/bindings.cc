// The extension module that holds the driver. Python and Tenon see the same chip through it.
#include <pybind11/pybind11.h>

#include "simulator.h"

PYBIND11_MODULE(_driver, module) {
  module.def("bytes_in_use", [] { return simulator::bytes_in_use.load(); });
  module.def("kernels_run", [] { return simulator::kernels_run.load(); });
}
