cmake_minimum_required(VERSION 3.20)
project(tenon_template LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

pybind11_add_module(_driver NO_EXTRAS native/bindings.cc native/driver.cc)
target_include_directories(_driver PRIVATE native/include)
target_link_libraries(_driver PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _driver LIBRARY DESTINATION jax_tenon_template)
