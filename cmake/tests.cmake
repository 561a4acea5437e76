# One program holds all the C++ tests. It needs no file of the build, so it can run elsewhere.
include(FetchContent)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.17.0
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

file(GLOB_RECURSE octavo_test_sources CONFIGURE_DEPENDS tests/*.cpp)
add_executable(octavo_tests ${octavo_test_sources})
target_include_directories(octavo_tests PRIVATE src tests)
target_link_libraries(octavo_tests PRIVATE octavo GTest::gtest_main)
target_compile_options(octavo_tests PRIVATE -O1 -ffp-contract=off)
octavo_set_warnings(octavo_tests)
if(OCTAVO_CUDA)
  target_compile_definitions(octavo_tests PRIVATE OCTAVO_WITH_CUDA)
  target_link_libraries(octavo_tests PRIVATE CUDA::cudart_static)
endif()
