include(../instruction_sets.cmake)
find_package(Threads REQUIRED)

pybind11_add_module(_scoring NO_EXTRAS bindings.cpp)
target_link_libraries(_scoring PRIVATE Threads::Threads)
add_kernels(_scoring SOURCES kernels.cpp)
