# Real MPI ranks. scripts/tools-mpi.sh installs Open MPI where there is none.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)

function(mpi_program name source)
  program(${name} "${source}" "${SHARED}")
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_include_directories(${name} PRIVATE "${ROOT}/bindings/cpp")
  target_link_libraries(${name} MPI::MPI_CXX)
endfunction()

# mpi_test(name ranks program arguments...). The ranks may outnumber the cores, and talk only through shared memory.
function(mpi_test name ranks program)
  add_test(NAME ${name} COMMAND "${MPIEXEC_EXECUTABLE}" -n ${ranks} --allow-run-as-root --oversubscribe --bind-to none
           --mca pml ob1 --mca btl ^tcp --mca mpi_yield_when_idle 1 $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 120)
endfunction()

mpi_program(mpi_ranks mpi/ranks.cpp)
mpi_program(mpi_generate "${ROOT}/bindings/cpp/samples/mpi_generate.cpp")
mpi_program(mpi_speed "${ROOT}/benches/ranks.cpp")

foreach(ranks 2 3)
  mpi_test(mpi_glm_${ranks} ${ranks} mpi_ranks "${FIXTURES}/glm5-next-nvfp4" "${FIXTURES}/kimi-k3")
  mpi_test(mpi_k3_${ranks} ${ranks} mpi_ranks "${FIXTURES}/kimi-k3" "${FIXTURES}/glm5-next-nvfp4")
endforeach()
mpi_test(mpi_sample 2 mpi_generate "${TENON_SMOLLM}" "The capital of France is" 1)
set_tests_properties(mpi_sample PROPERTIES PASS_REGULAR_EXPRESSION "^ Paris.*tokens on 2 ranks")
