# Turns whatever torch accepts in TORCH_CUDA_ARCH_LIST, such as "8.0 8.6;9.0+PTX", "Ampere+Tegra" or "native", into
# CUDA_ARCHITECTURES. `known` lists the architectures that this nvcc can build, as in "75;80;90".
function(tae_cuda_architectures listed known result)
  set(default "7.5 8.0 9.0+PTX") # Code for 8.0 also runs on 8.6, 8.7 and 8.9.
  string(STRIP "${listed}" listed)
  # "native" asks for this machine's cards. A machine that has none, such as a container that builds, gets the default.
  if(listed MATCHES "^(native|Auto)$")
    execute_process(
      COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
      OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET
    )
    set(listed "")
    if(NOT failed)
      string(REGEX MATCHALL "[0-9]+\\.[0-9]" listed "${cards}")
      list(TRANSFORM listed APPEND "+PTX")
    endif()
  endif()
  if(listed MATCHES "^(Common|All)?$")
    set(listed "${default}")
  endif()
  # The names of generations are replaced in this order, so "Kepler+Tesla" must come before "Kepler".
  foreach(
    meaning IN ITEMS "Kepler+Tesla=3.7" "Kepler=3.5+PTX" "Maxwell+Tegra=5.3" "Maxwell=5.0 5.2+PTX" "Pascal=6.0 6.1+PTX"
    "Volta+Tegra=7.2" "Volta=7.0+PTX" "Turing=7.5+PTX" "Ampere+Tegra=8.7" "Ampere=8.0 8.6+PTX" "Ada=8.9+PTX"
    "Hopper=9.0+PTX" "Blackwell+Tegra=11.0" "Blackwell=10.0 10.3 12.0 12.1+PTX"
  )
    string(REGEX MATCH "(.*)=(.*)" meaning "${meaning}")
    string(REPLACE "${CMAKE_MATCH_1}" "${CMAKE_MATCH_2}" listed "${listed}")
  endforeach()

  list(SORT known COMPARE NATURAL)
  list(GET known -1 newest)
  string(REGEX MATCHALL "[^ ;,]+" entries "${listed}")
  set(architectures "")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9])([af]?)(\\+PTX)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST holds \"${entry}\"; expected entries such as 8.6 or 9.0+PTX.")
    endif()
    set(number "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    if(number IN_LIST known)
      list(APPEND architectures "${number}${CMAKE_MATCH_3}-real")
      if(CMAKE_MATCH_4)
        list(APPEND architectures "${number}${CMAKE_MATCH_3}-virtual")
      endif()
    elseif(number GREATER newest) # For a card that is newer than nvcc, the driver compiles PTX.
      list(APPEND architectures "${newest}-virtual")
    else()
      message(WARNING "This nvcc cannot build for ${entry} of TORCH_CUDA_ARCH_LIST, which is left out.")
    endif()
  endforeach()
  if(NOT architectures)
    message(FATAL_ERROR "This nvcc can build for nothing in TORCH_CUDA_ARCH_LIST (${listed}). It knows ${known}.")
  endif()
  list(REMOVE_DUPLICATES architectures)
  set(${result} "${architectures}" PARENT_SCOPE)
endfunction()
