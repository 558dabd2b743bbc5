program(generation c/generation.c "${SHARED}")
program(chat "${ROOT}/examples/chat.c" "${SHARED}")
program(generation_speed "${ROOT}/benches/generation.c" "${SHARED}")

add_test(NAME generation COMMAND generation "${TENON_SMOLLM}")
set_tests_properties(generation PROPERTIES FAIL_REGULAR_EXPRESSION ".")

set(REMEMBERS bash "${ROOT}/tests/c/chat.sh")
add_test(NAME chat_example COMMAND ${REMEMBERS} $<TARGET_FILE:chat> "${TENON_SMOLLM}")
add_test(NAME chat_command COMMAND ${REMEMBERS} "${TENON_LIBRARY_DIR}/tenon" chat "${TENON_SMOLLM}")
add_test(NAME run_command
         COMMAND "${TENON_LIBRARY_DIR}/tenon" run "${TENON_SMOLLM}" "What is the capital of France?" --regex "Rome|Paris")
set_tests_properties(run_command PROPERTIES PASS_REGULAR_EXPRESSION "^Paris\n")

set(NEIGHBOUR "${CMAKE_CURRENT_BINARY_DIR}/libneighbour.a")
add_custom_command(OUTPUT "${NEIGHBOUR}" DEPENDS "${ROOT}/tests/c/neighbour.rs"
                   COMMAND rustc --edition 2024 --crate-type staticlib "${ROOT}/tests/c/neighbour.rs" -o "${NEIGHBOUR}")
program(neighbour "c/neighbour.c;${NEIGHBOUR}" "${TENON_LIBRARY_DIR}/libtenon.a")
target_link_libraries(neighbour "${NEIGHBOUR}" m Threads::Threads)
add_test(NAME generation_beside_rust COMMAND neighbour "${FIXTURES}/llama32")
