program(soak c/soak.c "${SHARED}")
foreach(case llama32 kimi-k3)
  add_test(NAME soak_${case} COMMAND soak "${FIXTURES}/${case}")
endforeach()

# The same programs again under AddressSanitizer, which sees the library's allocations, frees and copies too.
function(sanitized name)
  program(${name}_asan c/${name}.c "${SHARED}")
  target_compile_options(${name}_asan PRIVATE -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(${name}_asan PRIVATE -fsanitize=address,undefined)
  add_test(NAME asan_${name} COMMAND ${name}_asan ${ARGN})
endfunction()

foreach(name errors threads guest flows)
  sanitized(${name} "${FIXTURES}/llama32")
endforeach()
foreach(name logits inspection soak)
  sanitized(${name} "${FIXTURES}/kimi-k3")
endforeach()
foreach(name text generation)
  sanitized(${name} "${TENON_SMOLLM}")
endforeach()
sanitized(caches "${FIXTURES}/glm5-next-nvfp4" "${CMAKE_CURRENT_BINARY_DIR}/asan.state")

program(client_0_1 abi/0.1/client.c "${SHARED}")
add_test(NAME abi_0_1_client COMMAND client_0_1 "${TENON_SMOLLM}")
add_test(NAME abi_0_1_declarations
         COMMAND bash "${ROOT}/tests/abi/declarations.sh" "${ROOT}/tests/abi/0.1/tenon.h" "${ROOT}/include/tenon.h")
