cmake_minimum_required(VERSION 3.20)
project(tenon_rocm_driver LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Tenon's ROCm backend runs on Linux only.")
endif()

set(sources native/arguments.cc native/communicator.cc native/driver.cc native/gpus.cc
  native/hip.cc native/module.cc native/rccl.cc)
add_library(tenon_rocm_driver MODULE ${sources})
# One file is several times quicker to compile and to lint, and this name keeps the analyser on.
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP UnifiedSource)
set_target_properties(tenon_rocm_driver PROPERTIES
  CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
  CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(tenon_rocm_driver PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_include_directories(tenon_rocm_driver PRIVATE native native/include)
target_link_libraries(tenon_rocm_driver PRIVATE ${CMAKE_DL_LIBS})
target_link_options(tenon_rocm_driver PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map")
install(TARGETS tenon_rocm_driver LIBRARY DESTINATION jax_tenon_rocm)
