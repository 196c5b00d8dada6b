cmake_minimum_required(VERSION 3.18)
project(pagefold LANGUAGES CXX)

option(PAGEFOLD_WERROR "Fail on compiler warnings, and on kernel code that leaks out of its instruction set" OFF)
option(PAGEFOLD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(PAGEFOLD_IMITATE "For tests: imitate AVX-512 BF16 and AMX in software" OFF)
set(PAGEFOLD_ISAS "" CACHE STRING "The instruction sets to build, if not all that the target has")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Kernels ask for each fused multiply-add, so that rounding does not depend on what the compiler inlines.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-strict-aliasing -fno-math-errno)
if(PAGEFOLD_WERROR)
  add_compile_options(-Werror)
endif()
if(PAGEFOLD_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  add_compile_definitions(PAGEFOLD_SANITIZE _GLIBCXX_ASSERTIONS)
  add_link_options(${sanitizers})
endif()
include_directories(csrc)

add_library(pagefold_cpu MODULE
  csrc/api.cpp csrc/checks.cpp csrc/interrupts.cpp csrc/isa.cpp csrc/rows.cpp csrc/run.cpp csrc/schedule.cpp
  csrc/copy_slots.cpp csrc/mass.cpp csrc/prefixes.cpp csrc/radix_tree.cpp csrc/sharing.cpp csrc/sparse.cpp csrc/threads.cpp
  csrc/indices/gather.cpp csrc/indices/page_list.cpp csrc/indices/slices.cpp csrc/indices/window_slots.cpp
  csrc/indices/token_facts.cpp csrc/indices/token_rows.cpp csrc/indices/entries.cpp csrc/indices/best_entries.cpp
  csrc/indices/new_tokens.cpp)
find_package(Threads REQUIRED)
target_link_libraries(pagefold_cpu PRIVATE Threads::Threads)
set_target_properties(pagefold_cpu PROPERTIES PREFIX "lib" SUFFIX ".so")
install(TARGETS pagefold_cpu LIBRARY DESTINATION pagefold/_backends/cpu)

# Compiles the one kernel source into the namespace pagefold::<isa>, if the target is of this family. Further arguments
# are compiler flags.
# The source does its own unrolling and vectorising, so -O3 only makes it larger and slower to build.
function(add_kernels family isa vector_bits)
  if(NOT ${family} OR (PAGEFOLD_ISAS AND NOT isa IN_LIST PAGEFOLD_ISAS))
    set_property(SOURCE csrc/isa.cpp APPEND PROPERTY COMPILE_DEFINITIONS PAGEFOLD_BUILT_${isa}=0)
    return()
  endif()
  set_property(SOURCE csrc/isa.cpp APPEND PROPERTY COMPILE_DEFINITIONS PAGEFOLD_BUILT_${isa}=1)
  add_library(${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE PAGEFOLD_ISA=${isa} PAGEFOLD_VECTOR_BITS=${vector_bits})
  target_compile_options(${isa} PRIVATE ${ARGN} $<$<CONFIG:Release>:-O2>)
  target_link_libraries(pagefold_cpu PRIVATE ${isa})
  if(PAGEFOLD_WERROR)
    add_custom_command(TARGET pagefold_cpu PRE_LINK VERBATIM
      COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa} -DOBJECT=$<TARGET_OBJECTS:${isa}>
              -P ${PROJECT_SOURCE_DIR}/csrc/check_symbols.cmake)
  endif()
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" X86)
check_cxx_symbol_exists(__aarch64__ "" ARM)
set(ANY ON)

set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(bf16_flags ${avx512_flags} -mavx512vbmi -mavx512bf16 -DPAGEFOLD_BF16_DOT)
if(PAGEFOLD_IMITATE)
  list(APPEND bf16_flags -include ${PROJECT_SOURCE_DIR}/tests/support/imitated_instructions.h)
  set_property(SOURCE csrc/isa.cpp APPEND PROPERTY COMPILE_DEFINITIONS PAGEFOLD_IMITATE)
endif()
# GCC's first scheduler moves all loads to the top of a product's loop, which then spills its sums.
set(neon_flags -DPAGEFOLD_NEON $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
add_kernels(ANY portable 128)
add_kernels(X86 avx2 256 ${avx2_flags})
add_kernels(X86 avx512 512 ${avx512_flags})
add_kernels(X86 avx512_bf16 512 ${bf16_flags})
add_kernels(X86 amx 512 ${bf16_flags} -mamx-tile -mamx-bf16 -DPAGEFOLD_AMX)
add_kernels(ARM neon 128 ${neon_flags})
add_kernels(ARM neon_bf16 128 ${neon_flags} -march=armv8.2-a+bf16 -DPAGEFOLD_BF16_DOT)
