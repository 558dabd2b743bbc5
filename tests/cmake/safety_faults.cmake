# The faults of docs/host-safety.md that no other program covers. The name sorts after safety.cmake, for `sanitized`.
function(fault_test name)
  program(${name} c/${name}.c "${SHARED}")
  add_test(NAME ${name} COMMAND ${name} ${ARGN})
  sanitized(${name} ${ARGN})
  # Their time is spent in the library, so optimising them would only slow the build.
  target_compile_options(${name} PRIVATE -O0)
  target_compile_options(${name}_asan PRIVATE -O0)
  set_tests_properties(${name} asan_${name} PROPERTIES FAIL_REGULAR_EXPRESSION "." TIMEOUT 120)
endfunction()

fault_test(answers "${TENON_SMOLLM}")
fault_test(chats "${FIXTURES}")
fault_test(folders "${FIXTURES}")
fault_test(machines "${FIXTURES}/kimi-k3" "${TENON_SMOLLM}")
fault_test(prompts "${FIXTURES}/llama32" "${FIXTURES}/kimi-k3")
