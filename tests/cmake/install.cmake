# Programs that know only an installed copy, built outside the checkout.
set(OUTSIDE "${CMAKE_CURRENT_BINARY_DIR}/outside")
add_test(NAME install COMMAND bash "${ROOT}/tests/install/setup.sh" "${OUTSIDE}" "${TENON_LIBRARY_DIR}")
add_test(NAME uninstall COMMAND bash -c [[rm -r "$(readlink "$0")" "$0"]] "${OUTSIDE}")
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(uninstall PROPERTIES FIXTURES_CLEANUP installed)

foreach(way files pkg_config cmake beside_rust go go_tests)
  add_test(NAME installed_${way} COMMAND bash "${ROOT}/tests/install/use.sh" "${OUTSIDE}" ${way})
  set_tests_properties(installed_${way} PROPERTIES FIXTURES_REQUIRED installed
                       ENVIRONMENT "TENON_SMOLLM=${TENON_SMOLLM};TENON_FIXTURES=${FIXTURES}")
endforeach()
