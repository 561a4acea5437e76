# The Hopper kernels, compiled ahead of time and linked with a static CUDA runtime.
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
enable_language(CUDA)
find_package(CUDAToolkit 13 REQUIRED)

file(GLOB_RECURSE octavo_cuda_sources CONFIGURE_DEPENDS src/cuda/*.cpp src/cuda/*.cu)
target_sources(octavo PRIVATE ${octavo_cuda_sources})
target_link_libraries(octavo PRIVATE CUDA::cudart_static)
target_compile_definitions(octavo PRIVATE OCTAVO_WITH_CUDA $<$<BOOL:${OCTAVO_CHECKED}>:OCTAVO_CHECKED>)
target_compile_options(octavo PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --resource-usage -lineinfo>)
set(octavo_launcher sh "${PROJECT_SOURCE_DIR}/cmake/check_ptxas.sh" ${CMAKE_CUDA_COMPILER_LAUNCHER})
set_target_properties(octavo PROPERTIES
  CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES}
  CUDA_STANDARD 20
  CUDA_VISIBILITY_PRESET hidden
  CUDA_COMPILER_LAUNCHER "${octavo_launcher}")
