# Sets up what every native module needs: Python, nanobind, XLA's headers and the core library.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH JAXSCAN_ROOT)
set(CSRC ${JAXSCAN_ROOT}/csrc)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(Threads REQUIRED)

function(ask_python variable code)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${answer} PARENT_SCOPE)
endfunction()

ask_python(nanobind_DIR "import nanobind; print(nanobind.cmake_dir())")
ask_python(JAXLIB_DIR "import jaxlib; print(jaxlib.__path__[0])")
ask_python(JAXLIB_VERSION "import jaxlib.version as v; print(v.__version__)")
find_package(nanobind CONFIG REQUIRED)

include(${CMAKE_CURRENT_LIST_DIR}/operators.cmake)

# ccache finds an object by the content of its sources. pip builds in a new folder each time, so
# that folder is made the base of relative paths.
find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${CMAKE_BINARY_DIR} ${CCACHE})
endif()

# This undoes fast math in CXXFLAGS, under which kernels would lose NaNs.
set(exact_math -fno-fast-math -fno-unsafe-math-optimizations -fno-finite-math-only)
add_compile_options(${exact_math})
add_link_options(${exact_math})
# This avoids a miscompilation, which jaxscan/_runtime/toolchains.py describes.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-delete-null-pointer-checks>)

add_library(jaxscan_core STATIC ${CSRC}/core/view.cc)
target_include_directories(jaxscan_core PUBLIC ${CSRC} ${CMAKE_BINARY_DIR}/include)
# With contraction, one expression could round differently in two kernels.
target_compile_options(jaxscan_core PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -Wall>)

set(CUDA_HOST_SOURCES driver.cc family_plan.cc general_plan.cc launch.cc library.cc plan.cc
                      summary.cc)
list(TRANSFORM CUDA_HOST_SOURCES PREPEND ${CSRC}/cuda/host/)

# scikit-build-core asks for the stable ABI where Python has the GIL. nanobind heeds FREE_THREADED
# only where it does not.
set(python_abi FREE_THREADED)
if(SKBUILD_SABI_COMPONENT)
  set(python_abi STABLE_ABI)
endif()

function(add_backend_module name)
  nanobind_add_module(${name} ${python_abi} NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS
                      NB_DOMAIN jaxscan ${ARGN})
  target_link_libraries(${name} PRIVATE jaxscan_core Threads::Threads ${CMAKE_DL_LIBS})
  target_include_directories(${name} SYSTEM PRIVATE ${JAXLIB_DIR}/include)
  target_compile_definitions(${name} PRIVATE JAXSCAN_JAXLIB_VERSION="${JAXLIB_VERSION}")
endfunction()
