# The headers and the static library, as a package for find_package(octavo).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(octavo_package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/octavo")

install(TARGETS octavo EXPORT octavo-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/octavo TYPE INCLUDE)
install(EXPORT octavo-targets NAMESPACE octavo:: DESTINATION "${octavo_package_folder}")

configure_file(cmake/octavo-config.cmake.in package/octavo-config.cmake @ONLY)
write_basic_package_version_file(package/octavo-config-version.cmake
                                 COMPATIBILITY SameMinorVersion)
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${octavo_package_folder}")
