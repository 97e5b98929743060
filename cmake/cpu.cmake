# Builds jaxscan_native.cpu. Its kernels are compiled for each instruction set, and one set is
# chosen at run time.
set(driver addresses.cc lanes.cc loop.cc plan.cc reduce.cc registry.cc scan.cc sequential.cc
           summary.cc tiling.cc)
list(TRANSFORM driver PREPEND ${CSRC}/cpu/driver/)
add_backend_module(cpu ${CSRC}/ffi/cpu_module.cc ${driver})

set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mbmi2 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  list(JOIN avx2_flags " " avx2_text)
  list(JOIN avx512_flags " " avx512_text)
  target_compile_definitions(cpu PRIVATE JAXSCAN_X86_KERNELS JAXSCAN_AVX2_FLAGS="${avx2_text}"
                                         JAXSCAN_AVX512_FLAGS="${avx512_text}")
endif()

foreach(set IN LISTS instruction_sets)
  foreach(group IN LISTS BUILTIN_GROUPS)
    set(kernels cpu_${set}_${group})
    add_library(${kernels} OBJECT ${CSRC}/cpu/kernels/builtin.cc)
    target_link_libraries(${kernels} PRIVATE jaxscan_core)
    target_compile_definitions(${kernels} PRIVATE JAXSCAN_INSTRUCTION_SET=${set}
                                                  JAXSCAN_BUILTINS_HEADER="builtins/${group}.h")
    # The loops are vectorised by hand, so -O3 would only lengthen the build.
    target_compile_options(${kernels} PRIVATE -O2 ${${set}_flags})
    # GCC 12 warns about its own AVX-512 header.
    target_compile_options(${kernels} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
    target_link_libraries(cpu PRIVATE ${kernels})
  endforeach()
endforeach()

install(TARGETS cpu LIBRARY DESTINATION jaxscan_native)
# Generated operators are compiled against these.
install(DIRECTORY ${CSRC}/core ${CSRC}/cpu ${CSRC}/cuda DESTINATION jaxscan_native/include
        FILES_MATCHING PATTERN "*.h")
