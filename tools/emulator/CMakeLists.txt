# Builds the CUDA kernels and their launch code with the host compiler. __init__.py runs this.
cmake_minimum_required(VERSION 3.24)
project(jaxscan_emulator LANGUAGES CXX)
include(../../cmake/common.cmake)

# include/ comes before csrc/, so its cuda/port.h is the one that the kernels get.
include_directories(include . ${CSRC})
add_compile_options(-O1 -fno-strict-aliasing)

set(address_flags -fsanitize=address,undefined -fno-sanitize-recover=all -g1)
set(thread_flags -fsanitize=thread -g1)
foreach(build plain address thread)
  # The machine is never instrumented: its own bookkeeping passes freely between fibers.
  add_library(machine_${build} OBJECT driver.cc fiber.cc machine.cc memory.cc)
  string(TOUPPER ${build} name)
  target_compile_definitions(machine_${build} PRIVATE JAXSCAN_${name}_SANITIZER)
  target_compile_options(machine_${build} PRIVATE -O2 -Wall)

  add_library(trials_${build} STATIC stress/trial.cc ${CUDA_HOST_SOURCES} ${CSRC}/core/view.cc
              $<TARGET_OBJECTS:machine_${build}>)
  target_compile_options(trials_${build} PUBLIC -ffp-contract=off -Wall ${${build}_flags})
  target_link_options(trials_${build} PUBLIC ${${build}_flags})
  target_link_libraries(trials_${build} PUBLIC ${CMAKE_DL_LIBS})

  add_executable(stress_${build} stress/builtins.cc stress/families.cc stress/far.cc
                 stress/interval.cc stress/main.cc)
  add_executable(faults_${build} stress/faults.cc)
  target_link_libraries(stress_${build} PRIVATE trials_${build})
  target_link_libraries(faults_${build} PRIVATE trials_${build})
endforeach()

set(backend_sources backend.cc ${CUDA_HOST_SOURCES} ${CSRC}/cuda/host/registry.cc)
add_backend_module(jaxscan_sass sass_module.cc ${backend_sources})
add_backend_module(jaxscan_emulator module.cc ${backend_sources})
target_link_libraries(jaxscan_sass PRIVATE machine_plain)
target_link_libraries(jaxscan_emulator PRIVATE machine_plain)
foreach(group IN LISTS BUILTIN_GROUPS)
  add_library(kernels_${group} OBJECT builtins.cc)
  target_compile_definitions(kernels_${group} PRIVATE JAXSCAN_BUILTINS_HEADER="builtins/${group}.h")
  target_link_libraries(kernels_${group} PRIVATE jaxscan_core)
  target_link_libraries(jaxscan_emulator PRIVATE kernels_${group})
endforeach()
