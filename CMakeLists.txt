# Builds one pybind11 module, chosen by TAE_MODULE. setup.py runs this once for each, so that they fail apart.
# None includes a torch header: they take addresses and sizes, and one build serves every torch version.
cmake_minimum_required(VERSION 3.25)
set(TAE_MODULE _cpu CACHE STRING "_cpu, _scoring or _cuda")
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(tae_fast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

if(TAE_MODULE STREQUAL "_cuda")
  add_subdirectory(csrc/cuda)
elseif(TAE_MODULE STREQUAL "_scoring")
  add_subdirectory(csrc/cpu/scoring)
else()
  add_subdirectory(csrc/cpu)
endif()
