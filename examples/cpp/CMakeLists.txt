# A project of its own. Configure it with -DCMAKE_PREFIX_PATH=<where Octavo is installed>.
cmake_minimum_required(VERSION 3.25)
project(octavo_example LANGUAGES CXX)

find_package(octavo 0.1 REQUIRED)

add_executable(multiply multiply.cpp)
target_link_libraries(multiply PRIVATE octavo::octavo)
if(octavo_WITH_CUDA)
  target_compile_definitions(multiply PRIVATE WITH_CUDA)
  target_link_libraries(multiply PRIVATE CUDA::cudart_static)
endif()
