# Builds jaxscan_native.cuda, which holds the handlers. They are plain C++, and need no CUDA toolkit.
add_backend_module(cuda ${CSRC}/ffi/cuda_module.cc ${CUDA_HOST_SOURCES} ${CSRC}/cuda/host/libcuda.cc
                   ${CSRC}/cuda/host/registry.cc)
install(TARGETS cuda LIBRARY DESTINATION jaxscan_native)

# The rest compiles the built-in kernels ahead of time, if there is an nvcc. For any GPU that this
# leaves out, NVRTC compiles each kernel when it is first used.
set(default_cuda AUTO)
if(DEFINED ENV{JAXSCAN_CUDA})
  set(default_cuda $ENV{JAXSCAN_CUDA})
endif()
set(JAXSCAN_CUDA ${default_cuda} CACHE STRING "Compile CUDA kernels with nvcc: ON, OFF or AUTO")
string(TOUPPER "${JAXSCAN_CUDA}" JAXSCAN_CUDA)
if(NOT JAXSCAN_CUDA MATCHES "^(AUTO|ON|OFF|1|0)$")
  message(FATAL_ERROR "JAXSCAN_CUDA must be ON, OFF or AUTO, not '${JAXSCAN_CUDA}'.")
elseif(NOT JAXSCAN_CUDA)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80 90)
endif()
include(CheckLanguage)
check_language(CUDA)
set(cuda_version 0)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
  if(nvcc_version MATCHES "release ([0-9]+)\\.([0-9]+)")
    math(EXPR cuda_version "1000 * ${CMAKE_MATCH_1} + 10 * ${CMAKE_MATCH_2}")
  endif()
endif()
if(cuda_version LESS 12000)
  set(missing "Found no working nvcc 12 or later. Put one on PATH, or name it in CUDACXX.")
  if(NOT JAXSCAN_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "JAXSCAN_CUDA is ${JAXSCAN_CUDA}. ${missing}")
  endif()
  message(STATUS "CUDA kernels will be compiled at run time. ${missing}")
  return()
endif()

# This defines the lists that `native`, `all` and `all-major` stand for.
enable_language(CUDA)
set(architectures ${CMAKE_CUDA_ARCHITECTURES})
if(architectures MATCHES "^(native|all|all-major)$")
  string(MAKE_C_IDENTIFIER ${architectures} suffix)
  string(TOUPPER ${suffix} suffix)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES_${suffix}})
endif()
string(REGEX MATCHALL "[0-9]+" architectures "${architectures}")
list(REMOVE_DUPLICATES architectures)

separate_arguments(user_flags NATIVE_COMMAND "${CMAKE_CUDA_FLAGS}")
set(nvcc ${CMAKE_CUDA_COMPILER} -fmad=false ${user_flags})
if(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND nvcc -ccbin ${CMAKE_CUDA_HOST_COMPILER})
endif()
set(compile_to_ptx ${nvcc} -ptx -std=c++20 -I${CSRC})
# ccache caches only a command that has -c. nvcc 13 is known to make the same PTX with it.
if(CMAKE_CXX_COMPILER_LAUNCHER AND cuda_version GREATER_EQUAL 13000)
  set(compile_to_ptx ${CMAKE_CXX_COMPILER_LAUNCHER} ${compile_to_ptx} -c)
endif()

# Making PTX is two thirds of nvcc's work. The kernels use nothing that came after this
# architecture, so its PTX is made once, and assembled for all the later ones too.
set(newest_ptx 80)

set(source ${CSRC}/cuda/kernels/builtin.cu)
foreach(name IN LISTS BUILTINS)
  foreach(dtype type IN ZIP_LISTS ${name}_dtypes ${name}_types)
    foreach(architecture IN LISTS architectures)
      set(virtual ${architecture})
      if(virtual GREATER newest_ptx)
        set(virtual ${newest_ptx})
      endif()
      set(ptx ${name}.${dtype}.compute_${virtual}.ptx)
      if(NOT ptx IN_LIST ptx_files)
        list(APPEND ptx_files ${ptx})
        add_custom_command(
          OUTPUT ${ptx}
          COMMAND ${compile_to_ptx} -arch=compute_${virtual} "-DJAXSCAN_OPERATOR=${type}"
                  "-DJAXSCAN_OPERATOR_HEADER=<${${name}_header}>"
                  -DJAXSCAN_ENTRY=jaxscan_${name}_${dtype} -MD -MF ${ptx}.d -o ${ptx} ${source}
          DEPENDS ${source}
          DEPFILE ${CMAKE_BINARY_DIR}/${ptx}.d
          VERBATIM)
      endif()

      # jaxscan/_runtime/cuda.py reads all that it needs to know of a cubin from the file's name.
      set(cubin ${name}.${dtype}.sm_${architecture}.cuda_${cuda_version}.cubin)
      set(ptxas_flags -warn-spills)
      # At the default level of 5, ptxas 13.0 spills this kernel's carry, and only for sm_80.
      if("${name}.${dtype}.${architecture}" STREQUAL "recurrence_adjoint.float32.80")
        string(APPEND ptxas_flags ",--register-usage-level=3")
      endif()
      add_custom_command(
        OUTPUT ${cubin}
        COMMAND ${nvcc} -cubin -Xptxas=${ptxas_flags} -arch=sm_${architecture} -o ${cubin} ${ptx}
        DEPENDS ${CMAKE_BINARY_DIR}/${ptx}
        VERBATIM)
      list(APPEND cubins ${CMAKE_BINARY_DIR}/${cubin})
    endforeach()
  endforeach()
endforeach()
add_custom_target(cubins ALL DEPENDS ${cubins})
install(FILES ${cubins} DESTINATION jaxscan_native/cubins)
