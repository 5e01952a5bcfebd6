lmsmith_module(mpi USES dist SOURCES world.cpp)
target_compile_definitions(lmsmith_mpi_module PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_link_libraries(lmsmith_mpi_module PRIVATE MPI::MPI_C)
