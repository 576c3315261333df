# The stand-in libamdhip64. setup.sh builds it.
cmake_minimum_required(VERSION 3.20)
project(tenon_rocm_standin LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-O1 -march=x86-64-v3 -fno-math-errno -fno-trapping-math
  -Wall -Wextra -Wno-missing-field-initializers)

# The loops over lanes, in which the time goes.
set(hot isa/conversions.cc isa/integers.cc isa/lds.cc isa/matrix.cc isa/memory.cc isa/reals.cc
  isa/dispatch.cc isa/vector.cc isa/wave.cc)
set(fast -O2 -ftree-vectorize)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND fast -fvect-cost-model=dynamic --param=vect-epilogues-nomask=0)
endif()
set_source_files_properties(${hot} PROPERTIES COMPILE_OPTIONS "${fast}")

add_library(amdhip64 SHARED
  ${hot}
  devices.cc
  isa/address_space.cc
  isa/code_object.cc
  isa/control.cc
  isa/cross_lane.cc
  isa/floats.cc
  isa/metadata.cc
  isa/scalar.cc
  isa/syntax.cc
  isa/transfer.cc
  memory.cc
  modules.cc
  rccl/calls.cc
  rccl/exchange.cc
  report.cc
  streams.cc)
set_target_properties(amdhip64 PROPERTIES SOVERSION 7)
target_link_libraries(amdhip64 PRIVATE ${CMAKE_DL_LIBS})
target_link_options(amdhip64 PRIVATE "LINKER:-z,nodelete" "LINKER:-z,defs")
