lmsmith_room(dist USES runtime)

find_package(MPI QUIET COMPONENTS C)
if(MPI_C_FOUND)
  add_subdirectory(mpi)
  lmsmith_found("MPI" "${MPI_C_VERSION}")
else()
  lmsmith_found("MPI" "none, so ranks use TCP under mpirun too")
endif()
