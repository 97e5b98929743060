# Turns the list in builtins.cmake into headers for the C++ compiler.
#
# builtins/GROUP.h has the operators of one header, and builtins/all.h has them all. Each defines the
# macro JAXSCAN_BUILTINS(X), which calls X(name, header, C++ type) for every type of its operators.
# Kernels are compiled a group at a time, so a new header does not rebuild the others.

set(scalar_float32 float)
set(scalar_float64 double)
set(scalar_complex64 Complex<float>)
set(scalar_complex128 Complex<double>)
set(scalar_int32 i32)
set(scalar_int64 i64)
set(scalar_uint32 u32)
set(scalar_uint64 u64)

# Writes builtins/FILE.h, for the operators that are named after `file`.
function(write_builtins_header file)
  foreach(name IN LISTS ARGN)
    string(APPEND includes "#include \"${${name}_header}\"\n")
    foreach(type IN LISTS ${name}_types)
      string(APPEND entries " X(\"${name}\", \"${${name}_header}\", ${type})")
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT ${CMAKE_BINARY_DIR}/include/builtins/${file}.h @ONLY
       CONTENT "#pragma once\n@includes@#define JAXSCAN_BUILTINS(X)@entries@\n")
endfunction()

# Appends to BUILTINS, BUILTIN_GROUPS and GROUP_members. Sets NAME_header, NAME_dtypes and
# NAME_types, which has the C++ types.
macro(add_builtin name template header)
  list(APPEND BUILTINS ${name})
  set(${name}_header core/operators/${header})
  foreach(dtype ${ARGN})
    if(NOT DEFINED scalar_${dtype})
      message(FATAL_ERROR "The built-in operator ${name} has the unknown type ${dtype}.")
    endif()
    list(APPEND ${name}_types "${template}<${scalar_${dtype}}>")
    string(REPLACE uint int kernel_dtype ${dtype})  # One kernel serves both kinds of integer.
    list(APPEND ${name}_dtypes ${kernel_dtype})
  endforeach()
  get_filename_component(group ${header} NAME_WE)
  list(APPEND BUILTIN_GROUPS ${group})
  list(APPEND ${group}_members ${name})
endmacro()

include(${CMAKE_CURRENT_LIST_DIR}/builtins.cmake)
write_builtins_header(all ${BUILTINS})
list(REMOVE_DUPLICATES BUILTIN_GROUPS)
foreach(group IN LISTS BUILTIN_GROUPS)
  write_builtins_header(${group} ${${group}_members})
endforeach()
