include(../openmp.cmake)
include(instruction_sets.cmake)

pybind11_add_module(_cpu NO_EXTRAS bindings.cpp classify/bindings.cpp)
add_kernels(_cpu SOURCES kernels.cpp classify/kernels.cpp LIBRARIES tae_openmp)
