# The stand-in. setup.sh builds it, with KIT as the folder of the packages that it installed.
cmake_minimum_required(VERSION 3.20)
project(tenon_oneapi_standin LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-O1 -Wall -Wextra -Wno-missing-field-initializers)
include_directories(SYSTEM ${KIT}/headers/usr/include ${KIT}/conda/include)

# The loader wants every table. Those that the stand-in does not fill get a function that does nothing.
file(STRINGS ${KIT}/conda/lib/libze_loader.so.1 tables REGEX "^ze[rst]?Get[A-Za-z]+ProcAddrTable$")
list(REMOVE_DUPLICATES tables)
list(TRANSFORM tables REPLACE "(.+)"
  "extern \"C\" [[gnu::weak, gnu::visibility(\"default\")]] int \\1() { return 0@END@ }")
list(JOIN tables "\n" stubs)
set(END ";")
file(CONFIGURE OUTPUT empty_tables.cc CONTENT "${stubs}\n" @ONLY)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS matrix.cl)
file(READ matrix.cl matrix_source)
file(CONFIGURE OUTPUT matrix.cl.inc CONTENT "R\"cl(@matrix_source@)cl\"\n" @ONLY)

add_library(ze_standin MODULE
  abi_check.cc
  devices.cc
  memory.cc
  modules.cc
  opencl.cc
  queues.cc
  report.cc
  spirv.cc
  ${CMAKE_BINARY_DIR}/empty_tables.cc)
target_include_directories(ze_standin PRIVATE ${CMAKE_BINARY_DIR})
target_compile_definitions(ze_standin PRIVATE CL_TARGET_OPENCL_VERSION=300)
# Linked directly, so that no OpenCL driver of the machine's can be picked instead.
target_link_libraries(ze_standin PRIVATE ${KIT}/opencl/lib/libintelocl.so)
target_link_options(ze_standin PRIVATE "LINKER:-z,nodelete" "LINKER:--disable-new-dtags")

add_library(dnnl_standin MODULE onednn_api_check.cc onednn_shim.cc)
set_target_properties(dnnl_standin PROPERTIES CXX_VISIBILITY_PRESET default)
target_include_directories(dnnl_standin SYSTEM PRIVATE ${KIT}/onednn/include)
target_link_libraries(dnnl_standin PRIVATE
  ${KIT}/onednn/lib/libdnnl.so ${KIT}/conda/lib/libze_loader.so.1)
