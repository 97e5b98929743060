cmake_minimum_required(VERSION 3.24)
if(CMAKE_HOST_WIN32 OR CMAKE_SYSTEM_NAME STREQUAL Windows)
  message(FATAL_ERROR "jaxscan does not build on Windows. Install it under WSL 2, on Linux or on macOS.")
endif()
project(jaxscan LANGUAGES CXX)

include(cmake/common.cmake)
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
