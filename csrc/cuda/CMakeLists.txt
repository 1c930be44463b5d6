# Builds the module tae_fast._cuda. That needs nvcc, but no GPU, no driver and no torch.
include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)

if(CMAKE_CUDA_COMPILER)
  set(nvcc ${CMAKE_CUDA_COMPILER})
elseif(DEFINED ENV{CUDACXX})
  get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS flags) # CMake reads the flags for itself.
else()
  find_program(TAE_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  set(nvcc ${TAE_NVCC})
  set(CMAKE_CUDA_COMPILER ${TAE_NVCC})
endif()
if(NOT nvcc)
  message(FATAL_ERROR "nvcc was not found.")
endif()
execute_process(COMMAND ${nvcc} --list-gpu-arch OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" known "${known}")
tae_cuda_architectures("$ENV{TORCH_CUDA_ARCH_LIST}" "${known}" CMAKE_CUDA_ARCHITECTURES)
enable_language(CUDA)

# NO_EXTRAS turns off link-time optimisation, in which nvcc's objects cannot take part.
pybind11_add_module(
  _cuda NO_EXTRAS bindings.cpp check.cu pool.cu pool_backward.cu probe.cu score.cu score_backward.cu vectors.cu
)
set_target_properties(
  _cuda
  PROPERTIES CUDA_STANDARD 17
             CUDA_STANDARD_REQUIRED ON
             CUDA_VISIBILITY_PRESET hidden
             CUDA_RUNTIME_LIBRARY Static # The module then imports even where there is no driver.
)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # This hides the symbols of our copy of the CUDA runtime, so that it and torch's copy never bind to each other.
  target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
endif()
