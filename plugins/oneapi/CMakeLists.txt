cmake_minimum_required(VERSION 3.20)
project(tenon_oneapi_driver LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Tenon's oneAPI backend runs on Linux only.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

find_package(Threads REQUIRED)

set(sources
  native/allocator.cc
  native/device.cc
  native/driver.cc
  native/events.cc
  native/gpus.cc
  native/level_zero.cc
  native/module.cc
  native/onednn.cc
  native/onednn_api.cc
  native/onednn_descriptor.cc
  native/onednn_object.cc
  native/onednn_probe.cc
  native/spirv_object.cc
  native/stream.cc)
add_library(tenon_oneapi OBJECT ${sources})
# One file is several times quicker to compile and to lint, and this name keeps the analyser on.
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP UnifiedSource)
set_target_properties(tenon_oneapi PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_include_directories(tenon_oneapi PUBLIC native native/include)
target_link_libraries(tenon_oneapi PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(tenon_oneapi_driver MODULE)
target_link_libraries(tenon_oneapi_driver PRIVATE tenon_oneapi)
target_link_options(tenon_oneapi_driver PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map")
install(TARGETS tenon_oneapi_driver LIBRARY DESTINATION jax_tenon_oneapi)
