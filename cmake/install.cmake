# Headers, the library, the program, and the files by which CMake and pkg-config find them.

install(TARGETS halotile EXPORT halotile INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/halotile TYPE INCLUDE)
install(EXPORT halotile NAMESPACE halotile:: FILE halotile-config.cmake
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/halotile)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(halotile-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/halotile-config-version.cmake
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/halotile)

file(RELATIVE_PATH up_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(cmake/halotile.pc.in halotile.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/halotile.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(HALOTILE_TRAINER)
  set_target_properties(halotile_program PROPERTIES
    INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
  install(TARGETS halotile_program)
endif()
