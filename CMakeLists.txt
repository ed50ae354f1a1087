cmake_minimum_required(VERSION 3.26)
project(xla_coll LANGUAGES CXX)

option(XLA_COLL_PYTHON "Build the Python extension, which needs torch" ON)
option(XLA_COLL_TESTS "Build the C++ tests" OFF)
option(XLA_COLL_FUZZ "Build the fuzzer, which needs Clang" OFF)
set(XLA_COLL_SANITIZE "" CACHE STRING "A value for -fsanitize, such as thread or address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(XLA_COLL_SANITIZE)
  add_compile_options(-fsanitize=${XLA_COLL_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${XLA_COLL_SANITIZE})
endif()
if(XLA_COLL_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
find_package(Threads REQUIRED)

# All that knows nothing of torch, Python or XLA's headers.
file(GLOB native_sources CONFIGURE_DEPENDS
     csrc/core/*.cc csrc/hlo/*.cc csrc/lowering/*.cc csrc/comm/*.cc)
list(FILTER native_sources EXCLUDE REGEX "/kernels\\.cc$")
add_library(xla_coll_native STATIC ${native_sources} csrc/pjrt/rewrite.cc
            csrc/pjrt/bare_collective.cc csrc/pjrt/buffer_pool.cc csrc/pjrt/rebind.cc)
target_include_directories(xla_coll_native PUBLIC csrc)
target_link_libraries(xla_coll_native PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# The kernels, once for each instruction set. Without contraction, they all round alike.
foreach(isa Baseline Avx2)
  add_library(kernels_${isa} OBJECT csrc/comm/kernels.cc)
  target_include_directories(kernels_${isa} PRIVATE csrc)
  target_compile_definitions(kernels_${isa} PRIVATE XLA_COLL_KERNELS=k${isa}Kernels)
  target_compile_options(kernels_${isa} PRIVATE -fopenmp-simd -ffp-contract=off)
  target_sources(xla_coll_native PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endforeach()
target_compile_options(kernels_Avx2 PRIVATE -mavx2 -mf16c)

if(XLA_COLL_PYTHON)
  include(third_party/python.cmake)
  include(third_party/torch.cmake)
  include(third_party/xla.cmake)
  # The extension module is also the PJRT plugin, so that both see the same groups.
  file(GLOB torch_sources CONFIGURE_DEPENDS csrc/torch/*.cc)
  pybind11_add_module(_C NO_EXTRAS ${torch_sources} csrc/pjrt/cpu_api.cc csrc/pjrt/execute.cc
                      csrc/pjrt/handler.cc csrc/pjrt/plugin.cc)
  target_link_libraries(_C PRIVATE xla_coll_native third_party_torch third_party_xla)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")
  install(TARGETS _C DESTINATION xla_coll)
endif()

if(XLA_COLL_TESTS)
  add_subdirectory(tests/cpp)
endif()
