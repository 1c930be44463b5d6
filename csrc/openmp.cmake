# How a module's parallel loops find their threads. torch ships an OpenMP runtime and has loaded it before us. A second
# one would keep a second pool of threads, which competes with the first for the cores, or would abort the process.
add_library(tae_openmp INTERFACE)
if(APPLE)
  # Two copies of LLVM's runtime abort the process, so nothing is even looked for: the loops run on one thread.
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Compiled, but not linked: the calls bind to torch's runtime on import, and a wheel has no library to bundle.
  target_compile_options(tae_openmp INTERFACE -fopenmp)
else()
  # Clang's code cannot call GCC's runtime, which is the one that torch ships on Linux. The two can share a process.
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(tae_openmp INTERFACE OpenMP::OpenMP_CXX)
  endif()
endif()
